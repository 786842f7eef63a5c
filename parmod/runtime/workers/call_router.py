"""Turns the steps that a called module took, scattered over a job's batches, into whole batches of its own.

Each env queues the module's steps. `rollout_steps` of them make a lane, and `spec.num_envs` lanes make a batch. So a
batch has one shape, holds no padding, and never waits for an env in which the module is not called.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parmod.modules.base import Batch, Episode, RoundInfo
from parmod.modules.calls import Steps
from parmod.runtime.workers.module_view import View, ends
from parmod.utils import findings, nest
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_FROM_THE_ENV = ("reward", "next_obs", "terminated", "truncated", "mask", "next_mask", "env_reward")
SETTLED = ":settled"  # if there is such a column, a step is learned from only once its outcome is known
# Of the last env step that a step lasts.
_OUTCOME = ("next_obs", "terminated", "truncated", "next_mask", "env_reward", "next_state", SETTLED)


@dataclass
class _Queue:
    steps: Batch | None = None
    is_held: bool = False  # its last step is still going on
    is_cut: bool = False  # so the next step begins a stretch, whatever the actor believed
    total_reward: float = 0.0  # of the stretch that the last lane left open
    length: int = 0

    def append(self, steps: Batch) -> None:
        self.steps = steps if self.steps is None else nest.concatenate([self.steps, steps])
        self.steps["truncated"][:-1] |= self.steps["first"][1:] & ~self.steps["terminated"][:-1]

    def take_lanes(self, length: int) -> Iterator[tuple[Batch, list[tuple]]]:
        """Each comes with the return, the length and the `terminated` of the stretches that have ended."""
        self._drop_unsettled()
        while self.steps is not None and len(self.steps["reward"]) - self.is_held >= length:
            lane = nest.map_nest(lambda column: column[:length], self.steps)
            lane.pop(SETTLED, None)
            self.steps = nest.map_nest(lambda column: column[length:], self.steps)
            stretches = list(self._stretches_in(lane))
            lane["truncated"][-1] |= ~lane["terminated"][-1]  # the next lane in its place may be another env's
            yield lane, stretches

    def _drop_unsettled(self) -> None:
        """Those that were cut off before the env said what came of them."""
        if self.steps is None or SETTLED not in self.steps:
            return
        kept = self.steps[SETTLED].copy()
        kept[-1:] |= self.is_held
        if not kept.all():
            self.steps["truncated"][:-1] |= ~kept[1:] & ~self.steps["terminated"][:-1]
            self.steps = nest.map_nest(lambda column: column[kept], self.steps)

    def _stretches_in(self, lane: Batch) -> Iterator[tuple]:
        columns = (lane[name].tolist() for name in ("first", "reward", "terminated", "truncated"))
        for first, reward, terminated, truncated in zip(*columns, strict=True):
            if first and self.length:
                yield self._end_stretch(terminated=False)
            self.total_reward, self.length = self.total_reward + reward, self.length + 1
            if terminated or truncated:
                yield self._end_stretch(terminated)

    def _end_stretch(self, terminated: bool) -> tuple:
        stretch, self.total_reward, self.length = (self.total_reward, self.length, terminated), 0.0, 0
        return stretch


class Router:
    def __init__(self, view: View, rollout_steps: int, envs: int, lanes: int) -> None:
        self._view, self._shape = view, (rollout_steps, envs, lanes)
        self._queues = [_Queue() for _ in range(envs)]
        self._lanes: list[tuple[Batch, list[tuple]]] = []
        self.own_steps = 0  # in the batches given out
        self._columns: dict[str, list[str]] = {}  # of the waiting steps, by their source
        self._sources_seen: set[str] = set()  # since this start
        self._has_warned = False

    def route(self, batch: Batch, steps: Steps | None, info: RoundInfo) -> Iterator[tuple[Batch, RoundInfo]]:
        """Take a round's batch and the module's steps in it. Yields the module's batches that are now whole."""
        if steps or any(queue.is_held for queue in self._queues):
            self._enqueue(batch, steps)
        for queue, is_over in zip(self._queues, batch["truncated"][-1], strict=True):
            queue.is_cut |= bool(is_over)
        length, _, width = self._shape
        self._lanes += [lane for queue in self._queues for lane in queue.take_lanes(length)]
        while len(self._lanes) >= width:
            lanes, stretches = zip(*self._lanes[:width], strict=True)
            self._lanes, self.own_steps = self._lanes[width:], self.own_steps + length * width
            episodes = tuple(Episode(column, *own) for column, ended in enumerate(stretches) for own in ended)
            own_batch = nest.map_nest(lambda *columns: np.stack(columns, 1), *lanes)
            yield own_batch, info._replace(env_steps=self.own_steps, episodes=episodes)

    def _seen(self, batch: Batch, steps: Steps | None) -> Batch:
        """The columns that the module's steps take from the round's batch."""
        changes = self._view.changes(batch)
        seen = self._view.inherited({name: batch[name] for name in _FROM_THE_ENV if name in batch}) | changes
        if steps:
            self._check_observations(batch, changes, steps)
        return seen | ends(seen, batch)

    def _enqueue(self, batch: Batch, steps: Steps | None) -> None:
        seen = self._seen(batch, steps)
        self._expect_columns("view", seen)
        if steps:
            self._expect_columns("act", steps["columns"])
        is_end, length = seen["terminated"] | seen["truncated"], len(batch["reward"])
        for env, queue in enumerate(self._queues):
            own = np.flatnonzero(steps["env"] == env) if steps else np.zeros(0, int)
            times = steps["time"][own] if steps else own
            if not (len(own) or queue.is_held):
                continue
            column = nest.map_nest(lambda values: values[:, env], seen)  # noqa: B023
            # The last env step that each can last, beginning with the one left over from the round before.
            end_times = np.append(np.flatnonzero(is_end[:, env]), length)
            limits = np.minimum(end_times[end_times.searchsorted([0, *times])], np.append(times - 1, length))
            if queue.is_held:
                _prolong(queue, column, limits[0])
            if steps and len(own):
                last = np.where(steps["hold"][own], limits[1:], times)
                recorded = nest.map_nest(lambda values: values[own], steps["columns"])  # noqa: B023
                recorded["first"][0] |= queue.is_cut
                queue.append(recorded | _lasting(column, times, np.minimum(last, length - 1)))
                queue.is_held, queue.is_cut = bool(last[-1] == length), False

    def _expect_columns(self, source: str, columns: Batch) -> None:
        names = sorted(name for name, _ in nest.named_leaves(columns))
        if changed := set(names) ^ set(self._columns.get(source, names)):
            change = f"The {source} of {self._view.scope} has gained or lost the column {min(changed)!r}"
            if source in self._sources_seen:
                findings.refuse("hook", f"{change}: the steps of one batch need the same columns. Always return it.")
            else:  # its code was edited before a resume
                logger.warning("%s, so the steps that waited for a batch are dropped.", change)
            self._queues, self._lanes = [_Queue(is_cut=True) for _ in self._queues], []
        self._columns[source] = names
        self._sources_seen.add(source)

    def _check_observations(self, batch: Batch, changes: Batch, steps: Steps) -> None:
        scope, given = self._view.scope, steps["columns"]["obs"]

        def is_as_given(obs: Any) -> bool:
            def is_close(called: np.ndarray, whole: np.ndarray) -> bool:
                own = whole[steps["time"], steps["env"]]
                return own.shape == called.shape and np.allclose(own, called, 1e-4, 1e-5)

            return all(nest.leaves(nest.map_nest(is_close, given, obs)))

        if "next_obs" not in changes:
            self._view.require_fit(batch, ["next_obs"])
            if not is_as_given(batch["obs"]):
                raise UsageError(
                    f"{scope} is called with other observations than the env's, so its view must return the "
                    "'next_obs' that goes with them."
                )
        if "obs" in changes and not self._has_warned and not is_as_given(changes["obs"]):
            self._has_warned = True
            logger.warning(
                "The view of %s returns another 'obs' than it was called with, and it learns on that.", scope
            )

    def cut(self, envs: np.ndarray) -> None:
        """The episodes of the envs marked True end where they are."""
        for queue, is_cut in zip(self._queues, envs, strict=False):  # after a change of their number, all are new
            queue.is_held, queue.is_cut = queue.is_held and not is_cut, queue.is_cut or bool(is_cut)

    def get_state(self) -> dict[str, Any]:
        queues = [dict(vars(queue)) for queue in self._queues]
        waiting = {"shape": self._shape, "columns": self._columns, "queues": queues, "lanes": self._lanes}
        return waiting | {"own_steps": self.own_steps}

    def set_state(self, state: dict[str, Any]) -> None:
        """Steps that wait for a batch of another shape are dropped."""
        self.own_steps, self._columns = state["own_steps"], dict(state["columns"])
        self._queues = [_Queue(is_cut=True) for _ in self._queues]
        if tuple(state["shape"]) == self._shape:
            self._queues, self._lanes = [_Queue(**own) for own in state["queues"]], list(state["lanes"])
            for queue in self._queues:
                queue.steps = queue.steps and nest.map_nest(np.array, queue.steps)  # so that they can be written


def _lasting(column: Batch, times: np.ndarray, last: np.ndarray) -> Batch:
    """One env's columns, for steps that last from `times` to `last`."""
    rows = {name: last if name in _OUTCOME else times for name in column}
    steps = {name: nest.map_nest(lambda values: values[rows[name]], own) for name, own in column.items()}  # noqa: B023
    for index in np.flatnonzero(last > times):
        steps["reward"][index] = column["reward"][times[index] : last[index] + 1].sum()
    return steps


def _prolong(queue: _Queue, column: Batch, last: int) -> None:
    """The queue's last step goes on into this round, up to the env step `last`."""
    assert queue.steps is not None
    length = len(column["reward"])
    queue.is_held = bool(last == length)
    if last >= 0:
        queue.steps["reward"][-1] += column["reward"][: last + 1].sum()
        for name in (name for name in _OUTCOME if name in column):
            for kept, own in zip(nest.leaves(queue.steps[name]), nest.leaves(column[name]), strict=True):
                kept[-1] = own[min(last, length - 1)]

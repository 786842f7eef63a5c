"""Turns the steps that a called module took, scattered over a job's batches, into whole batches for that module.

Each env queues the module's steps. `rollout_steps` of them make a sequence, and `spec.num_envs` sequences make a batch.
So a batch has one shape, holds no padding, and never waits for an env in which the module is not called.

A sub-episode is an unbroken series of the module's steps in one env. With `ctx.call(hold=True)`, a step is a temporally
extended action: it lasts until the next call, and its reward is the sum over those env steps.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parmod.modules.base import Batch, Episode, RoundInfo
from parmod.modules.calls import Steps
from parmod.runtime.workers.module_view import View, episode_ends
from parmod.utils import findings, nest
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_FROM_THE_ENV = ("reward", "next_obs", "terminated", "truncated", "mask", "next_mask", "env_reward")
SETTLED = ":settled"  # if there is such a column, a step is learned from only once its outcome is known
# An extended action takes these from its last env step, and the others from its first.
_OUTCOME = ("next_obs", "terminated", "truncated", "next_mask", "env_reward", "next_state", SETTLED)


@dataclass
class _Queue:
    """One env's steps that wait for a batch. The fields' names are keys in checkpoints."""

    steps: Batch | None = None
    is_held: bool = False  # its last step is an extended action that is still going on
    is_cut: bool = False  # the next step begins a sub-episode, whatever the worker recorded
    total_reward: float = 0.0  # of the sub-episode that the last sequence left open
    length: int = 0

    def append(self, steps: Batch) -> None:
        self.steps = steps if self.steps is None else nest.concatenate([self.steps, steps])
        self.steps["truncated"][:-1] |= self.steps["first"][1:] & ~self.steps["terminated"][:-1]

    def take_sequences(self, length: int) -> Iterator[tuple[Batch, list[tuple]]]:
        """Yields each whole sequence, with `(return, length, terminated)` for the sub-episodes that end in it."""
        self._drop_unsettled()
        while self.steps is not None and len(self.steps["reward"]) - self.is_held >= length:
            sequence = nest.map_nest(lambda column: column[:length], self.steps)
            sequence.pop(SETTLED, None)
            self.steps = nest.map_nest(lambda column: column[length:], self.steps)
            sub_episodes = list(self._sub_episodes_in(sequence))
            sequence["truncated"][-1] |= ~sequence["terminated"][-1]  # the next one in its column may be another env's
            yield sequence, sub_episodes

    def _drop_unsettled(self) -> None:
        """Drops the steps that were cut off before the env reported their outcome."""
        if self.steps is None or SETTLED not in self.steps:
            return
        kept = self.steps[SETTLED].copy()
        kept[-1:] |= self.is_held
        if not kept.all():
            self.steps["truncated"][:-1] |= ~kept[1:] & ~self.steps["terminated"][:-1]
            self.steps = nest.map_nest(lambda column: column[kept], self.steps)

    def _sub_episodes_in(self, sequence: Batch) -> Iterator[tuple]:
        columns = (sequence[name].tolist() for name in ("first", "reward", "terminated", "truncated"))
        for first, reward, terminated, truncated in zip(*columns, strict=True):
            if first and self.length:
                yield self._end_sub_episode(terminated=False)
            self.total_reward, self.length = self.total_reward + reward, self.length + 1
            if terminated or truncated:
                yield self._end_sub_episode(terminated)

    def _end_sub_episode(self, terminated: bool) -> tuple:
        sub_episode = self.total_reward, self.length, terminated
        self.total_reward, self.length = 0.0, 0
        return sub_episode


class Router:
    def __init__(self, view: View, rollout_steps: int, envs: int, sequences: int) -> None:
        self._view, self._shape = view, (rollout_steps, envs, sequences)
        self._queues = [_Queue() for _ in range(envs)]
        self._sequences: list[tuple[Batch, list[tuple]]] = []
        self.own_steps = 0  # the steps in the batches that it has yielded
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
        self._sequences += [sequence for queue in self._queues for sequence in queue.take_sequences(length)]
        while len(self._sequences) >= width:
            sequences, sub_episodes = zip(*self._sequences[:width], strict=True)
            self._sequences = self._sequences[width:]
            self.own_steps += length * width
            episodes = tuple(Episode(column, *fields) for column, ended in enumerate(sub_episodes) for fields in ended)
            module_batch = nest.map_nest(lambda *columns: np.stack(columns, 1), *sequences)
            yield module_batch, info._replace(env_steps=self.own_steps, episodes=episodes)

    def _env_columns(self, batch: Batch, steps: Steps | None) -> Batch:
        """The columns that the module's steps take from the round's batch."""
        changes = self._view.changes(batch)
        env_columns = self._view.inherited({name: batch[name] for name in _FROM_THE_ENV if name in batch}) | changes
        if steps:
            self._check_observations(batch, changes, steps)
        return env_columns | episode_ends(env_columns, batch)

    def _enqueue(self, batch: Batch, steps: Steps | None) -> None:
        env_columns = self._env_columns(batch, steps)
        self._expect_columns("view", env_columns)
        if steps:
            self._expect_columns("act", steps["columns"])
        is_end, length = env_columns["terminated"] | env_columns["truncated"], len(batch["reward"])
        for env, queue in enumerate(self._queues):
            indices = np.flatnonzero(steps["env"] == env) if steps else np.zeros(0, int)
            times = steps["time"][indices] if steps else indices
            if not (len(indices) or queue.is_held):
                continue
            of_env = nest.map_nest(lambda values: values[:, env], env_columns)  # noqa: B023
            # An action lasts until the episode ends or the next call. `limits[0]` is for one from the round before.
            end_times = np.append(np.flatnonzero(is_end[:, env]), length)
            limits = np.minimum(end_times[end_times.searchsorted([0, *times])], np.append(times - 1, length))
            if queue.is_held:
                _extend_last_step(queue, of_env, limits[0])
            if steps and len(indices):
                last = np.where(steps["hold"][indices], limits[1:], times)
                recorded = nest.map_nest(lambda values: values[indices], steps["columns"])  # noqa: B023
                recorded["first"][0] |= queue.is_cut
                queue.append(recorded | _over_durations(of_env, times, np.minimum(last, length - 1)))
                queue.is_held, queue.is_cut = bool(last[-1] == length), False

    def _expect_columns(self, source: str, columns: Batch) -> None:
        names = sorted(name for name, _ in nest.named_leaves(columns))
        if changed := set(names) ^ set(self._columns.get(source, names)):
            change = f"The {source} of {self._view.scope} has gained or lost the column {min(changed)!r}"
            if source in self._sources_seen:
                findings.refuse("hook", f"{change}: the steps of one batch need the same columns. Always return it.")
            else:  # its code was edited before a resume
                logger.warning("%s, so the steps that waited for a batch are dropped.", change)
            self._queues, self._sequences = [_Queue(is_cut=True) for _ in self._queues], []
        self._columns[source] = names
        self._sources_seen.add(source)

    def _check_observations(self, batch: Batch, changes: Batch, steps: Steps) -> None:
        scope, given = self._view.scope, steps["columns"]["obs"]

        def matches_calls(obs: Any) -> bool:
            def is_close(called: np.ndarray, column: np.ndarray) -> bool:
                at_calls = column[steps["time"], steps["env"]]
                return at_calls.shape == called.shape and np.allclose(at_calls, called, 1e-4, 1e-5)

            return all(nest.leaves(nest.map_nest(is_close, given, obs)))

        if "next_obs" not in changes:
            self._view.require_fit(batch, ["next_obs"])
            if not matches_calls(batch["obs"]):
                raise UsageError(
                    f"{scope} is called with other observations than the env's, so its view must return the "
                    "'next_obs' that goes with them."
                )
        if "obs" in changes and not self._has_warned and not matches_calls(changes["obs"]):
            self._has_warned = True
            logger.warning(
                "The view of %s returns another 'obs' than it was called with, and it learns on that.", scope
            )

    def cut(self, envs: np.ndarray) -> None:
        """Truncates the sub-episodes of the envs marked True."""
        for queue, is_cut in zip(self._queues, envs, strict=False):  # after a change of their number, all are new
            if is_cut:
                queue.is_held, queue.is_cut = False, True

    def get_state(self) -> dict[str, Any]:
        queues = [dict(vars(queue)) for queue in self._queues]
        waiting = {"shape": self._shape, "columns": self._columns, "queues": queues, "lanes": self._sequences}
        return waiting | {"own_steps": self.own_steps}

    def set_state(self, state: dict[str, Any]) -> None:
        """Drops the waiting steps if the batch's shape has changed."""
        self.own_steps, self._columns = state["own_steps"], dict(state["columns"])
        self._queues = [_Queue(is_cut=True) for _ in self._queues]
        if tuple(state["shape"]) == self._shape:
            self._queues, self._sequences = [_Queue(**fields) for fields in state["queues"]], list(state["lanes"])
            for queue in self._queues:
                queue.steps = queue.steps and nest.map_nest(np.array, queue.steps)  # so that they can be written


def _over_durations(columns: Batch, times: np.ndarray, last: np.ndarray) -> Batch:
    """One env's columns, for actions that last from the env steps `times` to `last`."""
    rows = {name: last if name in _OUTCOME else times for name in columns}
    steps = {name: nest.map_nest(lambda values: values[rows[name]], column) for name, column in columns.items()}  # noqa: B023
    for index in np.flatnonzero(last > times):
        steps["reward"][index] = columns["reward"][times[index] : last[index] + 1].sum()
    return steps


def _extend_last_step(queue: _Queue, columns: Batch, last: int) -> None:
    """Continues the queue's extended action into this round, up to the env step `last`."""
    assert queue.steps is not None
    length = len(columns["reward"])
    queue.is_held = bool(last == length)
    if last >= 0:
        queue.steps["reward"][-1] += columns["reward"][: last + 1].sum()
        for name in columns.keys() & _OUTCOME:
            for queued, column in zip(nest.leaves(queue.steps[name]), nest.leaves(columns[name]), strict=True):
                queued[-1] = column[min(last, length - 1)]

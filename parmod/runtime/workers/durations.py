"""Joins each of a module's actions with its outcome, which may take several env steps and rounds to come."""

import logging
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from parmod.modules.base import Batch
from parmod.utils import findings, nest
from parmod.utils.batcher import column_names
from parmod.utils.nest import rows_at
from parmod.utils.spaces import leaves_like

logger = logging.getLogger(__name__)
# An action takes these from its last env step, and the others from its first.
_OUTCOMES = ("next_obs", "terminated", "truncated", "next_mask", "env_reward", "next_state")
NO_LANES = np.zeros(0, np.int64)


class Rows(NamedTuple):
    """A module's steps, sorted by lane and then by time. In the lanes `cuts`, what came before them has been cut."""

    lanes: np.ndarray = NO_LANES
    columns: Batch = {}
    cuts: np.ndarray = NO_LANES


class EnvSteps(NamedTuple):
    """Env steps, sorted by lane and then by time. `places` has the row of `columns` for each."""

    lanes: np.ndarray
    places: np.ndarray
    columns: Batch


class Actions(NamedTuple):
    """`at` has the sorted places among some `EnvSteps` at which they were taken. Those that `hold` are extended."""

    at: np.ndarray = NO_LANES
    hold: np.ndarray = np.zeros(0, bool)
    columns: Batch = {}


class Durations:
    """A temporally extended action lasts until the next or the episode's end, and is paid the sum of the rewards.

    A sub-episode is an unbroken series of actions in one lane. Its last step is `truncated`, unless it terminated.
    """

    def __init__(self, scope: str, lanes: int, outcomes: Collection[str] = ()) -> None:
        self._scope, self._outcomes = scope, {*_OUTCOMES, *outcomes}
        self.held = Rows()  # the extended actions that are still going on
        self.has_gaps = False  # whether an env step has ever gone without an action, or a sub-episode ended early
        self._is_cut = np.zeros(lanes, bool)  # the next action begins a sub-episode, whatever the worker recorded
        self._names: set[str] = set()
        self._has_seen_names = False  # since this start

    def join(self, steps: EnvSteps, actions: Actions, is_settled: np.ndarray | None = None) -> Rows:
        """The actions whose outcome is now known. With `is_settled`, each lasts until such a step or is dropped."""
        cuts = self._expect_columns(actions.columns | steps.columns) if len(actions.at) else NO_LANES
        count, at, held = len(steps.lanes), actions.at, self.held.lanes
        bounds = steps.lanes.searchsorted(np.arange(len(self._is_cut) + 1))
        has_ended = (steps.columns["terminated"] | steps.columns["truncated"])[steps.places]
        limits = np.append(np.flatnonzero(has_ended if is_settled is None else has_ended | is_settled), count)
        begins = self._begins(steps.lanes[at], actions)
        goes_on_at = np.zeros(count + 1, bool)
        goes_on_at[at] = ~begins

        # These have an entry for each action that is held from before, and then for each new one.
        lanes, start = np.append(held, steps.lanes[at]), np.append(bounds[held], at)
        next_at = np.append(at, count)[np.append(at.searchsorted(bounds[held]), np.arange(len(at)) + 1)]
        limit, stop = limits[limits.searchsorted(start)], bounds[lanes + 1]
        holds = np.append(np.ones(len(held), bool), actions.hold)
        last = np.where(holds, np.minimum(limit, np.minimum(next_at, stop) - 1), start)
        is_held = holds & (last < limit) & (next_at >= stop)

        is_broken = (bounds[:-1] < bounds[1:]) & ~goes_on_at[bounds[:-1]]
        is_broken[held] = False
        cuts = np.union1d(cuts, np.flatnonzero(is_broken))
        self.has_gaps |= len(at) < count
        if not len(lanes):
            return Rows(cuts=cuts)
        columns = self._over_durations(steps, actions.columns | {"first": begins}, start, last)
        is_handed_over = (last + 1 < stop) & ~goes_on_at[last + 1] & ~(columns["terminated"] | columns["truncated"])
        columns["truncated"] |= is_handed_over
        self.has_gaps |= bool(is_handed_over.any())
        self.held = Rows(lanes[is_held], rows_at(columns, is_held))
        order = lanes.argsort(kind="stable")
        order = order[~is_held[order]]
        if is_settled is not None and (is_lost := ~is_settled[last[order]]).any():
            columns["truncated"][order[:-1]] |= (
                is_lost[1:] & (np.diff(lanes[order]) == 0) & ~columns["terminated"][order[:-1]]
            )
            cuts = np.union1d(cuts, np.setdiff1d(lanes[order[is_lost]], lanes[order[~is_lost]]))
            order = order[~is_lost]
        return Rows(lanes[order], rows_at(columns, order), cuts)

    def _begins(self, lanes: np.ndarray, actions: Actions) -> np.ndarray:
        if not len(lanes):
            return np.zeros(0, bool)
        begins = actions.columns["first"] | (self._is_cut[lanes] & (np.diff(lanes, prepend=-1) != 0))
        self._is_cut[lanes] = False
        return begins

    def _over_durations(self, steps: EnvSteps, acted: Batch, start: np.ndarray, last: np.ndarray) -> Batch:
        """The columns of the held actions and the new ones, which last from the env steps `start` to `last`."""
        old, env, parts = len(self.held.lanes), steps.columns, []
        if old:
            parts.append(held := self.held.columns)
            goes_on = np.flatnonzero(last[:old] >= start[:old])
            for name in held.keys() & env.keys() & self._outcomes:
                for kept, column in zip(nest.leaves(held[name]), leaves_like(held[name], env[name]), strict=True):
                    kept[goes_on] = column[steps.places[last[goes_on]]]
        if len(start) > old:
            places = {name: steps.places[(last if name in self._outcomes else start)[old:]] for name in env}
            new = acted | {name: rows_at(column, places[name]) for name, column in env.items()}
            parts.append(new | {"reward": np.zeros(len(start) - old, np.float32)})
        columns = nest.concatenate(parts)
        sums = np.add.reduceat(np.append(env["reward"][steps.places], np.float32(0)), np.ravel([start, last + 1], "F"))
        return columns | {"reward": (columns["reward"] + sums[::2] * (last >= start)).astype(np.float32)}

    def _expect_columns(self, columns: Batch) -> np.ndarray:
        """Returns the lanes that are cut, which is all of them if the columns have changed."""
        names, was_seen, self._has_seen_names = column_names(columns), self._has_seen_names, True
        changed, self._names = names ^ (self._names or names), names
        if not changed:
            return NO_LANES
        change = f"The steps of {self._scope} have gained or lost the column {min(changed)!r}"
        if was_seen:
            findings.refuse(
                "hook", f"{change}: a batch needs the same columns. Its act and view must always return it."
            )
        else:  # its code was edited before a resume
            logger.warning("%s, so those that waited for a batch are dropped.", change)
        self.held, self._is_cut[:] = Rows(), True
        return np.arange(len(self._is_cut))

    def cut(self, is_cut: np.ndarray, *, keeps_held: bool = True) -> Rows:
        """Ends the sub-episodes of the lanes marked True, and returns the actions that they held, as truncated."""
        self._is_cut |= is_cut
        lanes, columns, _ = self.held
        if not (chosen := is_cut[lanes]).any():
            return Rows(cuts=np.flatnonzero(is_cut))
        self.held = Rows(lanes[~chosen], rows_at(columns, ~chosen))
        chosen = np.flatnonzero(chosen & keeps_held)
        chosen = chosen[lanes[chosen].argsort()]
        ended = rows_at(columns, chosen) | {"truncated": np.ones(len(chosen), bool)}
        return Rows(lanes[chosen], ended, np.setdiff1d(np.flatnonzero(is_cut), lanes[chosen]))

    def get_state(self) -> dict[str, Any]:
        held = (self.held.lanes, self.held.columns) if len(self.held.lanes) else None
        return {"held": held, "has_gaps": self.has_gaps, "is_cut": self._is_cut, "names": sorted(self._names)}

    def set_state(self, state: dict[str, Any]) -> None:
        """With another number of lanes, all are new."""
        self.has_gaps, self._names = state["has_gaps"], set(state["names"])
        if len(state["is_cut"]) == len(self._is_cut):
            self.held, self._is_cut = Rows(*nest.map_nest(np.array, state["held"] or ())), state["is_cut"].copy()

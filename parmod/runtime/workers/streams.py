"""Turns a round's batch into the laned rows of one module: a policy's moves, or the steps that it was called for.

A lane is an env, or one agent of an env. Calls are recorded by the module's scope, or under `POLICY/SCOPE` in a team.
"""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from parmod.envs.multi_agent.team_group import by_agent
from parmod.modules.base import Batch
from parmod.modules.calls import Steps
from parmod.modules.minibatches import as_rows
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.durations import NO_LANES, Actions, Durations, EnvSteps, Rows
from parmod.runtime.workers.module_view import View, episode_ends
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import rows_at

logger = logging.getLogger(__name__)
_FROM_THE_ENV = ("reward", "next_obs", "terminated", "truncated", "mask", "next_mask", "env_reward")
_CALL = ":call"  # beside a move: the number of the call that was made in it, or -1


class Stream(Protocol):
    lanes: int

    @property
    def is_steady(self) -> bool:
        """Whether an episode that has not ended may be expected to go on in the next round."""

    def rows(self, batch: Batch, calls: Mapping[str, Steps]) -> Rows:
        """The module's steps whose outcome has come with this batch."""

    def cut(self, envs: np.ndarray) -> Rows:
        """The episodes of the envs marked True do not go on."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...


def stream_of(resolved: ResolvedJob, scope: str, envs: int) -> Stream | None:
    """None for a module that gets the job's batches."""
    recipe = resolved.modules[scope]
    if recipe.agents:
        return PolicyStream(resolved, scope, envs)
    if recipe.is_called:
        return TeamCallStream(resolved, scope, envs) if resolved.team else CallStream(resolved, scope, envs)
    return None


def _lane_by_lane(batch: Batch) -> EnvSteps:
    time, width = batch["reward"].shape
    return EnvSteps(
        np.arange(width).repeat(time), np.arange(time * width).reshape(time, width).T.ravel(), as_rows(batch)
    )


def _sorted_actions(at: np.ndarray, hold: np.ndarray, columns: Batch) -> Actions:
    order = at.argsort()
    return Actions(at[order], hold[order], rows_at(columns, order))


class CallStream:
    """The steps of a module that `ctx.call` reaches. Their outcomes are what its view makes of the caller's batch."""

    def __init__(self, resolved: ResolvedJob, scope: str, lanes: int) -> None:
        recipe = resolved.modules[scope]
        self.lanes, self._view = lanes, View(scope, recipe.view, recipe.spec or resolved.spec)
        self.durations = Durations(scope, lanes)
        self._has_warned = False

    @property
    def is_steady(self) -> bool:
        return not self.durations.has_gaps

    def rows(self, batch: Batch, calls: Mapping[str, Steps]) -> Rows:
        steps, length = calls.get(self._view.scope), len(batch["reward"])
        env_steps = _lane_by_lane(self.outcomes(batch, steps))
        if steps:
            at = steps["env"] * length + steps["time"]
            return self.durations.join(env_steps, _sorted_actions(at, steps["hold"], steps["columns"]))
        return self.durations.join(env_steps, Actions())

    def outcomes(self, batch: Batch, steps: Steps | None) -> Batch:
        """The columns that the module's steps take from the batch."""
        columns = self._view.inherited({name: batch[name] for name in _FROM_THE_ENV if name in batch})
        if not (steps or len(self.durations.held.lanes)):
            return columns
        columns |= (changes := self._view.changes(batch))
        if steps:
            self._check_observations(batch, changes, steps)
        return columns | episode_ends(columns, batch)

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

    def cut(self, envs: np.ndarray) -> Rows:
        return self.durations.cut(envs)

    def get_state(self) -> Any:
        return self.durations.get_state()

    def set_state(self, state: Any) -> None:
        self.durations.set_state(state)


class PolicyStream:
    """The moves of a policy's agents. Each lasts until the env says what came of it, at that agent's next turn."""

    def __init__(self, resolved: ResolvedJob, scope: str, envs: int, *, with_env_reward: bool = False) -> None:
        recipe, self._roster = resolved.modules[scope], resolved.spec._roster
        assert recipe.spec
        self._scope, self._agents, self._has_state = scope, recipe.agents, recipe.spec.state is not None
        self._with_env_reward = with_env_reward or recipe.wants_env_reward
        self.lanes, self.is_steady = envs * len(self._agents), not self._roster.takes_turns
        self.durations = Durations(scope, self.lanes, resolved.config.info_keys)

    def lanes_of(self, steps: Steps) -> np.ndarray:
        return steps["env"] * len(self._agents) + steps["agent"]

    def rows(self, batch: Batch, calls: Mapping[str, Steps]) -> Rows:
        columns, is_settled = by_agent(batch, self._roster, self._agents, with_state=self._has_state)
        if not self._with_env_reward:
            del columns["env_reward"]
        actions = Actions()
        if steps := calls.get(self._scope):
            at = self.lanes_of(steps) * len(is_settled) + steps["time"]
            actions = _sorted_actions(at, np.ones(len(at), bool), steps["columns"])
        return self.durations.join(_lane_by_lane(columns), actions, is_settled.T.ravel())

    def cut(self, envs: np.ndarray) -> Rows:
        return self.durations.cut(envs.repeat(len(self._agents)), keeps_held=False)

    def get_state(self) -> Any:
        return self.durations.get_state()

    def set_state(self, state: Any) -> None:
        self.durations.set_state(state)


class _CallsOfPolicy:
    """To a module that a policy calls, that policy's moves are the env's steps."""

    def __init__(self, resolved: ResolvedJob, policy: str, scope: str, envs: int) -> None:
        self._policy, self._key = policy, f"{policy}/{scope}"
        self.moves = PolicyStream(resolved, policy, envs, with_env_reward=resolved.modules[scope].wants_env_reward)
        self.called = CallStream(resolved, scope, self.moves.lanes)
        self.waiting: Batch | None = None  # the `hold` and the `columns` of the calls in moves that are still open

    def rows(self, batch: Batch, calls: Mapping[str, Steps]) -> Rows:
        moves, known = self._numbered_moves(batch, calls)
        durations = self.called.durations
        flushed = durations.cut(np.isin(np.arange(self.moves.lanes), moves.cuts))
        if not len(moves.lanes):
            return flushed
        at = np.flatnonzero((numbers := moves.columns.pop(_CALL)) >= 0)
        made = rows_at(known, numbers[at]) if known and len(at) else None
        one_column = nest.map_nest(lambda column: column[:, None], moves.columns)
        outcomes = self.called.outcomes(one_column, made and made | {"time": at, "env": np.zeros_like(at)})
        steps = EnvSteps(moves.lanes, np.arange(len(moves.lanes)), as_rows(outcomes))
        return joined(
            [flushed, durations.join(steps, Actions(at, made["hold"], made["columns"]) if made else Actions())]
        )

    def _numbered_moves(self, batch: Batch, calls: Mapping[str, Steps]) -> tuple[Rows, Batch | None]:
        """The settled moves, and the calls that their column `_CALL` refers to."""
        steps, made, known = calls.get(self._policy), calls.get(self._key), self.waiting
        if steps:
            numbers = np.full((len(batch["reward"]), self.moves.lanes), -1)
            if made:
                numbers[made["time"], self.moves.lanes_of(made)] = np.arange(len(made["time"])) + len(
                    known["hold"] if known else ()
                )
                known = nest.concatenate([*filter(None, [known]), {name: made[name] for name in ("hold", "columns")}])
            steps = steps | {"columns": steps["columns"] | {_CALL: numbers[steps["time"], self.moves.lanes_of(steps)]}}
        moves = self.moves.rows(batch, {self._policy: steps} if steps else {})
        still_open = self.moves.durations.held.columns.get(_CALL, NO_LANES)
        has_call = still_open >= 0
        self.waiting = rows_at(known, still_open[has_call]) if known and has_call.any() else None
        still_open[has_call] = np.arange(has_call.sum())
        return moves, known

    def cut(self, envs: np.ndarray) -> Rows:
        self.moves.cut(envs)
        return self.called.cut(envs.repeat(self.moves.lanes // len(envs)))


class TeamCallStream:
    """The steps of a module that policies call. It has the lanes of each of them, one policy's after another's."""

    def __init__(self, resolved: ResolvedJob, scope: str, envs: int) -> None:
        self._parts = [_CallsOfPolicy(resolved, policy, scope, envs) for policy in resolved.modules[scope].callers]
        *self._offsets, self.lanes = np.cumsum([0, *(part.moves.lanes for part in self._parts)]).tolist()

    @property
    def is_steady(self) -> bool:
        return all(part.moves.is_steady and part.called.is_steady for part in self._parts)

    def rows(self, batch: Batch, calls: Mapping[str, Steps]) -> Rows:
        return self._side_by_side([part.rows(batch, calls) for part in self._parts])

    def cut(self, envs: np.ndarray) -> Rows:
        return self._side_by_side([part.cut(envs) for part in self._parts])

    def _side_by_side(self, parts: list[Rows]) -> Rows:
        pairs = zip(parts, self._offsets, strict=True)
        return joined([Rows(rows.lanes + offset, rows.columns, rows.cuts + offset) for rows, offset in pairs])

    def get_state(self) -> Any:
        return [(part.moves.get_state(), part.called.get_state(), part.waiting) for part in self._parts]

    def set_state(self, state: Any) -> None:
        for part, (moves, called, waiting) in zip(self._parts, state, strict=False):
            part.waiting = waiting
            part.moves.set_state(moves)
            part.called.set_state(called)


def joined(parts: list[Rows]) -> Rows:
    """Parts that follow each other, as one. A lane's rows must have ended where a later part cuts it."""
    cuts, lanes = NO_LANES, NO_LANES
    for part in parts:
        cuts, lanes = np.union1d(cuts, np.setdiff1d(part.cuts, lanes)), np.append(lanes, part.lanes)
    if not len(lanes):
        return Rows(cuts=cuts)
    order = lanes.argsort(kind="stable")
    return Rows(
        lanes[order], rows_at(nest.concatenate([part.columns for part in parts if len(part.lanes)]), order), cuts
    )

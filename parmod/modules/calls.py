"""What `ctx.call` does: it lets another module act for some rows, and keeps that module's carry and steps."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from parmod.utils import nest
from parmod.utils.errors import ParmodError, UsageError, unknown
from parmod.utils.nest import Nest

if TYPE_CHECKING:
    from parmod.modules.context import Context

Steps = dict[str, Any]  # of one module: `time`, `env` and `hold`, each `[steps]`, and its `columns`
_FILLED_BY_THE_JOB = ("obs", "reward", "next_obs", "terminated", "truncated")


@dataclass
class Calls:
    """A context's record of the modules that have acted for it. Arrays have a row for each of its envs."""

    allowed: tuple[str, ...] | None = None  # outside a job, any module may be called
    own_steps: dict[str, int] = field(default_factory=dict)
    made: list[tuple[str, Steps]] | None = None  # a list while a rollout is recorded
    count: int = 0
    time: int = 0
    carries: dict[str, Nest] = field(default_factory=dict)
    ongoing: dict[str, np.ndarray] = field(default_factory=dict)  # where a call would go on with a sub-episode
    held: dict[str, np.ndarray] = field(default_factory=dict)
    _called: dict[str, np.ndarray] = field(default_factory=dict)  # in this step
    _mask: Any = None  # the env's, whoever calls
    _reward: Any = None

    def begin_step(self, ctx: "Context") -> None:
        first, self._mask, self._reward = ctx.first, ctx.mask, ctx.reward
        if len(first) != self.count:
            self.count, self.carries, self.ongoing, self.held = len(first), {}, {}, {}
        self._called = {}
        self.ongoing = {scope: ongoing & ~first for scope, ongoing in self.ongoing.items()}

    def end_step(self, waits: Any = False) -> None:
        """In the rows that `waits` marks, it was another agent's turn."""
        self.time += 1
        for scope, ongoing in self.ongoing.items():
            ongoing &= self.held[scope] | self._called.get(scope, False) | waits

    def start_recording(self) -> None:
        self.made, self.time = [], 0

    def take_recorded(self) -> dict[str, Steps]:
        made, self.made = self.made, None
        return join_by_scope(made or ())

    def get_state(self) -> dict[str, Any]:
        return {"count": self.count, "carries": self.carries, "ongoing": self.ongoing, "held": self.held}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.carries, self.ongoing, self.held = nest.map_nest(
            np.array, (state["carries"], state["ongoing"], state["held"])
        )

    def call(self, ctx: "Context", scope: str, obs: Nest, rows: Any, first: Any, hold: bool) -> dict[str, Any]:
        module, count = self._module(ctx, scope), len(ctx.first)
        chosen = _indices(rows, count)
        if np.ndim(hold):
            raise UsageError("ctx.call's hold is one boolean for all rows. To hold only some, make two calls.")
        obs = _rows_of(scope, module.spec.obs, obs, chosen, count)
        if not len(chosen):
            return {"action": nest.map_nest(lambda space: np.zeros((0, *space.shape), space.dtype), module.spec.action)}
        envs = chosen if ctx._envs is None else ctx._envs[chosen]
        begins = ~self._mark(scope, envs, hold)
        if first is not None:
            begins |= _flags("first", first, count)[chosen]
        inner = type(ctx)(ctx.rng, ctx.greedy, self.own_steps.get(scope, ctx.env_steps), begins, modules=ctx.modules)
        inner._calls, inner._envs = self, envs
        inner.mask = None if self._mask is None or module.spec._has_own_actions else self._mask[envs]
        inner.reward = None if self._reward is None else np.where(begins, 0.0, self._reward[envs])
        if scope in self.carries:
            inner.carry = nest.map_nest(lambda carry: carry[envs], self.carries[scope])
        inner.carry = module._restarted_carry(inner.carry, begins)
        before = None if module._carry_at_start() is None else nest.map_nest(np.array, inner.carry)
        columns = _checked(scope, module._act_for_job(nest.read_only(obs), inner), len(envs), module.spec.action)
        if inner.carry is not None:
            self._keep_carry(scope, envs, inner.carry)
        if self.made is not None:
            carry = {} if before is None else {"carry": nest.map_nest(widened, before, inner.carry)}
            kept = {"obs": obs, "first": begins} | carry | nest.map_nest(np.array, columns)
            where = {"time": np.full(len(envs), self.time), "env": envs, "hold": np.full(len(envs), bool(hold))}
            self.made.append((scope, where | {"columns": kept}))
        return columns

    def _module(self, ctx: "Context", scope: str) -> Any:
        if scope not in ctx.modules:
            raise UsageError(unknown("scope in ctx.call:", scope, ctx.modules))
        if self.allowed is not None and scope not in self.allowed:
            raise UsageError(
                f"ctx.call({scope!r}) needs {scope!r} in the delegates_to of the class that calls, so that the job "
                "gives that module its own steps only. The job must get that class itself, and not a function."
            )
        return ctx.modules[scope]

    def _mark(self, scope: str, envs: np.ndarray, hold: bool) -> np.ndarray:
        """Returns where a sub-episode was going on."""
        for table in (self.ongoing, self.held, self._called):
            if scope not in table:
                table[scope] = np.zeros(self.count, bool)
        if self._called[scope][envs].any():
            raise UsageError(f"ctx.call({scope!r}) got the same row twice in one step. A module takes one step in it.")
        was_ongoing = self.ongoing[scope][envs]
        self.ongoing[scope][envs] = self._called[scope][envs] = True
        self.held[scope][envs] = hold
        return was_ongoing

    def _keep_carry(self, scope: str, envs: np.ndarray, carry: Nest) -> None:
        def with_rows(rows: np.ndarray, kept: np.ndarray | None = None) -> np.ndarray:
            kept = np.zeros((self.count, *rows.shape[1:]), rows.dtype) if kept is None else kept
            kept = kept.astype(np.result_type(kept, rows), copy=False)
            kept[envs] = rows
            return kept

        earlier = [self.carries[scope]] if scope in self.carries else []
        self.carries[scope] = nest.map_nest(with_rows, nest.map_nest(np.asarray, carry), *earlier)


def take_step(agent: Any, obs: Nest, ctx: "Context") -> dict[str, Any]:
    """`act`, for the module that the env's step starts from."""
    if ctx._calls:
        ctx._calls.begin_step(ctx)
    columns = agent._act_for_job(obs, ctx)
    if ctx._calls:
        ctx._calls.end_step()
    return columns


def widened(start: np.ndarray, later: Any) -> np.ndarray:
    """`initial_carry` may give one number for a whole state, which `act` then spreads out."""
    shape = (len(start), *[1] * (np.ndim(later) - start.ndim), *start.shape[1:])
    return np.broadcast_to(start.reshape(shape), np.shape(later)) if start.size < np.size(later) else start


def join_by_scope(pairs: Iterable[tuple[str, Steps]]) -> dict[str, Steps]:
    by_scope: dict[str, list[Steps]] = {}
    for scope, steps in pairs:
        by_scope.setdefault(scope, []).append(steps)
    return {scope: _joined(scope, parts) for scope, parts in by_scope.items()}


def due_and_later(
    earlier: dict[str, Steps], recorded: dict[str, Steps], times: np.ndarray, length: int
) -> tuple[dict[str, Steps], dict[str, Steps]]:
    """Gives `recorded` steps the `times` that their env steps have in a batch. Returns those in it, and the rest."""
    retimed = [(scope, steps | {"time": times[steps["time"], steps["env"]]}) for scope, steps in recorded.items()]
    due, later = {}, {}
    for scope, steps in join_by_scope([*earlier.items(), *retimed]).items():
        if (is_due := (steps["time"] >= 0) & (steps["time"] < length)).any():
            due[scope] = nest.rows_at(steps, is_due)
        if (is_later := steps["time"] >= length).any():
            later[scope] = nest.rows_at(steps | {"time": steps["time"] - length}, is_later)
    return due, later


def _joined(scope: str, parts: list[Steps]) -> Steps:
    if odd := {name for part in parts for name in part["columns"].keys() ^ parts[0]["columns"].keys()}:
        raise UsageError(f"{scope}.act returns the column {min(odd)!r} only in some steps. It must do so in all.")
    return nest.concatenate(parts)


def _flags(name: str, given: Any, count: int) -> np.ndarray:
    flags = np.asarray(given)
    if flags.dtype != bool or flags.shape != (count,):
        raise UsageError(f"ctx.call's {name} must be {count} booleans, one for each env, not {given!r}.")
    return flags


def _indices(rows: Any, count: int) -> np.ndarray:
    if rows is None:
        return np.arange(count)
    given = np.asarray(rows)
    if given.dtype == bool:
        return _flags("rows", given, count).nonzero()[0]
    is_whole = given.ndim == 1 and (given.dtype.kind in "iu" or not given.size)
    if not is_whole or len({row for row in given.tolist() if 0 <= row < count}) < len(given):
        raise UsageError(f"ctx.call's rows must be booleans, or different indices below {count}, not {rows!r}.")
    return given.astype(np.int64)


def _rows_of(scope: str, spaces: Nest, obs: Nest, rows: np.ndarray, count: int) -> Nest:
    def take(space: Any, values: Any) -> np.ndarray:
        if np.shape(values) != (count, *space.shape):
            raise ValueError
        return np.asarray(values, space.dtype)[rows]

    try:
        return nest.map_nest(take, spaces, obs)
    except (KeyError, IndexError, TypeError, ValueError):
        wanted = nest.map_nest(lambda space: (count, *space.shape), spaces)
        given = {name: np.shape(part) for name, part in obs.items()} if isinstance(obs, dict) else np.shape(obs)
        raise UsageError(
            f"ctx.call({scope!r}) needs an observation of that module's space for every env, shaped {wanted}, and got "
            f"{given}. `rows` picks among them, and pm.module(..., spec=...) gives a module other spaces."
        ) from None


def _checked(scope: str, columns: Any, count: int, actions: Nest) -> dict[str, Any]:
    if not (isinstance(columns, dict) and "action" in columns):
        raise UsageError(f'{scope}.act must return a dict with "action", not {columns!r}.')
    arrays = {
        name: nest.map_nest(np.asarray, column) if isinstance(column, (dict, tuple)) else np.asarray(column)
        for name, column in columns.items()
    }
    for name, array in nest.named_leaves(arrays):
        if name in _FILLED_BY_THE_JOB:
            raise UsageError(f"{scope}.act returns the column {name!r}, which the job fills. Give it another name.")
        if array.shape[:1] != (count,):
            raise UsageError(f"{scope}.act was called for {count} rows, but its {name!r} is shaped {array.shape}.")
    try:
        nest.map_nest(lambda space, action: space.to_env(action), actions, arrays["action"])
    except ParmodError as error:
        raise type(error)(f"{scope}.{error}") from None
    return arrays

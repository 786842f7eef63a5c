"""`predict` and the estimates: the env's own observations, one or many, go to an agent, and its answers come back."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from parmod.envs.masks import MASK, MaskReader
from parmod.envs.normalization import Normalization
from parmod.envs.validation import EnvReader, as_numbers
from parmod.modules.calls import Calls, take_step
from parmod.modules.context import Context
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, Spec, leaves_like, split_actions
from parmod.utils.table_schema import UNKNOWN

_answering: ContextVar[Any] = ContextVar("answering", default=None)


def predict(agent: Any, obs: Any, mask: Any, given: Context | None, first: Any, reward: Any, *, greedy: bool) -> Any:
    query, ctx = _prepare(agent, obs, mask, given, first, reward, needs_mask=True)
    ctx.greedy, ctx.predicting = greedy, True
    try:
        with _answered_by(agent):
            action = take_step(agent, query.obs, ctx)["action"]
        if given is None and ctx._calls and ctx._calls.carries:
            raise UsageError(f"{min(ctx._calls.carries)} has a carry. Pass ctx=, a new pm.Context() each episode.")
        return query.actions(action)
    finally:
        ctx.first = ctx.reward = None  # so that what the next call finds there is the caller's


def estimate(
    agent: Any, name: str, obs: Any, mask: Any, given: Context | None, *, first: Any = None, reward: Any = None
) -> Any:
    given = dataclasses.replace(given) if isinstance(given, Context) else given  # a copy, so that its carry stays
    needs_mask = name not in agent.estimates_without_mask
    query, ctx = _prepare(agent, obs, mask, given, first, reward, needs_mask=needs_mask)
    ctx.greedy, ctx._calls = True, copy.deepcopy(ctx._calls)
    if ctx._calls:
        ctx._calls.begin_step(ctx)
    with _answered_by(agent):
        estimates = agent.estimate(query.obs, ctx)
    if name == "values" and name not in estimates and query.spec.state is not None:
        raise UsageError(f"With central_critic, {type(agent).__name__} has no values for an observation alone.")
    if name == "q_values" and name not in estimates and _is_box(query.spec.action):
        raise UsageError(f"{query.spec.action_space} has no list of actions. Write q_values(obs, action).")
    if name not in estimates:
        others = f"only {' and '.join(estimates)}" if estimates else "and no other estimates"
        raise UsageError(f"{type(agent).__name__} has no {name} on {query.spec.action_space}, {others}.")
    return query.numbers(estimates[name])


def action_values(
    agent: Any, obs: Any, action: Any, mask: Any, given: Context | None, *, first: Any = None, reward: Any = None
) -> Any:
    given = dataclasses.replace(given) if isinstance(given, Context) else given
    query, ctx = _prepare(agent, obs, mask, given, first, reward, needs_mask=False)
    actions, is_single = query.given_actions(action)
    if len(actions) != query.rows and not query.is_single:
        raise UsageError(f"There are {len(actions)} actions for {query.rows} observations.")
    rows = np.broadcast_to(np.arange(query.rows), len(actions))
    if _is_box(query.spec.action):
        inputs = query.obs, agent._agent_memory.inputs(query.obs, ctx) if agent._agent_memory else ()
        seen, memory_inputs = nest.map_nest(lambda column: None if column is None else column[rows], inputs)
        values = agent._run_action_values(seen, actions, *memory_inputs)
    else:
        of_all = estimate(agent, "q_values", obs, mask, ctx)
        values = np.reshape(of_all, (query.rows, -1))[rows, actions]
    return float(values[0]) if is_single and query.is_single else values


def _is_box(actions: Nest) -> bool:
    return isinstance(actions, Space) and actions.kind == "box"


@contextmanager
def _answered_by(agent: Any) -> Iterator[None]:
    """An `act` may ask its own agent for values, with observations that have been normalised already."""
    token = _answering.set(agent)
    try:
        yield
    finally:
        _answering.reset(token)


def _prepare(
    agent: Any, obs: Any, mask: Any, given: Context | None, first: Any, reward: Any, *, needs_mask: bool
) -> tuple["Query", Context]:
    if not isinstance(given, Context | None):
        raise UsageError(f"ctx must be a pm.Context(), not a {type(given).__name__}.")
    origin, inputs = agent._loaded_from, None if _answering.get() is agent else agent._trained_inputs
    spec = origin.spec if origin else agent.spec  # an __init__ need not pass it on
    query = Query.of(spec, obs, mask, inputs.normalization(spec) if inputs else None)
    if needs_mask and inputs and inputs.has_masks and query.mask is None:
        raise UsageError(
            f"{type(agent).__name__} was trained with action masks, and without one could pick a forbidden action. "
            "Pass mask=, with all ones where every action is allowed."
        )
    ctx, initial = given or Context(), agent._carry_at_start()
    if initial is not None and given is None:
        raise UsageError(f"{type(agent).__name__} has a carry. Pass ctx=, a new pm.Context() for each episode.")
    if initial is not None and ctx.carry is not None:
        query.check_carry(initial, ctx.carry)
    first, reward = ctx.first if first is None else first, ctx.reward if reward is None else reward
    reward = None if reward is None else query.one_each("reward", reward)
    is_new = ctx.carry is None and ctx._calls is None
    ctx.mask, ctx.first, ctx.reward = query.mask, query.starts(first) | is_new, reward
    if ctx.first.any():
        agent._begin_episodes(ctx)
    if origin:
        ctx.env_steps, ctx.modules = origin.own_steps.get(agent._scope, origin.env_steps), origin.helpers
        if ctx._calls is None and origin.own_steps and agent.delegates_to:
            ctx._calls = Calls(own_steps=origin.own_steps)
    return query, ctx


@dataclass
class TrainedInputs:
    """What the env gave a policy in training beyond its raw observations, which a caller gives."""

    statistics: list[dict[str, Any]]  # of its NormalizeObservation wrappers
    has_masks: bool
    _normalization: Normalization | None = None

    def normalization(self, spec: Spec) -> Normalization | None:
        self._normalization = self._normalization or Normalization.of(self.statistics, spec.obs, spec.make_env)
        return self._normalization


class Query(NamedTuple):
    spec: Spec
    obs: Nest
    mask: np.ndarray | None
    rows: int
    is_single: bool

    @classmethod
    def of(cls, spec: Spec, obs: Any, mask: Any, normalization: Normalization | None = None) -> "Query":
        """A batch has a leading axis on each array, or is a list of observations."""
        obs = spec._table.encoded_obs(obs) if spec._table else obs
        if _is_list_of_nests(spec.obs, obs):
            obs = nest.stack([_arrays(spec.obs, one, "obs") for one in obs])
        arrays = _arrays(spec.obs, obs, "obs")
        pairs = zip(nest.named_leaves(spec.obs, "obs"), nest.leaves(arrays), strict=True)
        counts = {path: _count(path, space, array) for (path, space), array in pairs}
        if len(set(counts.values())) > 1:
            sizes = ", ".join(f"{path} has {count or 'no batch axis'}" for path, count in counts.items())
            raise UsageError(f"The parts of obs must be all single or all batches of one size: {sizes}.")
        [count] = set(counts.values())
        arrays = normalization(arrays) if normalization else arrays
        batch = nest.map_nest(lambda space, x: space.from_env(x.reshape(-1, *space.shape)), spec.obs, arrays)
        masks = None
        if mask is not None:
            masks = _flat_masks(spec, [mask] if count is None else _mask_rows(mask, count))
        elif spec._has_mask_in_obs:
            masks = _flat_masks(spec, [arrays[MASK]] if count is None else _rows_of_parts(arrays[MASK], count))
        return cls(spec, batch, masks, count or 1, count is None)

    def one_each(self, name: str, values: Any) -> np.ndarray:
        """A number for each observation. A single one stands for all."""
        array = as_numbers(values)
        if array is None or array.shape not in ((), (self.rows,)) or not np.isfinite(array).all():
            raise UsageError(f"{name} must have one value for each of the {self.rows} observations, not {values!r}.")
        return np.broadcast_to(array, self.rows).astype(np.float64)

    def starts(self, first: Any) -> np.ndarray:
        values = self.one_each("first", False if first is None else first)
        if not np.isin(values, (0, 1)).all():
            raise UsageError(f"first must be True or False for each observation, not {first!r}.")
        return values == 1

    def check_carry(self, initial: Nest, carry: Nest) -> None:
        for start, part in zip(nest.leaves(initial), leaves_like(initial, carry), strict=True):
            shape = np.shape(part)
            if shape[:1] != (self.rows,) or not _spreads_to(np.shape(start), shape[1:]):
                raise UsageError(
                    f"ctx.carry has the shape {shape}, but {self.rows} observations need "
                    f"{(self.rows, *np.shape(start))}. A Context serves one agent and one batch of envs."
                )

    def actions(self, actions: Nest) -> Any:
        spaces = self.spec.action
        if self.spec._table:
            named = self.spec._table.named_actions(spaces.to_env(np.asarray(actions)))
            return nest.map_nest(lambda column: column[0].item(), named) if self.is_single else named
        if self.is_single:
            return split_actions(spaces, actions)[0]
        return nest.map_nest(lambda space, rows: space.to_env(np.asarray(rows)), spaces, actions)

    def given_actions(self, action: Any) -> tuple[np.ndarray, bool]:
        """The env's own actions as a batch of the module's, and whether a single one was given."""
        space, table = self.spec.action, self.spec._table
        if not (isinstance(space, Space) and space.kind in ("box", "discrete")):
            raise UsageError(f"q_values takes an action of a Box or a Discrete space, not of {self.spec.action_space}.")
        if table:
            return self._actions_of_table(action)
        array = _arrays(space, action, "action")
        count = _count("action", space, array)
        if space.kind == "box" and not space.holds(array):
            raise UsageError(f"action must lie in {space.source}, outside of which the critic has learned nothing.")
        return space.from_env(array.reshape(-1, *space.shape)), count is None

    def _actions_of_table(self, action: Any) -> tuple[np.ndarray, bool]:
        table = self.spec._table
        assert table
        if len(table.action) > 1 and not (isinstance(action, Mapping) and action.keys() >= table.action.keys()):
            raise UsageError(f"action must be a dict with {list(table.action)}, not {_described(action)}.")
        columns = {name: action[name] if len(table.action) > 1 else action for name in table.action}
        named = {name: np.atleast_1d(column) for name, column in columns.items()}
        actions = table.encoded_actions(named if len(named) > 1 else next(iter(named.values())))
        if table.choices and (actions == UNKNOWN).any():
            raise UsageError(f"The table never had the action {action!r:.200}, so it has no value.")
        return actions, not any(map(np.ndim, columns.values()))

    def numbers(self, rows: Any) -> Any:
        rows = np.asarray(rows)
        return rows if not self.is_single else rows[0] if rows.ndim > 1 else float(rows[0])


def _spreads_to(start: tuple[int, ...], later: tuple[int, ...]) -> bool:
    """`initial_carry` may give one number for a whole state."""
    sizes = zip(reversed(start), reversed(later), strict=False)
    return len(start) <= len(later) and all(given in (1, size) for given, size in sizes)


def _is_list_of_nests(spaces: Nest, obs: Any) -> bool:
    kind = Mapping if isinstance(spaces, dict) else tuple if isinstance(spaces, tuple) else None
    return bool(kind and isinstance(obs, list) and obs and all(isinstance(one, kind) for one in obs))


def _arrays(spaces: Nest, value: Any, path: str) -> Nest:
    if isinstance(spaces, dict):
        if not (isinstance(value, Mapping) and value.keys() >= spaces.keys()):
            raise UsageError(f"{path} must be a dict with {list(spaces)}, not {_described(value)}.")
        return {key: _arrays(inner, value[key], f"{path}/{key}") for key, inner in spaces.items()}
    if isinstance(spaces, tuple):
        if not (isinstance(value, (tuple, list)) and len(value) == len(spaces)):
            raise UsageError(f"{path} must be a tuple of {len(spaces)} parts, not {_described(value)}.")
        return tuple(_arrays(inner, value[index], f"{path}/{index}") for index, inner in enumerate(spaces))
    if (array := as_numbers(value)) is None:
        is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)
        hint = " reset() returns (obs, info)." if is_pair else ""
        raise UsageError(f"{path} must be numbers of {spaces.source}, not {_described(value)}.{hint}")
    return array


def _described(value: Any) -> str:
    return f"one with {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def _count(path: str, space: Space, array: np.ndarray) -> int | None:
    """The size of the batch, or None for a single value."""
    is_single = array.shape == space.shape
    if not (is_single or (array.ndim and array.shape[1:] == space.shape and len(array))):
        raise UsageError(f"{path} must have the shape {space.shape}, or be a batch of such, not {array.shape}.")
    if not np.isfinite(array).all():
        raise UsageError(f"{path} holds a NaN or an infinity.")
    if space.dtype.kind != "f":  # a choice or a byte, which converting would change in silence
        low, high = (0, 255) if space.kind == "box" else (0, space.high)
        values = array - getattr(space.source, "start", 0)
        if (is_wrong := (values < low) | (values > high) | (values % 1 != 0)).any():
            raise UsageError(f"{path} holds {array[is_wrong].flat[0]}, which is not in {space.source}.")
    return None if is_single else len(array)


def _mask_rows(mask: Any, count: int) -> list[Any]:
    """A batch is a sequence of masks, or has a mask's own parts with a leading axis on each."""
    if isinstance(mask, (Mapping, tuple)):
        parts = [part for part in nest.leaves(mask) if part is not None]
        if parts and all(isinstance(part, np.ndarray) and part.ndim > 1 and len(part) == count for part in parts):
            return _rows_of_parts(mask, count)
    if isinstance(mask, Mapping) or not np.iterable(mask):
        raise UsageError(f"mask must be a list of {count} masks, or have arrays with a leading axis of {count}.")
    if len(rows := list(mask)) != count:
        raise UsageError(f"There are {len(rows)} masks for {count} observations.")
    return rows


def _rows_of_parts(mask: Any, count: int) -> list[Any]:
    return [nest.map_nest(lambda part, row=row: None if part is None else part[row], mask) for row in range(count)]


def _flat_masks(spec: Spec, rows: list[Any]) -> np.ndarray:
    masks = MaskReader(EnvReader("The caller", spec.obs), spec.action).read([{MASK: row} for row in rows], None)
    if not masks.any(-1).all():
        raise UsageError("A mask allows no action.")
    return masks

"""A job's spaces as plain data, so that its agent can be loaded where its env cannot be built."""

from typing import Any

import gymnasium as gym
import numpy as np

from parmod.envs.multi_agent.roster import Roster
from parmod.utils.nest import Nest
from parmod.utils.spaces import Encoding, Space, Spec, convert_space
from parmod.utils.table_schema import TableSchema

_BOX_ARRAYS = ("low", "high", "bounded_below", "bounded_above")


def store_spaces(spec: Spec) -> dict[str, Any]:
    if (roster := spec._roster) is None:
        flags: dict[str, Any] = {"has_mask_in_obs": True} if spec._has_mask_in_obs else {}
        flags |= {"table": vars(spec._table)} if spec._table else {}
        return {"obs": _stored(spec.obs), "action": _stored(spec.action)} | flags
    state = None if roster.state is None else _stored(roster.state)
    agents = {"masked": roster.masked, "state": state, "takes_turns": roster.takes_turns}
    return {"obs": _stored(roster.obs), "action": _stored(roster.action), "roster": agents}


def spec_from(stored: dict[str, Any], num_envs: int, make_env: Any, encoding: Encoding) -> Spec:
    obs = _rebuilt(stored["obs"], encoding=encoding)
    action = _rebuilt(stored["action"], encoding=encoding, keep_uint8=False)
    if (agents := stored.get("roster")) is None:
        table = TableSchema(**stored["table"]) if "table" in stored else None
        return Spec(obs, action, num_envs, make_env, _has_mask_in_obs="has_mask_in_obs" in stored, _table=table)
    state = None if agents["state"] is None else _rebuilt(agents["state"], encoding=encoding)
    return Roster(obs, action, agents["masked"], state, agents["takes_turns"]).spec(num_envs, make_env)


def _stored(spaces: Nest) -> Any:
    """Each space becomes a list, which tells it from the dicts and tuples that nest spaces."""
    if isinstance(spaces, dict):
        return {key: _stored(part) for key, part in spaces.items()}
    if not isinstance(spaces, Space):
        return tuple(map(_stored, spaces))
    source = spaces.source
    names = {"box": _BOX_ARRAYS, "discrete": ("n", "start"), "multi_discrete": ("nvec", "start")}.get(spaces.kind, ())
    arrays = [np.asarray(getattr(source, name)) for name in names]
    compact = [array.flat[0] if array.size and (array == array.flat[0]).all() else array for array in arrays]
    return [spaces.kind, tuple(map(int, spaces.shape)), source.dtype.name, *compact]


def _rebuilt(stored: Any, **options: Any) -> Nest:
    if isinstance(stored, dict):
        return {key: _rebuilt(item, **options) for key, item in stored.items()}
    if isinstance(stored, tuple):
        return tuple(_rebuilt(item, **options) for item in stored)
    kind, shape, dtype, *compact = stored
    arrays = [np.broadcast_to(array, shape).copy() for array in compact]
    space: Any
    if kind == "box":
        space = gym.spaces.Box(arrays[0], arrays[1], shape, dtype)
        space.bounded_below, space.bounded_above = arrays[2:]
    elif kind == "discrete":
        space = gym.spaces.Discrete(int(arrays[0]), start=int(arrays[1]))
    elif kind == "multi_discrete":
        space = gym.spaces.MultiDiscrete(arrays[0], dtype, start=arrays[1])
    else:
        space = gym.spaces.MultiBinary(shape)
    return convert_space(space, **options)

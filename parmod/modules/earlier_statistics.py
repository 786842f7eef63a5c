"""The part of `runtime.checkpoints.migrate` that needs the module: statistics that were stored before format 4.

Params files are upgraded too, and they are read below the runtime.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parmod.modules.normalizer import FIXED, RunningMoments, moments_of_bounds
from parmod.state.walker import StateTree, is_under
from parmod.utils.nest import leaves

FIRST_FORMAT = 4
_EPSILON = np.float32(1e-8)  # which was added to every variance where it was used
_MANY_ROLLOUTS = 1_000  # so that the scale in which a critic has learned changes only slowly
State = dict[str, Any]


def concerns(module: Any) -> bool:
    return any(isinstance(part, RunningMoments) or _is_normalized(part) for part in StateTree(module).owners.values())


def _is_normalized(part: Any) -> bool:
    return getattr(part, "_is_normalized", False) is True


def upgraded(module: Any, stored: Mapping[str, Any]) -> State:
    """Statistics that `module` has and `stored` lacks become fixed maps that change nothing, so it acts as it did."""
    state, owners = dict(stored), StateTree(module).owners
    for path, owner in owners.items():
        if isinstance(owner, RunningMoments) and (key := f"{path}/variance") in state:
            state[key] = state[key] + _EPSILON
    for path, agent in owners.items():
        if _is_normalized(agent):
            prefix = path and f"{path}/"
            state = _observation_statistics(agent, prefix) | _with_value_scale(agent, prefix, state)
    return state


def _moments(path: str, mean: Any, variance: Any) -> State:
    found = {"mean": mean, "variance": variance, "count": FIXED}
    return {f"{path}/{name}": np.asarray(value, np.float32) for name, value in found.items()}


def _observation_statistics(agent: Any, prefix: str) -> State:
    """Without any, an encoder scaled whole numbers by their bounds."""
    state = _moments(f"{prefix}previous_reward_moments", 0, 1) if agent._measures_previous_reward else {}
    for index, space in enumerate(leaves(agent.spec.obs)):
        if moments := getattr(agent.normalizer, str(index), None):
            state |= _moments(f"{prefix}normalizer/{index}", *moments_of_bounds(space, moments.mean.shape))
    return state


def _with_value_scale(agent: Any, prefix: str, state: State) -> State:
    """PPO divided rewards by the deviation in `return_moments`, and IQL multiplied them by `reward_scale`."""
    gone = [prefix + name for name in ("return_moments", "carried_returns", "reward_scale") if not hasattr(agent, name)]
    old = {path.removeprefix(prefix): value for path, value in state.items() if is_under(path, gone)}
    state, root = {path: value for path, value in state.items() if not is_under(path, gone)}, f"{prefix}value_scale"
    if not agent.config.normalize_reward:
        return state
    variance = old["return_moments/variance"] + _EPSILON if old.get("return_moments/count") else 1
    lacking = {"offset": 0, "scale": np.sqrt(variance) / old.get("reward_scale", 1)}
    lacking |= {"rollouts": _MANY_ROLLOUTS, "largest_error": 0, "products": np.diag([FIXED, 0, 0])}
    variables = {name: getattr(agent.value_scale, name) for name in lacking if hasattr(agent.value_scale, name)}
    return {f"{root}/{name}": np.asarray(lacking[name], x.dtype.name) for name, x in variables.items()} | state

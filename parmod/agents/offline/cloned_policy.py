"""Hands the policy of an agent that is made for datasets to an agent of another kind."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parmod.agents.offline.base import OfflineAgent
from parmod.modules.distributions import ActionDistribution
from parmod.modules.networks import MLP
from parmod.state import module_state
from parmod.state.leaves import Kind
from parmod.state.parts import require_same_standardising
from parmod.state.snapshot import write_state
from parmod.state.walker import StateTree, is_under
from parmod.utils import nest
from parmod.utils.errors import UsageError

MARK = "has_measured_data"  # in the state of every such agent
_IN_A_NETWORK = {path: path for path in ("actor/encoder", "actor/memory", "actor/head", "previous_reward_moments")}
_IN_PPO = _IN_A_NETWORK | {"actor/encoder": "encoder", "actor/memory": "actor_memory", "actor/head": "actor"}
_FIRST_LOG_STD = -2.0  # SAC's, which cloning has not learned: it explores near the cloned action


def take_policy(module: Any, saved: Mapping[str, Any], cloned_settings: Mapping[str, Any]) -> None:
    """An agent with the same networks takes them all."""
    name, tree = type(module).__name__, StateTree(module)
    weights = tree.select(Kind.WEIGHT)
    if not hasattr(module, "actor"):
        raise UsageError(f"{name} has no actor that a cloned policy fits. Name a part to take, such as encoder.")
    _require_same_form(module, cloned_settings)
    require_same_standardising(module, saved["state"])
    state = module._upgraded(saved["state"], module.state_version, saved["format"])
    networks = ("normalizer", "actor", "critic", "value", "q_target", "actor_target")
    if isinstance(module, OfflineAgent) and _paths(weights, networks) == _paths(state, networks):
        module_state.take_weights(module, saved)
        return
    places = _IN_A_NETWORK if hasattr(module.actor, "head") else _IN_PPO
    taken, head = dict[str, Any](), places["actor/head"]
    for old, new in places.items():
        taken |= _moved(state, old, new)
    if hasattr(module, "log_temperature") and isinstance(layers := tree.owners[head], MLP):
        taken |= _with_deviations(taken, f"{head}/{len(layers.layers) - 1}", layers.size)
    wanted = {path: np.shape(weights[path].get()) for path in _paths(weights, places.values())}
    if wanted != {path: np.shape(taken[path]) for path in _paths(taken, places.values())}:
        hidden = ",".join(map(str, cloned_settings.get("hidden", ())))
        raise UsageError(
            f"{name}'s actor differs from the cloned one, which has hidden={hidden}. Give both one network."
        )
    taken |= _moved(state, "normalizer", "normalizer")
    for target in ("actor_target", "q_target"):
        taken |= _moved(taken, "actor", target) if hasattr(module, target) else {}
    write_state(tree, taken, Kind.WEIGHT, list(taken))


def _paths(state: Mapping[str, Any], roots: Any) -> set[str]:
    """Streams for dropout stay behind."""
    return {path for path in state if is_under(path, roots) and "seed_generator" not in path}


def _moved(state: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    return {new + path.removeprefix(old): state[path] for path in _paths(state, [old])}


def _require_same_form(module: Any, cloned_settings: Mapping[str, Any]) -> None:
    form = {"activation": getattr(module.config, "activation", "relu")}
    if any(space.kind == "box" for space in nest.leaves(module.spec.action)):
        form["squash"] = getattr(
            module.config, "squash", not isinstance(getattr(module, "distribution", None), ActionDistribution)
        )
    form["memory"] = getattr(module.config, "memory", "none") if module._has_memory else "none"
    if module._has_memory:
        names = "memory_size", "previous_action", "previous_reward"
        form |= {name: getattr(module.config, name, False) for name in names}
    cloned = {"activation": "relu", "squash": True, "memory": "none"} | dict(cloned_settings)
    if unlike := [f"{key}={str(value).lower()}" for key, value in form.items() if cloned.get(key) != value]:
        raise UsageError(
            f"{type(module).__name__} would act unlike that policy. Clone it by bc with {' and '.join(unlike)}."
        )
    if module._wants_env_reward and not module._measures_previous_reward:
        raise UsageError(f"That policy standardises its previous reward. Give {module._scope} normalize_reward=true.")


def _with_deviations(taken: Mapping[str, Any], layer: str, outputs: int) -> dict[str, np.ndarray]:
    kernel, bias = taken.get(f"{layer}/kernel"), taken.get(f"{layer}/bias")
    if kernel is None or bias is None or 2 * len(bias) != outputs:
        return {}
    return {
        f"{layer}/kernel": np.concatenate([kernel, np.zeros_like(kernel)], 1),
        f"{layer}/bias": np.concatenate([bias, np.full_like(bias, _FIRST_LOG_STD)]),
    }

"""Hands the policy of an agent that is made for datasets to an agent of another kind."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parmod.agents.offline.base import OfflineAgent
from parmod.modules.distributions import ActionDistribution
from parmod.modules.networks import MLP, Encoder
from parmod.state import module_state
from parmod.state.leaves import Kind
from parmod.state.snapshot import write_state
from parmod.state.walker import StateTree, is_under
from parmod.utils import nest
from parmod.utils.errors import UsageError

MARK = "has_measured_data"  # in the state of every such agent
_FIRST_LOG_STD = -2.0  # SAC's, which cloning has not learned: it explores near the cloned action


def take_policy(module: Any, saved: Mapping[str, Any], cloned_settings: Mapping[str, Any]) -> None:
    """An agent with the same networks takes them all."""
    name, state, tree = type(module).__name__, saved["state"], StateTree(module)
    weights = tree.select(Kind.WEIGHT)
    if not hasattr(module, "actor") or getattr(module, "_has_memory", False):
        raise UsageError(f"{name} has no actor that a cloned policy fits. Name a part to take, such as encoder.")
    _require_same_form(module, cloned_settings)
    networks = ("normalizer", "actor", "critic", "value")
    if isinstance(module, OfflineAgent) and _paths(weights, networks) == _paths(state, networks):
        module_state.take_weights(module, saved)
        return
    encoder, head = ("actor/encoder", "actor/head") if hasattr(module.actor, "head") else ("encoder", "actor")
    taken = _moved(state, "actor/encoder", encoder) | _moved(state, "actor/head", head)
    statistics = _moved(state, "normalizer", "normalizer")
    if _paths(weights, ["normalizer"]):
        if not statistics:
            raise UsageError(f"The policy was cloned from raw observations. Give {name} normalize_obs=false too.")
        taken |= statistics
    elif statistics:
        taken |= _standardising(module, tree, taken, statistics, encoder, head)
    if hasattr(module, "log_temperature") and isinstance(layers := tree.owners[head], MLP):
        taken |= _with_deviations(taken, f"{head}/{len(layers.layers) - 1}", layers.size)
    wanted = {path: np.shape(weights[path].get()) for path in _paths(weights, [encoder, head])}
    if wanted != {path: np.shape(taken[path]) for path in _paths(taken, [encoder, head])}:
        hidden = ",".join(map(str, cloned_settings.get("hidden", ())))
        raise UsageError(
            f"{name}'s actor differs from the cloned one, which has hidden={hidden}. Give both one network."
        )
    taken |= _moved(taken, "actor", "actor_target") if hasattr(module, "actor_target") else {}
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
    cloned = {"activation": "relu", "squash": True} | dict(cloned_settings)
    if unlike := [f"{key}={str(value).lower()}" for key, value in form.items() if cloned[key] != value]:
        raise UsageError(
            f"{type(module).__name__} would act unlike that policy. Clone it by bc with {' and '.join(unlike)}."
        )


def _standardising(
    module: Any, tree: StateTree, taken: Mapping[str, Any], statistics: Mapping[str, Any], encoder: str, head: str
) -> dict[str, np.ndarray]:
    """A first layer that does to raw observations what the cloned one did to standardised ones."""
    reader, kernel, bias = tree.owners[encoder], f"{head}/0/kernel", f"{head}/0/bias"
    if type(reader) is not Encoder or not isinstance(tree.owners[head], MLP) or kernel not in taken:
        raise UsageError(
            f"{type(module).__name__} does not standardise observations, and a network of your own cannot be made to. "
            "Clone with normalize_obs=false."
        )
    scales, shifts = [], []
    for index, space in enumerate(nest.leaves(module.spec.obs)):
        if (mean := statistics.get(f"normalizer/{index}/mean")) is None:
            width = reader.images[str(index)].net.output_shape[-1] if space.is_image else space.size
            width = int(np.sum(space.sizes)) if space.kind in ("discrete", "multi_discrete") else width
            scales.append(np.ones(width))
            shifts.append(np.zeros(width))
            continue
        variance = statistics[f"normalizer/{index}/variance"].ravel().astype(np.float64)
        scale = np.where(variance > 0, (variance + 1e-8) ** -0.5, 0)
        low, high = map(np.ravel, space.scaled_from or (0, 1))  # by which the encoder scales whole numbers
        scales.append(scale * np.maximum(high - low, 1))
        shifts.append(scale * (low - mean.ravel()))
    scale, shift = np.concatenate(scales), np.concatenate(shifts)
    if len(scale) != len(taken[kernel]):
        return {}  # the shapes are compared later
    layer = {kernel: scale[:, None] * taken[kernel], bias: taken[bias] + shift @ taken[kernel]}
    return {path: value.astype(np.float32) for path, value in layer.items()}


def _with_deviations(taken: Mapping[str, Any], layer: str, outputs: int) -> dict[str, np.ndarray]:
    kernel, bias = taken.get(f"{layer}/kernel"), taken.get(f"{layer}/bias")
    if kernel is None or bias is None or 2 * len(bias) != outputs:
        return {}
    return {
        f"{layer}/kernel": np.concatenate([kernel, np.zeros_like(kernel)], 1),
        f"{layer}/bias": np.concatenate([bias, np.full_like(bias, _FIRST_LOG_STD)]),
    }

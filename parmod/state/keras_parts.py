"""Stable names for the variables inside Keras layers and optimizers, whose own names depend on build order."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from parmod.graphs.adam import Adam, Slot
from parmod.graphs.freezing import unwrap

# Keras's own lists of what a layer holds: positions in them shift when the layer is edited.
_BOOKKEEPING = {
    "_layers",
    "_trainable_variables",
    "_non_trainable_variables",
    "_variables",
    "_seed_generators",
    "_metrics",
    "_tracker",
    "_inbound_nodes",
    "_outbound_nodes",
}
KERAS_HOLDERS = (keras.layers.Layer, keras.metrics.Metric, keras.random.SeedGenerator)
OPTIMIZERS = (Adam, keras.optimizers.Optimizer)
_SLOTS = (keras.Variable, tf.Variable, Slot)


def holder_contents(holder: Any) -> dict[str, tuple[Any, bool]]:
    """Each variable and optimizer by its path in a layer, metric or seed generator, and whether it is an RNG's."""
    found: dict[int, tuple[str, tf.Variable, bool]] = {}
    visited: set[int] = set()

    def visit(value: Any, path: tuple[str, ...], is_rng: bool) -> None:
        if isinstance(value, (keras.Variable, tf.Variable, *OPTIMIZERS)):
            found.setdefault(id(unwrap(value)), ("/".join(path), unwrap(value), is_rng))
        elif id(value) not in visited and isinstance(value, (*KERAS_HOLDERS, tf.Module, dict, list, tuple)):
            visited.add(id(value))
            for name, child in _children(value):
                visit(child, (*path, str(name)), isinstance(value, keras.random.SeedGenerator))

    visit(holder, (), False)
    return {path: (variable, is_rng) for path, variable, is_rng in found.values()}


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, (dict, list, tuple)):
        yield from value.items() if isinstance(value, dict) else enumerate(value)
        return
    if isinstance(value, (keras.Sequential, keras.Function)):
        yield from enumerate(layer for layer in value.layers if not isinstance(layer, keras.layers.InputLayer))
    attributes = vars(value)
    for name, child in list(attributes.items()):
        if name not in _BOOKKEEPING and not name.startswith("_self_"):
            yield name if name.lstrip("_") in attributes else name.lstrip("_"), child
    for name in ("_layers", "_trainable_variables", "_non_trainable_variables", "_variables", "_seed_generators"):
        yield name.lstrip("_"), attributes.get(name)  # whatever no attribute holds


def awaits_building(layer: Any) -> bool:
    """Whether the layer may still create variables at its first call."""
    if not isinstance(layer, keras.layers.Layer):
        return False
    has_own_build = not getattr(type(layer).build, "_is_default", False)
    return not layer.built and (has_own_build or any(map(awaits_building, layer._layers)))


def optimizer_variables(optimizer: Any, path_of: Callable[[tf.Variable], str]) -> dict[str, tf.Variable]:
    """Counters by name, and slots as SLOT/PATH OF THE TRAINED VARIABLE."""
    trained = optimizer.targets if isinstance(optimizer, Adam) else map(unwrap, optimizer._trainable_variables)
    paths = [path_of(variable) for variable in trained]
    found = {}
    for name, value in vars(optimizer).items():
        if name in _BOOKKEEPING or name == "targets" or name.startswith("_self_"):
            continue
        if isinstance(value, (keras.Variable, tf.Variable)):
            found[name.lstrip("_")] = unwrap(value)
        elif isinstance(value, keras.optimizers.Optimizer):
            found |= {f"{name}/{key}": slot for key, slot in optimizer_variables(value, path_of).items()}
        elif isinstance(value, list) and len(value) == len(paths):
            slots = [pair for pair in zip(paths, value, strict=True) if isinstance(pair[1], _SLOTS)]
            found |= {f"{name.lstrip('_')}/{path}": unwrap(slot) for path, slot in slots}
    return found

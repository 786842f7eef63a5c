"""Finds everything that holds state in a module."""

import dataclasses
import enum
import functools
import logging
import random
import types
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from parmod.graphs.freezing import FROZEN
from parmod.graphs.tracing import Traced
from parmod.state import keras_parts
from parmod.state.leaves import DataLeaf, Kind, Leaf, ObjectLeaf, RngLeaf, VariableLeaf
from parmod.utils.archive import is_plain
from parmod.utils.errors import StateError
from parmod.utils.spaces import Space, Spec

_STATELESS = (
    *(type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, functools.partial),
    *(logging.Logger, logging.LoggerAdapter, PurePath, range, slice, np.dtype, np.ufunc, Space, Spec, Traced),
    *(gym.Space, tf.DType, tf.TensorShape, tf.TypeSpec, tf.types.experimental.Callable),
    *(keras.losses.Loss, keras.Initializer, keras.Regularizer, keras.optimizers.schedules.LearningRateSchedule),
)
SECRETS = "_secrets_as_built"
_NOT_STATE = {
    SECRETS,
    "_trained_inputs",
    "_scope",
    "_logger",
    "_jobdir",
    "_seed",
    "_config_as_built",
    "_loaded_from",
    "_read_modules",
    "_is_read",
    FROZEN,
}
_TF_MODULE_INTERNALS = ("_self_", "_tf_api_", "_name_scope", "_scope_name")


def is_under(path: str, within: Sequence[str] | None) -> bool:
    """Whether an attribute path is one of `within`, or lies beneath one. None admits every path."""
    return within is None or _is_under(path, tuple(within))


@functools.lru_cache(4096)  # replicas ask the same every round
def _is_under(path: str, within: tuple[str, ...]) -> bool:
    return any(path == root or path.startswith(root + "/") for root in within)


@functools.lru_cache(4096)
def _leads_to(path: str, within: tuple[str, ...]) -> bool:
    return _is_under(path, within) or any(root.startswith(path + "/") for root in within)


def is_buffer(value: Any) -> bool:
    return callable(getattr(value, "save", None)) and callable(getattr(value, "restore", None))


def _is_config(value: Any) -> bool:
    """A frozen dataclass of constants. One that holds arrays or layers is not passed over."""

    def is_constant(item: Any) -> bool:
        if isinstance(item, tuple):
            return all(map(is_constant, item))
        return item is None or isinstance(item, (str, int, float, enum.Enum, *_STATELESS)) or _is_config(item)

    def holds_constant(field: dataclasses.Field) -> bool:
        item = getattr(value, field.name)
        return is_constant(item) or ("help" in field.metadata and isinstance(item, dict))  # a table of settings

    is_frozen = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    return is_frozen and all(map(holds_constant, dataclasses.fields(value)))


def holds_weights(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple, deque)):
        return any(map(holds_weights, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (float, np.floating, np.ndarray, tf.Tensor))


def transient_names(cls: type) -> set[str]:
    declared = [vars(base).get("transient", ()) for base in cls.__mro__]
    return {name for names in declared for name in ([names] if isinstance(names, str) else names)}


class StateTree:
    """The state under `root`, by attribute path.

    `within` limits the walk to some paths. `layer_cache` spares a caller that walks every round, and needs only
    variables and data, from searching the same networks again.
    """

    def __init__(self, root: Any, within: Sequence[str] | None = None, layer_cache: dict | None = None) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.buffers: dict[str, Any] = {}
        self.optimizers: dict[str, Any] = {}
        self.owners: dict[str, Any] = {}
        self.unbuilt: list[str] = []
        self.traced: list[Traced] = []
        self.keras_layers: list[Any] = []  # the outermost ones
        self._root_name = type(root).__name__
        self._within = None if within is None else tuple(within)
        self._layer_cache = {} if layer_cache is None else layer_cache
        self._ancestors: set[int] = set()
        self._visit_attributes(root, "", tolerant=False)
        paths = {id(leaf.value): path for path, leaf in reversed(self.leaves.items())} if self.optimizers else {}
        self._variable_paths = paths
        for path, optimizer in self.optimizers.items():
            self.leaves |= self.optimizer_leaves(path, optimizer)

    def optimizer_leaves(self, path: str, optimizer: Any) -> dict[str, Leaf]:
        outside: dict[int, str] = {}  # trained variables that the walk did not reach

        def path_of(variable: tf.Variable) -> str:
            return self._variable_paths.get(id(variable)) or outside.setdefault(id(variable), str(len(outside)))

        variables = keras_parts.optimizer_variables(optimizer, path_of)
        return {f"{path}/{name}": VariableLeaf(Kind.OPTIMIZER, variable) for name, variable in variables.items()}

    def select(self, kinds: Kind, within: Sequence[str] | None = None) -> dict[str, Leaf]:
        return {path: leaf for path, leaf in self.leaves.items() if leaf.kind & kinds and is_under(path, within)}

    def _visit_attributes(self, owner: Any, path: str, tolerant: bool) -> None:
        skipped = _NOT_STATE | transient_names(type(owner)) | ({"_name"} if isinstance(owner, tf.Module) else set())
        config_class = getattr(owner, "Config", None)
        # A module with a format of its own answers for whatever the walker cannot read.
        tolerant = tolerant or getattr(owner, "_has_own_format", False)
        attributes = [
            (name, value)
            for name, value in vars(owner).items()
            if name not in skipped and not name.startswith(_TF_MODULE_INTERNALS) and value.__class__ is not config_class
        ]
        self._visit_children(owner, path, attributes, vars(owner).__setitem__, tolerant)

    def _visit_children(self, owner: Any, path: str, children: Any, assign: Any, tolerant: bool) -> None:
        self.owners[path] = owner
        self._ancestors.add(id(owner))
        for key, value in children:
            child = f"{path}/{key}" if path else str(key)
            if (self._within is None or _leads_to(child, self._within)) and id(value) not in self._ancestors:
                self._visit(value, child, assign and functools.partial(assign, key), tolerant)
        self._ancestors.remove(id(owner))

    def _visit(self, value: Any, path: str, rebind: Callable[[Any], None] | None, tolerant: bool) -> None:
        if (id(value), path) in self._layer_cache:
            self.leaves |= self._layer_cache[id(value), path][1]
        elif isinstance(value, (tf.Variable, keras.Variable)):
            self.leaves[path] = VariableLeaf(Kind.WEIGHT, keras_parts.unwrap(value))
        elif isinstance(value, keras_parts.KERAS_HOLDERS):
            self._visit_keras(value, path)
        elif is_plain(value) or isinstance(value, tf.Tensor):
            kind = Kind.WEIGHT if holds_weights(value) else Kind.COUNTER
            self.leaves[path] = DataLeaf(kind, value, rebind or (lambda _: None))
        elif isinstance(value, keras_parts.OPTIMIZERS):
            self.optimizers[path] = value
        elif isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
            self.leaves[path] = RngLeaf(Kind.RNG, value)
        elif isinstance(value, tf.random.Generator):
            self.leaves[path] = VariableLeaf(Kind.RNG, value.state)
        elif isinstance(value, _STATELESS):
            self.traced += [value] if isinstance(value, Traced) else []
        elif getattr(value, "_is_read", False) is True:
            pass  # another module's replica, whose state is that module's
        elif hasattr(value, "store_transitions"):
            self._visit_attributes(value, path, tolerant)
        elif is_buffer(value):
            if not any(value is known for known in self.buffers.values()):
                self.buffers[path] = value
        elif hasattr(value, "get_state") and hasattr(value, "set_state"):
            self.leaves[path] = ObjectLeaf(Kind.WEIGHT, value)
        elif isinstance(value, tf.Module):
            self._visit_tf_module(value, path, tolerant)
        elif isinstance(value, (dict, list, tuple, deque)) and not hasattr(value, "_fields"):
            children = value.items() if isinstance(value, dict) else enumerate(value)
            self._visit_children(value, path, children, getattr(value, "__setitem__", None), tolerant)
        elif not (tolerant or (_is_config(value) and hasattr(self.owners.get(path.rpartition("/")[0]), "__dict__"))):
            raise StateError(
                f"{self._root_name}.{path.replace('/', '.')} is a {type(value).__name__}, which a checkpoint cannot "
                "hold. Give it get_state() and set_state(state), or, if training does not depend on it, name its "
                f"attribute in the class's `transient`, as in transient = ({path.partition('/')[0]!r},)."
            )

    def _visit_tf_module(self, network: tf.Module, path: str, tolerant: bool) -> None:
        known = len(self.leaves)
        self._visit_attributes(network, path, tolerant)
        found = dict(list(self.leaves.items())[known:])
        is_built_in = type(network).__module__.startswith("parmod.")  # these never gain or rebind attributes
        if is_built_in and all(isinstance(leaf, VariableLeaf) for leaf in found.values()):
            self._layer_cache[id(network), path] = network, found

    def _visit_keras(self, holder: Any, path: str) -> None:
        found: dict[str, Leaf] = {}
        self.keras_layers += [holder] if isinstance(holder, keras.Layer) else []
        contents = keras_parts.holder_contents(holder)
        for name, (value, is_rng) in contents.items():
            if isinstance(value, keras_parts.OPTIMIZERS):
                self.optimizers[f"{path}/{name}"] = value
            else:
                found[f"{path}/{name}"] = VariableLeaf(Kind.RNG if is_rng else Kind.WEIGHT, value)
        self.leaves |= found
        self._layer_cache[id(holder), path] = holder, found
        if keras_parts.awaits_building(holder):
            self.unbuilt.append(path)

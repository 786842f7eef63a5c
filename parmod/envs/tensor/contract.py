"""Checks what a TensorEnv's methods return and do, while they are traced. Each error names the method."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from parmod.envs.masks import choices
from parmod.graphs import tracing
from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space

_STATEFUL_RANDOM = ("Random", "Multinomial", "TruncatedNormal", "ParameterizedTruncatedNormal", "Rng", "StatefulRandom")
_ASSIGNMENTS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_STATEFUL_PYTHON = ("PyFunc", "EagerPyFunc")


def named_parts(nest: Nest, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves in `tf.nest`'s order, with paths that show a NamedTuple's fields."""
    if isinstance(nest, Mapping):
        parts = [(key, nest[key]) for key in sorted(nest)]
    elif isinstance(nest, (tuple, list)):
        parts = list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    else:
        yield path, nest
        return
    for key, part in parts:
        yield from named_parts(part, f"{path}/{key}")


class Contract:
    """What the method called `label` must keep to, for `count` envs."""

    def __init__(self, label: str, count: int) -> None:
        self.label, self._count = label, count

    def refuse(self, mistake: str) -> NoReturn:
        raise EnvError(f"{self.label} {mistake}")

    def tensor(self, value: Any, path: str, shape: tuple[int, ...] | None = None) -> tf.Tensor:
        """`value` as `[envs, *shape]`. Without a `shape`, any fixed one will do."""
        if not (tf.is_tensor(value) or isinstance(value, (np.ndarray, np.generic, bool, int, float))):
            self.refuse(
                f"returned {reprlib.repr(value)} as {path}. Use tensors, or dicts, tuples and NamedTuples of them."
            )
        tensor = tf.convert_to_tensor(value)
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
            self.refuse(f"returned {path} as {tensor.dtype.name}, which must be numbers or booleans.")
        if shape is None and not tensor.shape[1:].is_fully_defined():
            self.refuse(f"returned {path} of the shape {tensor.shape}, which must be known. Use tf.ensure_shape.")
        wanted = (self._count, *(tensor.shape[1:] if shape is None else shape))
        if not tensor.shape.is_compatible_with(wanted):
            self.refuse(
                f"returned {path} of the shape {tensor.shape}, not {wanted}. Every tensor has a leading axis of envs, "
                f"here {self._count}."
            )
        return tensor if tensor.shape.is_fully_defined() else tf.ensure_shape(tensor, wanted)

    def next_state(self, state: Nest, specs: Mapping[str, tf.TensorSpec]) -> list[tf.Tensor]:
        """The leaves of a state that is laid out like `reset`'s, whose `specs` are by path."""
        parts = dict(named_parts(state, "state"))
        if list(parts) != list(specs):
            self.refuse(f"returned {', '.join(parts) or 'no state'}, where reset returned {', '.join(specs)}.")
        tensors = [self.tensor(parts[path], path, tuple(spec.shape[1:])) for path, spec in specs.items()]
        for tensor, (path, spec) in zip(tensors, specs.items(), strict=True):
            if tensor.dtype != spec.dtype:
                self.refuse(f"returned {path} as {tensor.dtype.name}, where reset returned {spec.dtype.name}.")
        return tensors

    def observations(self, spaces: Nest, obs: Any, path: str = "obs") -> Nest:
        """As modules get them."""
        if isinstance(spaces, Space):
            tensor = self.tensor(obs, path, spaces.shape)
            if tensor.dtype.is_floating and spaces.dtype.kind != "f":
                self.refuse(f"returned {path} as {tensor.dtype.name}, but {spaces.source} holds whole numbers.")
            if spaces.dtype == np.uint8 and tensor.dtype not in (tf.uint8, tf.bool):  # a cast could wrap around
                self.refuse(f"returned {path} as {tensor.dtype.name}, but {spaces.source} holds uint8.")
            tensor = tf.cast(tensor, spaces.dtype)
            return tensor - _start(spaces) if _start(spaces).any() else tensor
        if isinstance(spaces, dict):
            if not (isinstance(obs, Mapping) and obs.keys() == spaces.keys()):
                self.refuse(f"returned {_describe(obs)} as {path}, but its space has the keys {list(spaces)}.")
            return {key: self.observations(space, obs[key], f"{path}/{key}") for key, space in spaces.items()}
        if not (isinstance(obs, (tuple, list)) and len(obs) == len(spaces)):
            self.refuse(f"returned {_describe(obs)} as {path}, but its space is a Tuple of {len(spaces)}.")
        return tuple(self.observations(space, obs[index], f"{path}/{index}") for index, space in enumerate(spaces))

    def mask(self, actions: Nest, mask: Any) -> tf.Tensor:
        """Booleans `[envs, choices]`, from a mask that is flat or nested like the actions."""
        flat = tf.concat(self._mask_parts(actions, mask), 1)
        if flat.shape[1] != choices(actions):
            self.refuse(f"gave an action mask of {flat.shape[1]} entries, for {choices(actions)} choices.")
        return flat

    def _mask_parts(self, actions: Nest, mask: Any) -> list[tf.Tensor]:
        if mask is None:
            return [tf.ones((self._count, choices(actions)), tf.bool)]
        if isinstance(mask, Mapping) and isinstance(actions, dict) and mask.keys() <= actions.keys():
            return [part for key, space in actions.items() for part in self._mask_parts(space, mask.get(key))]
        if isinstance(mask, (tuple, list)):  # of a Tuple's parts, or of a MultiDiscrete's positions
            spaces = actions if isinstance(actions, tuple) and len(actions) == len(mask) else [actions] * len(mask)
            return [part for pair in zip(spaces, mask, strict=True) for part in self._mask_parts(*pair)]
        flat = tf.reshape(self.tensor(mask, "action_mask"), (self._count, -1))
        return [flat if flat.dtype.is_bool else flat > 0]

    def require_pure(self, concrete: Any, env: Any) -> None:
        """Refuses a traced method that keeps anything outside the state, or that draws the same numbers twice."""
        for op in sorted(set(tracing.operations(concrete))):
            if op.startswith(_STATEFUL_RANDOM):
                self.refuse(
                    f"uses the random op {op}, whose state no checkpoint can hold. Pass `seed` to a "
                    "tf.random.stateless_* op."
                )
            if op.startswith(_ASSIGNMENTS) or op in _STATEFUL_PYTHON:
                what = "calls Python that may have state" if op in _STATEFUL_PYTHON else "changes a variable"
                self.refuse(f"{what} ({op}), which no checkpoint would hold. Keep all that changes in the state.")
        for name, value in vars(env).items():
            if any(map(tf.is_symbolic_tensor, tf.nest.flatten(value))):
                self.refuse(f"keeps a tensor in self.{name}. Return it as part of the state.")
        ops = concrete.graph.get_operations()
        first_alike = _first_alike(ops)
        seeds = [
            (first_alike[tensor.op], tensor.value_index)
            for op in ops
            for argument, tensor in zip(op.op_def.input_arg, op.inputs, strict=False)
            if op.type.startswith("Stateless") and argument.name == "seed" and tf.get_static_value(tensor) is None
        ]
        if len(set(seeds)) < len(seeds):
            self.refuse(
                "gives one seed to two random ops, whose numbers would then go together. Make one for each, as in "
                "seeds = tf.random.split(seed, 2)."
            )


def _first_alike(ops: list[tf.Operation]) -> dict[tf.Operation, tf.Operation]:
    """For each op, the first that computes the same, since `seeds[0]` is a new op each time that it is written."""
    by_key: dict[tuple, tf.Operation] = {}
    found: dict[tf.Operation, tf.Operation] = {}
    for op in ops:  # each comes after its inputs
        attributes = sorted((name, value.SerializeToString()) for name, value in op.node_def.attr.items())
        inputs = [(found[tensor.op], tensor.value_index) for tensor in op.inputs]
        found[op] = by_key.setdefault((op.name if op.type == "Placeholder" else op.type, *attributes, *inputs), op)
    return found


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {list(value)}"
    return f"{len(value)} parts" if isinstance(value, (tuple, list)) else "one value"


def _start(space: Space) -> np.ndarray:
    return np.asarray(getattr(space.source, "start", 0), np.int32)


def to_env(space: Space, action: tf.Tensor) -> tf.Tensor:
    """`Space.to_env` as TensorFlow code. Choices stay int32."""
    if space.kind != "box":
        return tf.cast(action, tf.int32) + _start(space) if _start(space).any() else tf.cast(action, tf.int32)
    inside = tf.minimum(tf.maximum(tf.cast(action, tf.float32), space.low), space.high)
    return tf.cast(inside if space.source.dtype.kind == "f" else tf.round(inside), space.source.dtype)

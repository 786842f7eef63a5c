"""The variables and constants that updates capture, of which the assistants have copies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from parmod.system.tf_internals import eager_context, get_eager_safe_handle_data, quick_execute


class Capture(NamedTuple):
    tensor: tf.Tensor  # a variable's handle, or a constant
    dtype: tf.DType  # of its contents

    @property
    def key(self) -> int:
        return id(self.tensor)

    @property
    def is_variable(self) -> bool:
        return self.tensor.dtype == tf.resource

    @property
    def is_portable(self) -> bool:
        return self.dtype.is_numeric or self.dtype.is_bool

    def view(self) -> np.ndarray:
        """While it is held, TensorFlow writes any change to other memory."""
        if not self.is_variable:
            return np.asarray(self.tensor._numpy())
        attributes = "dtype", self.dtype.as_datatype_enum
        return np.asarray(quick_execute(b"ReadVariableOp", 1, [self.tensor], attributes, eager_context())[0]._numpy())


def captures_of(concrete: Any) -> list[Capture]:
    return [Capture(tensor, _dtype_within(tensor)) for tensor in concrete.captured_inputs]


def _dtype_within(tensor: tf.Tensor) -> tf.DType:
    contents = get_eager_safe_handle_data(tensor) if tensor.dtype == tf.resource else None
    return (
        tf.as_dtype(contents.shape_and_type[0].dtype)
        if contents and len(contents.shape_and_type) == 1
        else tensor.dtype
    )


class SharedValues:
    """The chief's record of what the assistants have."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Capture, np.ndarray]] = {}

    def take_changes(self, captures: Sequence[Capture]) -> dict[int, tuple[np.ndarray, bool]]:
        """By key, each value that they lack and whether it is a variable's.

        It forgets them all until `note`, or the update would have to copy each variable.
        """
        changes = {}
        for capture in captures:
            (_, known), now = self._known.pop(capture.key, (None, None)), capture.view()
            if known is None or _differ(known, now):
                changes[capture.key] = now, capture.is_variable
        return changes

    def keep_only(self, keys: set[int]) -> None:
        self._known = {key: known for key, known in self._known.items() if key in keys}

    def note(self, captures: Sequence[Capture]) -> None:
        self._known |= {capture.key: (capture, capture.view()) for capture in captures}


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    is_same_memory = first.ctypes.data == second.ctypes.data
    return first.shape != second.shape or not (is_same_memory or first.tobytes() == second.tobytes())

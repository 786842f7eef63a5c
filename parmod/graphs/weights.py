"""Reads and writes many TensorFlow variables through NumPy views of their memory, which spares a call for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import tensorflow as tf

from parmod.graphs.direct_call import HOST
from parmod.system.tf_internals import EagerTensor, eager_context, quick_execute

_MIRROR = "_parmod_mirror"
_ALIGNMENT = 64  # TensorFlow copies an array that is not aligned like its own
still_span: ContextVar[object | None] = ContextVar("still_span", default=None)


@contextmanager
def held_still() -> Iterator[None]:
    """No variable changes meanwhile, so a fast method need look at its weights only once."""
    token = still_span.set(object())
    try:
        yield
    finally:
        still_span.reset(token)


class VariableViews:
    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.variables = list(variables)
        self._handles = [variable.handle for variable in variables]
        self._is_on_one_device = len({variable.device for variable in variables}) == 1
        self._attributes = "N", len(variables), "dtypes", [variable.dtype.as_datatype_enum for variable in variables]

    def views(self) -> list[np.ndarray]:
        """Only to be read. While one is held, a change to its variable goes to other memory."""
        if not self._is_on_one_device:
            return [np.asarray(variable.numpy()) for variable in self.variables]
        count, context = len(self._handles), eager_context()
        tensors = quick_execute(b"_ReadVariablesOp", count, self._handles, self._attributes, context)
        return list(map(_view, tensors))


def _view(tensor: EagerTensor) -> np.ndarray:
    array = tensor._numpy()
    if type(array) is np.ndarray:
        return array
    is_shared = "CPU" in tensor.device and tensor.dtype != tf.string  # for a scalar, _numpy gives a copy
    return np.asarray(memoryview(tensor) if is_shared else array)


class WeightVector(VariableViews):
    """float32 variables as one flat vector."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        super().__init__(variables)
        shapes = [tuple(variable.shape) for variable in variables]
        ends = np.cumsum([variable.shape.num_elements() for variable in variables]).tolist()
        self._parts = list(zip(map(slice, [0, *ends], ends), shapes, strict=True))
        self._mirrors: list[np.ndarray] = []
        self._was_attached = False

    def read(self) -> np.ndarray:
        return np.concatenate(self.views(), axis=None) if self.variables else np.zeros(0, np.float32)

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        """Views of `vector`, shaped like the variables."""
        return [vector[span].reshape(shape) for span, shape in self._parts]

    def assign_and_mirror(self, vector: np.ndarray, *, is_sole_writer: bool = False) -> None:
        """For replicas. Each variable gets a mirror for its memory, so one copy serves TensorFlow and fast methods."""
        if not self._mirrors:
            for variable, part in zip(self.variables, self.split(vector), strict=True):
                self._mirrors.append(vars(variable).setdefault(_MIRROR, _aligned_like(part)))
        for mirror, part in zip(self._mirrors, self.split(vector), strict=True):
            mirror[...] = part
        is_attached = is_sole_writer and self._was_attached
        self._was_attached = is_attached or all(map(np.may_share_memory, self.views(), self._mirrors))
        if not self._was_attached:  # the mirrors are new, or an assignment or a tf.gather has moved a variable
            for variable, mirror in zip(self.variables, self._mirrors, strict=True):
                variable.assign(EagerTensor(mirror, HOST), read_value=False)


def _aligned_like(array: np.ndarray) -> np.ndarray:
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)


def mirror_of(variable: tf.Variable) -> np.ndarray | None:
    return vars(variable).get(_MIRROR)

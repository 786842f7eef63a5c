"""Reads and writes many TensorFlow variables through NumPy views of their memory, which spares a call for each."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import frozen_values
from parmod.graphs.direct_call import HOST
from parmod.system.collectives import aligned_bytes
from parmod.system.tf_internals import EagerTensor, eager_context, quick_execute

_MIRROR = "_parmod_mirror"
_IN_GRAPH = "_parmod_in_graph"
still_span: ContextVar[object | None] = ContextVar("still_span", default=None)
last_use = object()  # replaced whenever TensorFlow gets at a tracked variable


@contextmanager
def held_still() -> Iterator[None]:
    """For a run of fast calls on a learner, which then look at the weights only when `last_use` has changed."""
    token = still_span.set(object())
    try:
        yield
    finally:
        still_span.reset(token)


@functools.cache
def _tracking_subclass(cls: Any) -> type:
    def handle(variable: Any) -> tf.Tensor:
        """Every assignment asks for it, as does every trace."""
        note_use()
        if tf.inside_function() and not frozen_values.is_recording():  # parmod's graphs say so themselves
            note_in_graph([variable])
        return cls.handle.fget(variable)

    return type(cls)(cls.__name__, (cls,), {"handle": property(handle), "_is_tracked": True})


def track(variables: Iterable[tf.Variable]) -> None:
    """From now on `last_use` changes whenever one may have moved to other memory, as it does in an assignment."""
    for variable in variables:
        if not hasattr(variable, "_is_tracked"):
            variable.__class__ = _tracking_subclass(variable.__class__)


def tracking_new_variables() -> AbstractContextManager:
    """Surrounds the building of a replica, whose __init__ may already trace a graph with them."""

    def create(next_creator: Any, **options: Any) -> tf.Variable:
        track([variable := next_creator(**options)])
        return variable

    return tf.variable_creator_scope(create)


def note_in_graph(variables: Iterable[tf.Variable]) -> None:
    """TensorFlow runs a graph with these, which can move them without passing through Python."""
    for variable in variables:
        vars(variable)[_IN_GRAPH] = True
    note_use()


def is_only_moved_by_python(variable: tf.Variable) -> bool:
    """Then it stays where it is for as long as `last_use` does. That is known of a replica's variables alone."""
    return _MIRROR in vars(variable) and _IN_GRAPH not in vars(variable)


def note_use() -> None:
    global last_use
    last_use = object()


class VariableViews:
    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.variables = list(variables)
        self._handles = [variable.handle for variable in variables]
        self._is_on_one_device = len({variable.device for variable in variables}) == 1
        self._attributes = "N", len(variables), "dtypes", [variable.dtype.as_datatype_enum for variable in variables]

    def views(self) -> list[np.ndarray]:
        """Returns arrays that are only to be read. While one is held, a change to its variable goes to other memory."""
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
        self._attached_at: object = None  # the `last_use` until which the variables lie in their mirrors

    def read(self) -> np.ndarray:
        return np.concatenate(self.views(), axis=None) if self.variables else np.zeros(0, np.float32)

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        """Views of `vector`, shaped like the variables."""
        return [vector[span].reshape(shape) for span, shape in self._parts]

    def assign(self, vector: np.ndarray) -> None:
        """Into new memory, so that whatever was read from the variables before stays as it is."""
        for variable, part in zip(self.variables, self.split(vector.copy()), strict=True):
            variable.assign(part, read_value=False)

    def assign_and_mirror(self, vector: np.ndarray) -> None:
        """For replicas. Each variable gets a mirror for its memory, so one copy serves TensorFlow and fast methods."""
        if not self._mirrors:
            for variable, part in zip(self.variables, self.split(vector), strict=True):
                self._mirrors.append(vars(variable).setdefault(_MIRROR, _aligned_like(part)))
            track(self.variables)
        for mirror, part in zip(self._mirrors, self.split(vector), strict=True):
            mirror[...] = part
        if self._attached_at is last_use:
            return
        # The mirrors may be new, or an assignment or a tf.gather may have moved a variable.
        if not all(map(np.may_share_memory, self.views(), self._mirrors)):
            for variable, mirror in zip(self.variables, self._mirrors, strict=True):
                variable.assign(EagerTensor(mirror, HOST), read_value=False)
        elif all(map(is_only_moved_by_python, self.variables)):
            self._attached_at = last_use


def _aligned_like(array: np.ndarray) -> np.ndarray:
    return aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)

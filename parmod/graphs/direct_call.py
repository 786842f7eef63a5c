"""Calls a traced function past TensorFlow's Python layers."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import canonical, convolutions, matmuls, xla_cache
from parmod.system import devices
from parmod.system.tf_internals import EagerTensor, IsMklEnabled, eager_context, quick_execute
from parmod.utils import arithmetic
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, map_nest

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"  # without a device, making a tensor runs an op to place it


def call_options() -> tuple:
    """The attributes with which TensorFlow calls a function, flat as `quick_execute` takes them."""
    return tuple(itertools.chain(*eager_context().function_call_options.as_attrs().items()))


def rewrite_for(concrete: Any, *, jit: bool, rounds: bool) -> Callable[[Any], None]:
    """What edits each FunctionDef of a traced function before it runs."""
    if jit:
        on_gpu = devices.is_gpu(devices.of_function(concrete))
        return partial(matmuls.rewrite, arithmetic=arithmetic.in_force(), on_gpu=on_gpu)
    if convolutions.is_quicker_on_onednn(concrete, jit=False):
        rounding = arithmetic.in_force() if rounds else arithmetic.Arithmetic()
        if rounding.precision != "float32" or not IsMklEnabled():
            return partial(convolutions.rewrite_for_onednn, arithmetic=rounding)
    return _no_edit


def _no_edit(_function: Any) -> None:
    pass


def output_packer(concrete: Any) -> Callable[[Sequence[tf.Tensor]], Nest]:
    """What makes the function's result, in NumPy, from its flat outputs."""
    if not all(out is None or isinstance(out, tf.Tensor) for out in leaves(concrete.structured_outputs)):
        raise UsageError("A compiled or fast method must return tensors, or dicts, lists and tuples of them.")
    numbers = itertools.count()  # in TensorFlow's order, which sorts dicts
    slots = tf.nest.map_structure(lambda x: None if x is None else next(numbers), concrete.structured_outputs)
    return lambda outputs: map_nest(lambda slot: None if slot is None else np.array(outputs[slot]._numpy()), slots)


class DirectCall:
    """Runs a traced function on NumPy arrays.

    Calling the function itself binds its signature and tells any tape about each variable, which costs 0.2 to 1 ms.
    With `jit`, equal functions are compiled once. With `rounds`, large convolutions follow the job's precision.
    """

    def __init__(self, concrete: Any, *, jit: bool = False, rounds: bool = False) -> None:
        self._concrete = concrete  # which keeps it registered
        self._device = devices.of_function(concrete)
        self._edit = rewrite_for(concrete, jit=jit, rounds=rounds)
        self._name = concrete.name if self._edit is _no_edit else canonical.register(concrete, self._edit).encode()
        self._awaits_xla = jit
        self._count = len(concrete.outputs)
        self._captured = concrete.captured_inputs
        self._options = call_options()
        self._pack = output_packer(concrete)

    def __call__(self, arrays: Sequence[np.ndarray]) -> Nest:
        # Copies, because a tensor may share its array's memory and end up in a variable.
        inputs = [EagerTensor(array.copy(), HOST) for array in arrays] + self._captured
        return self._pack(self._compile_and_run(inputs) if self._awaits_xla else self._run(inputs))

    def _run(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        with devices.on(self._device):
            return quick_execute(self._name, self._count, inputs, self._options, eager_context())

    def _compile_and_run(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        self._awaits_xla = False
        try:
            with xla_cache.first_call(self._name.decode()):
                return self._run(inputs)
        except xla_cache.UnusableEntryError:  # TensorFlow remembers the failure, so the function needs another name
            self._name = canonical.register(self._concrete, self._edit_and_mark).encode()
            return self._run(inputs)
        except tf.errors.OpError as error:
            if "tf2xla conversion failed" not in error.message:
                raise
            self._name = self._concrete.name  # nothing has run, and the original's error names the user's line
            return self._run(inputs)

    def _edit_and_mark(self, function: Any) -> None:
        self._edit(function)
        function.attr["_parmod_second_try"].b = True

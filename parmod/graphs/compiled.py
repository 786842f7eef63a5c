"""Updates compiled by XLA, called with NumPy arrays."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import convolutions, tracing, weights
from parmod.graphs.direct_call import DirectCall
from parmod.graphs.sharding.learners import Chief, ShardedCall
from parmod.graphs.sharding.updates import program_for, steps_an_optimizer
from parmod.system import devices
from parmod.utils import arithmetic
from parmod.utils.nest import Nest, leaves, map_nest, pack_as, stack


class Compiled(tracing.Traced):
    def __call__(self, *arguments: Any, **keywords: Any) -> Nest:
        if not tf.executing_eagerly():
            return self.function(*arguments, **keywords)
        arrays: list[np.ndarray] = []
        if weights.still_span.get() is not None:
            weights.note_use()
        keywords = self._with_scheduled(keywords) if self._scheduled else keywords
        signature = tracing.split_arguments((arguments, keywords), arrays, free_axes=0)
        if chief := arithmetic.in_force().chief:  # a trace from __init__ is not sharded
            signature = signature, chief
        return self._trace_for(signature, (arguments, keywords), arrays)(arrays)

    def _build(self, arguments: Nest, arrays: list[np.ndarray]) -> Callable[[list[np.ndarray]], Nest]:
        arithmetic.in_force().traces += 1
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in arrays]
        first: list[np.ndarray] = []  # the arrays of the first argument, which may also hold None or text
        if self.options["loop"]:
            tracing.split_arguments(arguments[0][0], first, free_axes=0)
        looped = len(first)
        step_specs = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in specs[:looped]] + specs[looped:]
        jit = self.options["jit"]
        step = self._traced(arguments, step_specs, jit=jit)
        weights.note_in_graph(step.variables)
        used = set(tracing.operations(step))
        tracing.refuse_unsaveable_randomness(self.function.__qualname__, step, used)
        # XLA has no deterministic gradient of max pooling, where TensorFlow's own kernels do.
        pools = devices.is_op_deterministic() and any(op.startswith("MaxPool") and "Grad" in op for op in used)
        if jit and (pools or devices.spans_devices(step) or convolutions.is_quicker_on_onednn(step, jit=True)):
            jit, step = False, self._traced(arguments, step_specs, jit=False)
        if (chief := self._chief_for(step)) and all(map(len, arrays[:looped])):
            program = program_for(step, self._label, chief.shards, jit=jit, follows_precision=self.options["jit"])
            return ShardedCall(chief, step, program, looped)
        call = partial(DirectCall, jit=jit, rounds=self.options["jit"])
        if not looped:
            return call(step)
        if len(arrays[0]) == 1 or _runs_step_by_step(step, used):
            return partial(_run_each, call(step), looped)
        return call(tracing.trace(_loop_over(step, looped), specs, jit=jit))

    def _chief_for(self, step: Any) -> Chief | None:
        """The one that runs it, if it is to be sharded."""
        in_force, is_sharded = arithmetic.in_force(), self.options.get("sharded")
        if in_force.chief and steps_an_optimizer(step):
            in_force.has_compiled_update, is_sharded = True, is_sharded is not False
        return in_force.chief if is_sharded else None


class PreferringXla:
    """A compiled function that leaves out XLA if that refuses its graph, which it does before anything has run."""

    def __init__(self, function: Callable[..., Any], *, jit: bool = True) -> None:
        self._compiled = Compiled(function, loop=False, jit=jit)
        self.refusal = ""

    @property
    def graph(self) -> Any:
        return self._compiled.graph

    @property
    def reads_schedules(self) -> bool:
        return bool(self._compiled._recording.scheduled_read)

    def __call__(self, *arguments: Any) -> Nest:
        try:
            return self._compiled(*arguments)
        except tf.errors.OpError as error:
            if self.refusal or "tf2xla conversion failed" not in error.message:
                raise
            lacking = re.search(r"No registered '(\w+)' OpKernel", error.message)
            self.refusal = f"it lacks the op {lacking[1]}" if lacking else error.message.strip().partition("\n")[0]
        self._compiled = Compiled(self._compiled.function, loop=False, jit=False)
        return self._compiled(*arguments)


def _runs_step_by_step(step: Any, used: set[str]) -> bool:
    """On a CPU, convolutions run many times slower inside an XLA loop than outside it."""
    return tracing.has_convolutions(used) and devices.of_function(step) == devices.CPU


def _run_each(step: Any, looped: int, arrays: list[np.ndarray]) -> Nest:
    [count] = set(map(len, arrays[:looped]))
    if count == 1:  # as in short rounds, where stacking would show
        result = step([array[0, ...] for array in arrays[:looped]] + arrays[looped:])
        return None if result is None else map_nest(operator.itemgetter(np.newaxis), result)
    results = [step([array[index, ...] for array in arrays[:looped]] + arrays[looped:]) for index in range(count)]
    return None if results[0] is None else stack(results)


def _loop_over(step: Any, looped: int) -> Callable[..., Nest]:
    outputs = step.structured_outputs

    def loop(*tensors: tf.Tensor) -> Nest:
        count = tensors[0].shape[0]

        def body(index: tf.Tensor, results: list[tf.TensorArray]) -> tuple:
            values = step(*(tf.gather(tensor, index) for tensor in tensors[:looped]), *tensors[looped:])
            return index + 1, [
                result.write(index, value) for result, value in zip(results, leaves(values), strict=False)
            ]

        empty = [
            tf.TensorArray(out.dtype, count, element_shape=out.shape) for out in leaves(outputs) if out is not None
        ]
        _, results = tf.while_loop(lambda index, _: index < count, body, (0, empty), parallel_iterations=1)
        return None if outputs is None else pack_as(outputs, [result.stack() for result in results])

    return loop


def compiled(
    function: Callable[..., Any] | None = None, *, loop: bool = False, jit: bool = True, sharded: bool | None = None
) -> Any:
    """Compile a TensorFlow method once for each shape of its arguments. It takes and returns NumPy nests.

    With `loop=True` the method is one gradient step. Its first argument gains a leading axis of steps, which one
    call runs in order, and its results come back stacked. `jit=False` leaves out XLA, for ops that it lacks.

    A job's `shards` cut the minibatch of a method that steps an optimizer. `sharded=True` asks the same for another
    method that `train` calls, such as a large forward pass, and `sharded=False` leaves an update whole.
    """
    decorate = partial(Compiled, loop=loop, jit=jit, sharded=sharded)
    return decorate if function is None else decorate(function)

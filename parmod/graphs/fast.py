"""Acting: a TensorFlow method, converted once and run in ONNX Runtime with the current weights as inputs."""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import agreement, convolutions, onnx_graph, tracing, weights
from parmod.graphs.compiled import PreferringXla
from parmod.graphs.conversions import Conversion, conversion_of
from parmod.graphs.direct_call import DirectCall
from parmod.utils import context, findings
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, map_nest, pack_as
from parmod.utils.seeding import preserved_globals

_MAX_BINDINGS = 4
_fallbacks: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # the last reason given for each method
_is_in_rollout = ContextVar("is_in_rollout", default=False)


@contextmanager
def in_rollout() -> Iterator[None]:
    """Surrounds a worker's acting, whose batches have so few sizes that each may be compiled."""
    token = _is_in_rollout.set(True)
    try:
        yield
    finally:
        _is_in_rollout.reset(token)


class XlaInRollouts:
    """For large convolutions, which also get the job's threads that way."""

    fallback_reason = None

    def __init__(self, concrete: Any, elsewhere: "OnnxEngine") -> None:
        def act(*tensors: tf.Tensor) -> list[tf.Tensor]:
            return concrete(*tensors)

        self._xla, self._elsewhere = PreferringXla(act), elsewhere

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return self._xla(*arrays) if _is_in_rollout.get() else self._elsewhere(arrays)


class TensorFlowEngine:
    def __init__(self, concrete: Any, reason: str) -> None:
        self._call = DirectCall(concrete)
        weights.note_in_graph(concrete.variables)
        self.fallback_reason = reason

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return self._call(arrays)


class OnnxEngine:
    """Runs on the variables' own memory, so no call copies the weights."""

    fallback_reason = None

    def __init__(self, concrete: Any, conversion: Conversion) -> None:
        self._session, inputs, names, self._outputs = conversion
        variables = zip(names, onnx_graph.captured_variables(concrete).values(), strict=True)
        used = {argument.name for argument in self._session.get_inputs()}
        self._inputs = [(index, name) for index, name in enumerate(inputs) if name in used]
        self._variables = {name: variable for name, variable in variables if name in used}
        self._views = weights.VariableViews(list(self._variables.values()))
        self._weights: dict[str, np.ndarray] = {}
        self._checked_at: object = None
        self._checked_in_span: tuple = ()
        self._bindings: dict[tuple, onnx_graph.Binding] | None = {}

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        has_moved = self._checked_at is not weights.last_use and self._follow_weights()
        if has_moved or self._bindings is None:
            return self.run(arrays, self._weights)
        shapes = tuple([array.shape for array in arrays])
        if binding := self._bindings.get(shapes):
            try:
                return binding.run(arrays)
            except RuntimeError:  # an output whose shape depends on the data; any other cause comes again below
                self._bindings = None
        outputs = self.run(arrays, self._weights)
        if self._bindings is not None and len(self._bindings) < _MAX_BINDINGS:
            results = dict(zip(self._outputs, outputs, strict=True))
            self._bindings[shapes] = onnx_graph.Binding(self._session, self._weights, self._inputs, arrays, results)
        return outputs

    def run(self, arrays: list[np.ndarray], values: dict[str, np.ndarray]) -> list[np.ndarray]:
        return self._session.run(self._outputs, values | {name: arrays[index] for index, name in self._inputs})

    def _follow_weights(self) -> bool:
        """Returns whether any variable lies in other memory than at the last call."""
        span, variables = weights.still_span.get(), self._variables.values()
        if span is not None:
            if (span, weights.last_use) == self._checked_in_span:
                return False
            weights.track(variables)
            self._checked_in_span = span, weights.last_use
        if all(map(weights.is_only_moved_by_python, variables)):
            self._checked_at = weights.last_use
        views = self._views.views()
        if len(views) == len(self._weights) and all(map(np.may_share_memory, views, self._weights.values())):
            return False
        self._weights = dict(zip(self._variables, views, strict=True))
        if self._bindings:
            self._bindings = {}
        return True

    def read_weights(self) -> dict[str, np.ndarray]:
        return dict(zip(self._variables, self._views.views(), strict=True))


def _made_up_weights(rng: np.random.Generator, variable: tf.Variable) -> Any:
    """Returns random values for a variable. Those of vectors and statistics are positive, as they may be variances."""
    shape = tuple(variable.shape)
    if variable.dtype != tf.float32:
        return tf.ones_like(variable)
    if len(shape) < 2:
        return np.asarray(rng.uniform(0.2, 0.6, shape), np.float32)
    kernel = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)
    return kernel if variable.trainable else np.abs(kernel)


def _check_agreement(concrete: Any, arrays: list[np.ndarray], conversion: Conversion) -> None:
    """Weights and inputs are made up, so that a resumed job reaches the verdict of an unbroken one."""
    engine = OnnxEngine(concrete, conversion)
    spreads = agreement.USUAL, *agreement.UNUSUAL
    with agreement.other_weights(concrete, partial(_made_up_weights, np.random.default_rng(0))):
        if not agreement.agrees(concrete, arrays, lambda inputs: engine.run(inputs, engine.read_weights()), spreads):
            raise ValueError("ONNX Runtime's result differs from TensorFlow's")


def refuse_assignments(name: str, used: set[str]) -> None:
    if any(op.startswith(("Assign", "ResourceApply", "ResourceScatter", "RngReadAndSkip")) for op in used):
        raise UsageError(
            f"{name} changes a variable (dropout and batch norm do with training=True), but a fast method must "
            "leave its module unchanged. Keep per-env state in ctx.carry, and draw noise from ctx.rng."
        )


class Fast(tracing.Traced):
    def __call__(self, *arguments: Any, **keywords: Any) -> Nest:
        arrays: list[np.ndarray] = []
        if not tf.executing_eagerly():
            return self.function(*arguments, **keywords)
        signature = tracing.split_arguments(arguments, arrays, 1)
        if self._scheduled:
            keywords = self._with_scheduled(keywords)
        if keywords:
            signature = signature, tracing.split_arguments(keywords, arrays, 1)
        engine, pack = self._trace_for(signature, (arguments, keywords), arrays)
        return pack(engine(arrays))

    @property
    def fallback_reasons(self) -> list[str]:
        """Why calls so far run in TensorFlow; empty if all run in ONNX Runtime."""
        return [engine.fallback_reason for engine, _ in self.traces.values() if engine.fallback_reason]

    def _build(self, arguments: Nest, arrays: list[np.ndarray]) -> tuple[Any, Callable[[list], Nest]]:
        structures = []

        def flattened(outputs: Nest) -> list[tf.Tensor]:
            structures.append(map_nest(lambda _: 0, outputs))
            return leaves(outputs)

        specs = [tf.TensorSpec((None, *array.shape[1:]) if array.ndim else (), array.dtype) for array in arrays]
        with tf.device("/CPU:0"), preserved_globals():
            concrete = self._traced(arguments, specs, finish=flattened)
            engine: Any = self._choose_engine(concrete, arrays)
        if isinstance(engine, OnnxEngine) and convolutions.acts_quicker_in_xla(concrete):
            engine = XlaInRollouts(concrete, engine)
        structure = structures[-1]
        if isinstance(structure, tuple) and structure == (0,) * len(structure):
            return engine, tuple
        if isinstance(structure, dict) and list(structure.values()) == [0]:
            [name] = structure
            return engine, lambda outputs: {name: outputs[0]}
        if isinstance(structure, dict) and all(value == 0 for value in structure.values()):
            return engine, lambda outputs: dict(zip(structure, outputs))  # noqa: B905 (a keyword slows zip)
        if structure == 0:
            return engine, operator.itemgetter(0)
        return engine, lambda outputs: pack_as(structure, outputs)

    def _choose_engine(self, concrete: Any, arrays: list[np.ndarray]) -> OnnxEngine | TensorFlowEngine:
        name, used = self.function.__qualname__, set(tracing.operations(concrete))
        tracing.refuse_unsaveable_randomness(name, concrete, used)
        refuse_assignments(name, used)
        if not self.options["onnx"]:
            return TensorFlowEngine(concrete, "it is marked onnx=False")
        try:
            return OnnxEngine(concrete, conversion_of(concrete, partial(_check_agreement, concrete, arrays)))
        except MemoryError:
            raise  # no property of the graph, so it must not pick the engine
        except Exception as error:  # the converter and the runtime share no base class
            reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            method = getattr(self.function, "__func__", self.function)
            if context.get_jobdir() or _fallbacks.get(method) != reason:  # a job's log drops its own repeats
                findings.report("speed", f"{name} runs in TensorFlow, which is several times slower: {reason}")
            _fallbacks[method] = reason
            return TensorFlowEngine(concrete, reason)


def fast(function: Callable[..., Any] | None = None, *, onnx: bool = True) -> Any:
    """Run a TensorFlow method in ONNX Runtime, or in TensorFlow where that fails. It takes and returns NumPy nests.

    The first axis of every array is a batch of any size. The method may read variables but not change them, and
    takes its noise as an argument. Called from another traced function, it is ordinary TensorFlow code.
    """
    return (lambda method: Fast(method, onnx=onnx)) if function is None else Fast(function, onnx=onnx)

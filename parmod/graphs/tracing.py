"""What `fast` and `compiled` share: NumPy arguments in, one trace for each signature."""

import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType, SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from parmod.graphs import layer_names
from parmod.graphs.frozen_values import Change, FrozenValues, Recording
from parmod.system.sources import pins_held
from parmod.system.temporary import process_scratch
from parmod.system.tf_internals import autograph_loader, keras_state
from parmod.utils import findings
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.nest import Nest, map_nest
from parmod.utils.seeding import preserved_globals

SCHEDULED = "scheduled settings"  # the keyword under which their values enter a trace
_SLOW_FROM = 3  # retraces
_WHAT_VARIES = "Keep what varies in a tf.Variable with trainable=False or in an argument, or give it a schedule."


@contextmanager
def autograph_sources() -> Iterator[None]:
    """Gives AutoGraph the job's sources, and puts the files that it writes where a killed job leaves none behind."""
    plain = autograph_loader.tempfile
    autograph_loader.tempfile = SimpleNamespace(NamedTemporaryFile=_generated_file)
    try:
        with pins_held():
            yield
    finally:
        autograph_loader.tempfile = plain


def _generated_file(**options: Any) -> Any:
    return tempfile.NamedTemporaryFile(dir=process_scratch(), **options)


class Traced:
    """A function, or a method that gets its own copy of this object on each instance.

    It is traced for each signature, and again when a Python value that it has read changes.
    """

    is_strict = True  # False in a job that began when a frozen value only brought a warning

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function = function
        self.name = function.__name__
        self.options = options
        self.__doc__ = function.__doc__
        self.graph: Any = None  # the latest concrete function
        self._traces: dict[Hashable, tuple[FrozenValues, Any]] = {}
        self._retraces = 0
        self._owner: Any = getattr(function, "__self__", None)
        self._label = function.__qualname__ if self._owner is None else f"{type(self._owner).__name__}.{self.name}"
        self._scheduled = tuple(getattr(self._owner, "_parsed_schedules", ()))

    @property
    def python_function(self) -> Callable[..., Any]:
        """As a tf.function names it."""
        return self.function

    @property
    def traces(self) -> dict[Hashable, Any]:
        return {signature: built for signature, (_, built) in self._traces.items()}

    def trace_count(self) -> int:
        """One for each signature."""
        return len(self._traces)

    def _with_scheduled(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return keywords | {SCHEDULED: {name: float(getattr(self._owner.config, name)) for name in self._scheduled}}

    def _traced(self, arguments: Nest, specs: Sequence[tf.TensorSpec], *, jit: bool = False, finish: Any = None) -> Any:
        """The graph of the function on `arguments`, with `specs` for their arrays. `finish` reshapes its result."""
        function, label, recordings = self.function, self._label, list[Recording]()
        template = map_nest(lambda value: value if _is_static(value) else 0, arguments)

        def call(*tensors: tf.Tensor) -> Nest:
            positional, keywords = join_arguments(template, tensors)
            with Recording(function, label, keywords.pop(SCHEDULED, {}), into=recordings):
                outputs = function(*positional, **keywords)
            return outputs if finish is None else finish(outputs)

        self.graph = trace(call, specs, jit=jit)
        self._recording = recordings[-1]
        return self.graph

    def _trace_for(self, signature: Hashable, arguments: Nest, arrays: list[np.ndarray]) -> Any:
        if found := self._traces.get(signature):
            if not (change := found[0].change()):
                return found[1]
            self._accept(change)
        built = self._build(arguments, arrays)
        self._traces[signature] = self._frozen_by(self._recording), built
        return built

    def _frozen_by(self, recording: Recording) -> FrozenValues:
        for fault in recording.faults:
            self._refuse(fault)
        return FrozenValues(recording)

    def _accept(self, change: Change) -> None:
        """Before the function is traced again."""
        if isinstance(change.holder, (keras.Layer, keras.Variable)):
            self._refuse(
                f"{change.label} was changed after {self._label} had been traced: checkpoints and replicas get only "
                f"the variables of a Keras layer. Set it in __init__. {_WHAT_VARIES}"
            )
        self._retraces += 1
        if self._retraces == _SLOW_FROM:
            findings.report(
                "retracing",
                f"{self._label} is traced again whenever {change.label} changes: that is slow. {_WHAT_VARIES}",
            )

    def _refuse(self, message: str) -> None:
        (findings.refuse if self.is_strict else findings.report)("constant", message)

    def _build(self, arguments: Nest, arrays: list[np.ndarray]) -> Any:
        raise NotImplementedError

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        # An overridden method, reached through super(), must not take the overriding one's place.
        key = self.name if getattr(type(instance), self.name, None) is self else self.function.__qualname__
        if key not in vars(instance):
            vars(instance)[key] = type(self)(MethodType(self.function, instance), **self.options)
        return vars(instance)[key]


def split_arguments(value: Any, arrays: list[np.ndarray], free_axes: int) -> Hashable:
    """Append the arrays in `value` to `arrays`, and return what a trace depends on.

    Numbers become arrays, so that a schedule never retraces. Booleans, strings and None are part of the trace.
    """
    if type(value) is not np.ndarray:
        if value is None:
            return None
        if isinstance(value, (tuple, list)):
            return tuple([item if item is None else split_arguments(item, arrays, free_axes) for item in value])
        if isinstance(value, dict):
            return tuple([(key, split_arguments(item, arrays, free_axes)) for key, item in value.items()])
        if _is_static(value):
            return value
        value = np.asarray(value, np.int32 if type(value) is int else None)
    if value.dtype.char == "d":
        value = value.astype(np.float32)
    arrays.append(value)
    return value.dtype, value.ndim, value.shape[free_axes:]


def _is_static(value: Any) -> bool:
    return value is None or isinstance(value, (bool, str))


def join_arguments(arguments: Nest, tensors: Sequence[Any]) -> Nest:
    remaining = iter(tensors)
    return map_nest(lambda value: value if _is_static(value) else next(remaining), arguments)


def trace(function: Callable[..., Any], specs: Sequence[tf.TensorSpec], *, jit: bool = False) -> Any:
    """Trace without AutoGraph, which takes a second or two, unless the code needs it to branch or loop on a tensor."""

    def attempt(*, autograph: bool) -> Any:
        with preserved_globals(), autograph_sources(), layer_names.numbered_from(layer_names.TRACING):
            return tf.function(function, jit_compile=jit, autograph=autograph).get_concrete_function(*specs)

    try:
        return attempt(autograph=False)
    except ParmodError:
        raise
    except Exception as error:  # `if`, `for`, `range`, `len` and `float` each fail in their own way
        plain_error = error
    try:
        return attempt(autograph=True)
    except Exception as error:
        if str(plain_error).strip().partition("\n")[0] not in str(error):  # AutoGraph indents the other lines
            raise
    raise plain_error  # the same fault, with the type and the notes that AutoGraph drops


def nodes(concrete: Any) -> Iterator[Any]:
    """The NodeDefs of a traced function, those in its branches and loops included."""
    graph = concrete.graph.as_graph_def()
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def operations(concrete: Any) -> Iterator[str]:
    """The op types among its `nodes`."""
    return (node.op for node in nodes(concrete))


def refuse_unsaveable_randomness(name: str, concrete: Any, used: set[str]) -> None:
    unsaveable = sorted(op for op in used if op.startswith(("Random", "Multinomial", "TruncatedNormal")))
    keras_global = keras_state.get_global_attribute("global_seed_generator")
    if keras_global is not None and any(variable is keras_global.state.value for variable in concrete.variables):
        unsaveable.append("of keras.random without a seed")
    if unsaveable:
        raise UsageError(
            f"{name} uses the random op {unsaveable[0]}, whose state no checkpoint can hold. Draw the noise from "
            "self.rng (in act(), from ctx.rng) and pass it in, or pass a seed to a tf.random.stateless_* op. In a "
            "network or in extra_loss, use Keras's layers, or keras.random with a SeedGenerator that is an attribute."
        )


def has_convolutions(used: set[str]) -> bool:
    return any(op.startswith(("Conv2D", "Conv3D", "DepthwiseConv")) for op in used)

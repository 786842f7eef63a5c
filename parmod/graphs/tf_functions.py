"""Gives the plain tf.functions of a job's modules the same care for frozen values as fast and compiled methods."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import tensorflow as tf

from parmod.graphs import weights
from parmod.graphs.frozen_values import FrozenValues, Recording
from parmod.graphs.tracing import Traced, autograph_sources


class GuardedFunction(Traced):
    """Stands in for a tf.function, whose attributes it passes on."""

    def __init__(self, function: Callable[..., Any], original: Any, module: Any) -> None:
        super().__init__(function)
        self._original, self._module = original, module
        self._start_afresh()

    def _start_afresh(self) -> None:
        function, label, recordings = self.function, self._label, list[Recording]()

        @functools.wraps(function)
        def recorded(*arguments: Any, **keywords: Any) -> Any:
            with Recording(function, label, {}, into=recordings):
                return function(*arguments, **keywords)

        self._recordings, self._frozen = recordings, list[FrozenValues]()
        self._tf_function = self._original._clone(recorded)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not tf.executing_eagerly():  # a trace of its own would hide its reads from the outer one
            return self._original._clone(self.function)(*arguments, **keywords)
        if change := next(filter(None, map(FrozenValues.change, self._frozen)), None):
            self._accept(change)
            self._start_afresh()
        with autograph_sources():
            outputs = self._tf_function(*arguments, **keywords)
        weights.note_use()
        while self._recordings:
            self._refuse_scheduled(recording := self._recordings.pop())
            self._frozen.append(self._frozen_by(recording))
        return outputs

    def trace_count(self) -> int:
        return self._tf_function.experimental_get_tracing_count()

    def _refuse_scheduled(self, recording: Recording) -> None:
        read = recording.reads.get(id(getattr(self._module, "config", None)), {})
        if names := sorted(read.keys() & getattr(self._module, "_parsed_schedules", {})):
            self._refuse(
                f"{self._label} reads the setting {names[0]}, which has a schedule: a plain tf.function would make it "
                "a constant. Use @pm.compiled, or pass the value in as a tensor."
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tf_function"), name)


def guard_methods(part: Any, module: Any, *, is_strict: bool) -> None:
    """`part` is the freshly built `module`, or an object within it."""
    attributes = getattr(part, "__dict__", {})
    of_class = {name: member for cls in reversed(type(part).__mro__) for name, member in vars(cls).items()}
    for name, member in (of_class | attributes).items():
        if isinstance(member, tf.types.experimental.PolymorphicFunction):
            function = member.python_function if name in attributes else MethodType(member.python_function, part)
            member = attributes[name] = GuardedFunction(function, member, module)
        if isinstance(member, Traced) and not is_strict:
            getattr(part, name).is_strict = False

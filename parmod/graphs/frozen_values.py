"""The Python values that a trace has turned into constants.

A later change to a setting could not act, so it is refused. A changed attribute and a random draw are reported.
"""

import dataclasses
import pickle
import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from parmod.utils import findings
from parmod.utils.errors import UsageError

Reader = Callable[[], Any]
_noted: ContextVar[dict[Hashable, tuple[str, Reader]] | None] = ContextVar("noted", default=None)
_body: ContextVar["Body | None"] = ContextVar("body", default=None)
_PLAIN = (int, float, str, np.generic, np.ndarray)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
WHAT_VARIES = (
    "Keep what varies in a tf.Variable with trainable=False, in a column or an argument, or give it a schedule."
)


def note(key: Hashable, label: str, read: Reader) -> None:
    """The trace under way, if there is one, depends on what `read` returns."""
    noted = _noted.get()
    if noted is not None:
        noted[key] = label, read


def is_same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(np.array(first, object), np.array(second, object))


@contextmanager
def _reads_through(cls: Any, intercept: Callable[[Any, str, Any], Any]) -> Iterator[None]:
    own, plain = vars(cls).get("__getattribute__"), cls.__getattribute__
    cls.__getattribute__ = lambda self, name: intercept(self, name, plain(self, name))
    try:
        yield
    finally:
        if own:
            cls.__getattribute__ = own
        else:
            del cls.__getattribute__


@contextmanager
def settings_read(config: Any) -> Iterator[dict[str, Any]]:
    """Yields the fields that are read meanwhile from configs of this one's class, with the last value of each.

    Within a `Body`, a scheduled field reads as its tensor, and is no constant.
    """
    read: dict[str, Any] = {}
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        yield read
        return
    names = {field.name for field in dataclasses.fields(config)}

    def noting(_config: Any, name: str, value: Any) -> Any:
        if (body := _body.get()) and name in body.scheduled:
            return body.scheduled[name]
        if name in names:
            read[name] = value
        return value

    with _reads_through(type(config), noting):
        yield read


@contextmanager
def _attributes_read(owner: Any) -> Iterator[dict[str, Any]]:
    """Yields the numbers, text and arrays that are read meanwhile from `owner`, with the first value of each."""
    read: dict[str, Any] = {}

    def noting(source: Any, name: str, value: Any) -> Any:
        if source is owner and issubclass(type(value), _PLAIN) and name in vars(owner):
            read.setdefault(name, value)
        return value

    if owner is None:
        yield read
    else:
        with _reads_through(type(owner), noting):
            yield read


def label_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return function.__qualname__ if owner is None else f"{type(owner).__name__}.{function.__name__}"


class Body:
    """Surrounds the code that is being traced. It is a class, which AutoGraph spends no time on."""

    def __init__(self, label: str, owner: Any = None, scheduled: Mapping[str, Any] | None = None) -> None:
        self.label, self.scheduled = label, scheduled or {}
        own = getattr(owner, "__dict__", {}).items()
        self._generators = {"np.random": np.random.get_bit_generator(), "random": random}  # type: ignore[attr-defined]
        self._generators |= {f"self.{name}": value for name, value in own if isinstance(value, _GENERATORS)}

    def __enter__(self) -> None:
        self._states, self._token = self._read_states(), _body.set(self)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        _body.reset(self._token)
        if error is None:
            self.report_draws(self.label)
        elif self.scheduled and isinstance(error, (TypeError, NotImplementedError)):
            error.add_note(
                f"A setting with a schedule is a tensor here, for tf's functions: {', '.join(self.scheduled)}."
            )

    def _read_states(self) -> dict[str, bytes]:
        def state_of(own: Any) -> Any:
            return own.getstate() if hasattr(own, "getstate") else own

        return {name: pickle.dumps(state_of(own)) for name, own in self._generators.items()}

    def report_draws(self, label: str) -> None:
        before, self._states = self._states, self._read_states()
        for name in (name for name, state in self._states.items() if state != before[name]):
            findings.report(
                "constant",
                f"{label} draws from {name} while it is traced: that happens once, so every call gets the same "
                "numbers. Draw outside and pass them in, or use keras.random with a SeedGenerator of the module.",
            )


class UsersCode:
    """Surrounds a hook or a network within a `Body`, so that a draw is laid at its door."""

    def __init__(self, label: str) -> None:
        self._label, self._body = label, _body.get()

    def __enter__(self) -> None:
        if self._body:
            self._body.report_draws(self._body.label)
            self._outer, self._body.label = self._body.label, self._label

    def __exit__(self, *error: object) -> None:
        if self._body and error[0] is None:
            self._body.report_draws(self._label)
            self._body.label = self._outer


class Baked:
    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[str, Reader, Any]] = {}
        self._attributes: dict[str, Any] = {}

    @contextmanager
    def tracing(self, owner: Any) -> Iterator[None]:
        """`owner` is the object whose method is traced."""
        noted: dict[Hashable, tuple[str, Reader]] = {}
        token = _noted.set(noted)
        try:
            with settings_read(getattr(owner, "config", None)) as read, _attributes_read(owner) as attributes:
                yield
        finally:
            _noted.reset(token)
        for name in read:
            noted[name] = f"The setting {name}", partial(lambda name: getattr(owner.config, name), name)
        self._values |= {key: (label, reader, reader()) for key, (label, reader) in noted.items()}
        self._attributes |= attributes

    def refuse_changes(self, function: Any) -> None:
        for label, read, value in self._values.values():
            if read() is not value and not is_same(read(), value):
                raise UsageError(
                    f"{label} was changed from {value!r} to {read()!r}, but {function.__qualname__} has been compiled "
                    "with the old value. Set it in __init__, or pass what varies to the method as an argument."
                )
        for name, value in list(self._attributes.items()) if self._attributes else ():
            if (now := getattr(function.__self__, name, value)) is not value:
                self._note_new_value(function, name, now)

    def _note_new_value(self, function: Any, name: str, now: Any) -> None:
        if np.array_equal(now, self._attributes[name]):
            self._attributes[name] = now
            return
        del self._attributes[name]
        findings.report(
            "constant",
            f"self.{name} has changed since {label_of(function)} was traced: it became a constant there, and keeps "
            f"its old value. {WHAT_VARIES}",
        )

"""The Python values that a trace has turned into constants.

A `Recording` notes each value that the traced code reads: on `self`, on the parts and configs that it reaches from
there, and in its globals and closures. `FrozenValues` compares them before each call, so that the method can be traced
again when one has changed. A value that the trace itself changes, such as the state of an RNG, is a fault.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import inspect
import logging
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from operator import is_
from pathlib import PurePath
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from parmod.graphs.attribute_reads import MISSING, Watch
from parmod.system.sources import is_users
from parmod.utils.spaces import Space

_NUMBERS = (int, float, np.number, np.ndarray)
_SCALARS = (int, float, str, bytes, np.generic, type(None))
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Constant:
    """Marks a part whose attributes never change once it is built, which spares each call a look at them."""


_OPAQUE = (  # nothing in these can freeze
    *(Constant, slice, *_SCALARS, np.ndarray, type, ModuleType, enum.Enum, logging.Logger, PurePath, Space),
    *(tf.Tensor, tf.Variable, keras.Variable, tf.DType, tf.TensorShape, tf.TypeSpec),
)
_recording: ContextVar["Recording | None"] = ContextVar("recording", default=None)


class _Read(NamedTuple):
    label: str
    value: Any
    contents: Any


class Change(NamedTuple):
    label: str
    holder: Any


class _Globals:
    """A function's globals as attributes."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _contents(value: Any) -> Any:
    """Equal for two values that give the same graph."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, _SCALARS):
        return repr(value)  # which tells 1 from 1.0, and is equal for NaNs
    if isinstance(value, _CONTAINERS):
        return list(map(_contents, value.items() if isinstance(value, dict) else value))
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value) and value.dtype.is_numeric:
        return _contents(np.asarray(value))
    return id(value), value


def _can_change_in_place(value: Any) -> bool:
    """A container of layers alone is taken to stay as it is, which spares each call a look into it."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable or value.base is not None
    if isinstance(value, (tuple, frozenset)):
        return any(map(_can_change_in_place, value))
    return isinstance(value, _CONTAINERS) and (
        not value or any(isinstance(item, (*_SCALARS, *_CONTAINERS, np.ndarray, tf.Tensor)) for item in _items(value))
    )


def _is_counter(before: Any, after: Any) -> bool:
    """Whether numbers have become other numbers, unlike a flag that was set or a cache that was filled."""
    return all(isinstance(value, _NUMBERS) and not isinstance(value, bool) for value in (before, after))


def _is_keras_bookkeeping(holder: Any, name: str, value: Any) -> bool:
    if not isinstance(holder, keras.Layer) or not (name.startswith("_") or name == "input_spec"):
        return False
    return isinstance(value, bool) or not isinstance(value, (*_NUMBERS, *_GENERATORS, keras.Layer, tf.Module))


def _state_of(generator: Any) -> bytes:
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator)


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that a function loads, and all the names that it uses, with those of the functions inside it."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    names = frozenset(code.co_names).union(*(used for _, used in inner))
    return (*loaded, *(name for globals_, _ in inner for name in globals_)), names


class Recording(Watch):
    """Surrounds the traced call of `function`. The settings in `scheduled` read as those values meanwhile.

    Once the call has returned, the recording joins the list `into`. Its `faults` say what happened only once, though
    it was meant for every call.
    """

    def __init__(self, function: Any, label: str, scheduled: Mapping[str, Any], into: list["Recording"]) -> None:
        super().__init__()
        self._into = into
        self.label, self.faults, self.scheduled_read = label, list[str](), list[str]()
        self.reads: dict[int, dict[str, _Read | None]] = {}  # by holder and name; None for what is not compared
        self.roots: dict[int, Any] = {}  # the holders that are not only attributes of other holders
        self._function, self._scheduled = function, scheduled
        self._owner = getattr(function, "__self__", None)
        self._config_class = getattr(self._owner, "config", None).__class__
        self._names: set[str] = set()  # that the functions followed so far use
        self._parts: set[int] = set()  # the holders that were added quietly
        self._followed: dict[int, Any] = {}
        self._generators: dict[str, tuple[Any, bytes]] = {}

    def __enter__(self) -> None:
        self._follow_generator(np.random.get_bit_generator(), "np.random")  # type: ignore[attr-defined]
        self._follow_generator(random, "random")
        self._follow(self._function, "self")
        self._outer = _recording.set(self)
        super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__()
        _recording.reset(self._outer)
        if error[1] is None:
            self.note_draws()
            self._drop_what_the_call_changed()
            self._into.append(self)
        elif self.scheduled_read and isinstance(error[1], (TypeError, NotImplementedError)):
            names = ", ".join(dict.fromkeys(self.scheduled_read))
            error[1].add_note(f"A setting with a schedule is a tensor here, for tf's functions: {names}.")

    def on_read(self, holder: Any, name: str, value: Any) -> Any:
        if name in self._scheduled and isinstance(holder, self._config_class):
            self.scheduled_read.append(name)
            return self._scheduled[name]
        reads = self.reads.setdefault(id(holder), {})
        if name in reads or name.startswith("_self_") or _is_keras_bookkeeping(holder, name, value):
            return value
        member = inspect.getattr_static(holder.__class__, name, None)
        is_computed = hasattr(member, "__get__") and not isinstance(member, MemberDescriptorType)
        if is_computed and (hasattr(member, "__set__") or name not in getattr(holder, "__dict__", ())):
            reads[name] = None  # a method or a property, whose own reads are reported
            self._follow_method(holder, name)
        else:
            self.note(holder, name, f"{self._label_of(holder)}.{name}")
        return value

    def on_lookup(self, holder: Any, name: str, _value: None) -> None:
        is_new = name not in self.reads.get(id(holder), ()) and not name.startswith(("_self_", "__"))
        if is_new and not _is_keras_bookkeeping(holder, name, vars(holder)[name]):
            self.note(holder, name, f"{self._label_of(holder)}.{name}")

    def on_write(self, holder: Any, name: str, value: Any) -> Any:
        self.reads.setdefault(id(holder), {}).setdefault(name, None)  # what is assigned first is no input of the call
        return value

    def note(self, holder: Any, name: str, label: str) -> None:
        reads = self.reads.setdefault(id(holder), {})
        if id(holder) not in self.watched:
            self.roots[id(holder)] = holder
        if reads.get(name) is None:
            reads[name] = None
            value = getattr(holder, name, MISSING)
            reads[name] = _Read(label, value, _contents(value))
            self._follow(value, label, is_attribute=True)

    def note_draws(self) -> None:
        """Records a fault of `label` for each RNG that has moved since the last look."""
        for name, (generator, state) in list(self._generators.items()):
            if (now := _state_of(generator)) != state:
                self._generators[name] = generator, now
                self.faults.append(
                    f"{self.label} draws from {name} while it is traced: that happens once, so every call gets the "
                    "same numbers. Draw outside and pass them in, or use keras.random with a saved SeedGenerator."
                )

    def _label_of(self, holder: Any) -> str:
        return self._followed.get(id(holder), (None, type(holder).__name__))[1]

    def _follow(self, value: Any, label: str, *, is_attribute: bool = False) -> None:
        """Arranges that whatever is read through `value` is noted."""
        if isinstance(value, _OPAQUE) or value is MISSING:
            return
        if id(value) not in self._followed:
            self._followed[id(value)] = value, label
            self.reads.setdefault(id(value), {})
            self._follow_parts(value, label)
        if not is_attribute and id(value) in self.watched:
            self.roots[id(value)] = value

    def _follow_parts(self, value: Any, label: str) -> None:
        if isinstance(value, _GENERATORS):
            self._follow_generator(value, label)
        elif isinstance(value, _CONTAINERS):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._follow(item, f"{label}[{key!r}]")
        elif isinstance(value, (MethodType, functools.partial)):
            if isinstance(value, MethodType):
                parts = [value.__self__, value.__func__]
            else:
                parts = [value.func, *value.args, *value.keywords.values()]
            for part in parts:
                self._follow(part, label)
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif hasattr(type(value), "python_function"):  # a tf.function, or a fast or compiled one
            self._follow(value.python_function, label)
        elif value is self._owner or (self._scheduled and isinstance(value, self._config_class)):
            self.add(value)
        else:
            self._follow_part(value, label)

    def _follow_part(self, part: Any, label: str) -> None:
        """Code may ask for a part's `type`, so it is added quietly, and what its class holds is found by name."""
        if isinstance(getattr(part, "__dict__", None), dict):
            self.add_quietly(part)
            self._parts.add(id(part))
        if isinstance(part, (keras.Sequential, keras.Function)):
            self._follow(getattr(part, "layers", ()), f"{label}.layers")
        self._follow_method(part, "call" if isinstance(part, keras.Layer) else "__call__")
        members = {name: member for cls in reversed(part.__class__.__mro__) for name, member in vars(cls).items()}
        self._names |= {name for name, member in members.items() if isinstance(member, MemberDescriptorType)}  # slots
        while names := sorted(name for name in self._names & members.keys() if not name.startswith("__")):
            for name in names:
                if isinstance(members.pop(name), (*_SCALARS, np.ndarray, MemberDescriptorType)):
                    self.note(part, name, f"{label}.{name}")
                else:
                    self._follow_method(part, name)

    def _follow_generator(self, generator: Any, label: str) -> None:
        with contextlib.suppress(NotImplementedError):  # a SystemRandom has no state
            self._generators[label] = generator, _state_of(generator)

    def _follow_method(self, holder: Any, name: str) -> None:
        for cls in holder.__class__.__mro__:  # since it may call super()
            member = vars(cls).get(name)
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if isinstance(function, FunctionType) or hasattr(type(function), "python_function"):
                self._follow(function, name)

    def _follow_function(self, function: FunctionType) -> None:
        """Its closure, its globals, and the functions that it calls, if they are the user's or of the same file."""
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                if not isinstance(cell.cell_contents, (type, ModuleType)):
                    self.note(cell, "cell_contents", name)
                    self._follow(cell.cell_contents, name)
        holder, (loaded, names) = _Globals(function), _names_in(function.__code__)
        self._names |= names
        for name in filter(function.__globals__.__contains__, loaded):
            value = function.__globals__[name]
            if isinstance(value, (type, ModuleType)):
                for attribute in sorted(names & vars(value).keys()):
                    if isinstance(vars(value)[attribute], _NUMBERS):
                        self.note(value, attribute, f"{name}.{attribute}")
                    elif isinstance(helper := vars(value)[attribute], FunctionType) and is_users(helper):
                        self._follow(helper, attribute)
            elif not isinstance(value, FunctionType):
                self.note(holder, name, name)
            elif value.__globals__ is function.__globals__ or is_users(value):
                self._follow(value, name)

    def _drop_what_the_call_changed(self) -> None:
        holders = self.watched | self.roots
        for key, reads in self.reads.items():
            for name, read in reads.items():
                if read and _contents(now := getattr(holders[key], name, MISSING)) != read.contents:
                    reads[name] = None
                    if key not in self._parts and _is_counter(read.value, now):  # a part may only have assigned it
                        self.faults.append(
                            f"{self.label} changes {read.label} while it is traced: that happens once, and not at "
                            "every call. Change it outside, or keep it in a tf.Variable with trainable=False."
                        )


def note(holder: Any, name: str) -> None:
    """The trace under way, if there is one, depends on this attribute."""
    if recording := _recording.get():
        recording.roots[id(holder)] = holder
        recording.note(holder, name, f"{name} of {getattr(holder, 'path', None) or type(holder).__name__}")


def is_recording() -> bool:
    return _recording.get() is not None


class UsersCode:
    """Surrounds a hook or a network within a trace, so that a message about a draw can name it."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __enter__(self, *_error: object) -> None:
        if recording := _recording.get():
            recording.note_draws()
            recording.label, self._label = self._label, recording.label

    __exit__ = __enter__


class FrozenValues:
    """What a finished `Recording` has read."""

    def __init__(self, recording: Recording) -> None:
        self._reads, self._roots = recording.reads, list(recording.roots.values())
        self._adopt(list(self._present()))

    def change(self) -> Change | None:
        """Returns the first value that would now give another graph. This runs before each call."""
        if all(map(is_, map(getattr, self._holders, self._names, self._defaults), self._values)) and (
            not self._mutable or list(map(_contents, self._mutable)) == self._mutable_contents
        ):
            return None
        present = list(self._present())
        for (holder, _, now), before in zip(present, self._expected, strict=False):
            if now.contents != before.contents:
                return Change(before.label, holder)
        self._adopt(present)
        return None

    def _adopt(self, present: list[tuple[Any, str, _Read]]) -> None:
        self._holders, self._names = [holder for holder, _, _ in present], [name for _, name, _ in present]
        self._expected = [read for _, _, read in present]
        self._values, self._defaults = [read.value for read in self._expected], [MISSING] * len(present)
        self._mutable = list(filter(_can_change_in_place, self._values))
        self._mutable_contents = list(map(_contents, self._mutable))

    def _present(self) -> Iterator[tuple[Any, str, _Read]]:
        """Each value as it is now. A dataclass that has replaced another, as a config does, counts by its fields."""
        waiting, seen = [(root, root) for root in self._roots], set()
        for traced, holder in waiting:
            if (id(traced), id(holder)) in seen:
                continue
            seen.add((id(traced), id(holder)))
            for name, read in self._reads.get(id(traced), {}).items():
                if read:
                    value = getattr(holder, name, MISSING)
                    by_fields = id(read.value) in self._reads and dataclasses.is_dataclass(type(read.value))
                    yield holder, name, _Read(read.label, value, value.__class__ if by_fields else _contents(value))
                    waiting.append((read.value, value))

"""Tells which attributes some code reads from chosen objects, and leaves their classes as they are.

There are two ways to watch an object. `add` moves it to a subclass that reports every access and may answer in its
place, but which `type()` shows. `add_quietly` shows nowhere: the keys of its `__dict__` report when they are looked up.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

MISSING = object()  # the value of an attribute that does not exist
_watches: ContextVar[tuple["Watch", ...]] = ContextVar("watches", default=())


def _report(event: str, holder: Any, name: str, value: Any = None) -> Any:
    watches, token = _watches.get(), _watches.set(())  # what a watch reads itself does not count
    try:
        for watch in watches:
            if id(holder) in watch.watched:
                value = getattr(watch, event)(holder, name, value)
        return value
    finally:
        _watches.reset(token)


class _ReportingKey(str):
    """A dict compares its key with the name that is looked up, unless they are the same object."""

    holder: Any

    def __new__(cls, holder: Any, name: str) -> "_ReportingKey":
        key = super().__new__(cls, name)
        key.holder = holder
        return key

    def __eq__(self, other: object) -> bool:
        if is_equal := str.__eq__(self, other) is True:
            _report("on_lookup", self.holder, str(self))
        return is_equal

    __hash__ = str.__hash__

    def __reduce_ex__(self, _protocol: Any) -> tuple:
        return str, (str(self),)


def _rekey(instance: Any, new_key: Callable[[str], str]) -> None:
    attributes = vars(instance)
    items = [(new_key(str(name)), value) for name, value in attributes.items()]
    attributes.clear()
    attributes.update(items)


class _NoSubclassHook:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _subclass(cls: Any, members: dict[str, Any]) -> type:
    """It has the name of `cls`, and making it runs neither the `__init_subclass__` nor the metaclass of that."""
    extra = [_NoSubclassHook]  # as a base, it would change the memory layout
    metaclass = type("Reporting", (type(cls),), {"mro": lambda subclass: [subclass, *extra, *cls.__mro__]})
    members |= {"__slots__": (), "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    subclass: Any = type.__new__(metaclass, cls.__name__, (cls,), members)
    extra.clear()
    subclass.__bases__ = (cls,)  # which works the order out again
    return subclass


def _reporting_subclass(cls: Any) -> type:
    def get(self: Any, name: str) -> Any:
        if name.startswith("__"):
            return cls if name == "__class__" else cls.__getattribute__(self, name)
        try:
            value = cls.__getattribute__(self, name)
        except AttributeError:
            _report("on_read", self, name, MISSING)
            raise
        return _report("on_read", self, name, value)

    def assign(self: Any, name: str, value: Any) -> None:
        cls.__setattr__(self, name, _report("on_write", self, name, value))

    def reduce(self: Any, protocol: int) -> Any:
        with _as_instance_of(cls, self):
            return self.__reduce_ex__(protocol)

    def copied(self: Any) -> Any:
        with _as_instance_of(cls, self):
            duplicate = copy.copy(self)
        for watch in _watches.get():
            if id(self) in watch.watched:
                watch.add(duplicate)
        return duplicate

    return _subclass(cls, {"__getattribute__": get, "__setattr__": assign, "__reduce_ex__": reduce, "__copy__": copied})


def _move_to_class(instance: Any, cls: type) -> None:
    object.__setattr__(instance, "__class__", cls)  # past a frozen dataclass


@contextmanager
def _as_instance_of(cls: type, instance: Any) -> Iterator[None]:
    reporting = type(instance)
    _move_to_class(instance, cls)
    try:
        yield
    finally:
        _move_to_class(instance, reporting)


class Watch:
    """While it is entered, it is told of accesses to the objects that have been added."""

    def __init__(self) -> None:
        self.watched: dict[int, Any] = {}
        self._moved: list[Any] = []
        self._rekeyed: list[Any] = []

    def add(self, instance: Any) -> None:
        if type(instance) is instance.__class__:  # or else an outer watch has moved it
            _move_to_class(instance, _reporting_subclass(type(instance)))
            self._moved.append(instance)
        self.watched[id(instance)] = instance

    def add_quietly(self, instance: Any) -> None:
        if not isinstance(next(iter(vars(instance)), None), _ReportingKey):
            _rekey(instance, partial(_ReportingKey, instance))
            self._rekeyed.append(instance)
        self.watched[id(instance)] = instance

    def on_read(self, holder: Any, name: str, value: Any) -> Any:
        """Returns what the reader gets."""
        return value

    def on_write(self, holder: Any, name: str, value: Any) -> Any:
        """Returns what is assigned."""
        return value

    def on_lookup(self, holder: Any, name: str, _value: None) -> None:
        """An attribute of an object that was added quietly is about to be read or assigned."""

    def __enter__(self) -> None:
        self._token = _watches.set((*_watches.get(), self))

    def __exit__(self, *_error: Any) -> None:
        _watches.reset(self._token)
        for instance in self._moved:
            _move_to_class(instance, instance.__class__)
        for instance in self._rekeyed:
            _rekey(instance, sys.intern)


class _SettingsWatch(Watch):
    def __init__(self) -> None:
        super().__init__()
        self.read: dict[str, Any] = {}

    def on_read(self, holder: Any, name: str, value: Any) -> Any:
        if name in holder.__dataclass_fields__:
            self.read[name] = value
        return value


@contextmanager
def settings_read(*configs: Any) -> Iterator[dict[str, Any]]:
    """Yields the fields that are read meanwhile from these configs and their copies, with the last value of each."""
    watch = _SettingsWatch()
    with watch:
        for config in configs:
            if dataclasses.is_dataclass(config) and not isinstance(config, type):
                watch.add(config)
        yield watch.read

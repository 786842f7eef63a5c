"""Digests of the data that a user's code refers to, alike in every process and without any secret."""

import dataclasses
import datetime
import enum
import functools
import hashlib
import numbers
import os
import re
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil

from parmod.system.sources import is_users
from parmod.utils import secrets

_SHOWN = (numbers.Number, np.generic, bytes, range, slice, datetime.date, datetime.timedelta, np.dtype, gym.Space)
_TEMPORARY = re.compile(r"(?<=/tmp)[a-z\d_]{8}\b")  # as tempfile names them
_CLOCK_SLACK_SECONDS = 2  # of the time at which a process began


class Snapshot(NamedTuple):
    """`parts` are the functions, classes and records inside the value, which are not in its digest."""

    value: Any
    name: str
    home: Path | None
    digest: str
    parts: list[Any]


# What parmod has seen change while it ran the user's code is a log or a cache. It counts as a new process finds it.
_first_snapshots: dict[int, Snapshot] = {}
_first_fields: dict[int, tuple[Any, dict[str, Any]]] = {}


def snapshot(value: Any, name: str = "", home: Path | None = None) -> Snapshot:
    """Paths in the project that has the folder `home` count from there, so that it can move."""
    if id(value) in _first_snapshots:
        return _first_snapshots[id(value)]
    digest, walk = hashlib.sha256(), _Walk(home)
    for piece in walk.pieces(value, name):
        digest.update(piece.encode(errors="backslashreplace") + b"\0")
    return Snapshot(value, name, home, digest.hexdigest()[:16], walk.parts)


def note_state(snapshots: Iterable[Snapshot], records: Iterable[tuple[Any, dict[str, Any]]]) -> None:
    for before in snapshots:
        if snapshot(before.value, before.name, before.home).digest != before.digest:
            _first_snapshots[id(before.value)] = before
    for record, fields in records:
        now = fields_of(record)
        if now.keys() != fields.keys() or any(now[name] is not value for name, value in fields.items()):
            _first_fields[id(record)] = record, fields


def is_record(value: Any) -> bool:
    """An object whose attributes are the user's data. Those of a network or an env are mostly a library's."""
    if isinstance(value, (Namespace, SimpleNamespace)):
        return True
    bases = [base for base in type(value).__mro__ if base.__module__ not in ("builtins", "abc", "typing")]
    return is_users(type(value)) and (dataclasses.is_dataclass(value) or all(map(is_users, bases)))


def fields_of(record: Any) -> dict[str, Any]:
    if id(record) in _first_fields:
        return _first_fields[id(record)][1]
    slots = [name for base in type(record).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(record, name, None) for name in slots} | getattr(record, "__dict__", {})


class _Walk:
    def __init__(self, home: Path | None) -> None:
        self._home = home
        self._seen: dict[int, Any] = {}
        self.parts: list[Any] = []

    def pieces(self, value: Any, name: str) -> Iterator[str]:
        """Without recursion, since a graph of cells and their neighbours is as deep as it is large."""
        waiting = [(value, name)]
        while waiting:
            value, name = waiting.pop()
            if (text := self._leaf(value, name)) is not None:
                yield text
            elif id(value) in self._seen:
                yield "..."
            else:
                self._seen[id(value)] = value
                children = self._children(value, name)
                yield f"[{len(children)}"
                waiting += reversed(children)

    def _leaf(self, value: Any, name: str) -> str | None:
        if value is os.environ or value is sys.argv or _is_now(value):
            return "of this process"
        if isinstance(value, enum.Enum):
            return f"{value.name}={value.value if isinstance(value.value, (str, tuple, *_SHOWN)) else ''!r}"
        if isinstance(value, (str, PurePath)):
            secrets.note(str(value), name)
            return repr(secrets.hidden(_portable(str(value), self._home), name))
        if value is None or isinstance(value, _SHOWN):
            return "" if secrets.is_secret(name, value) else hex(value) if type(value) is int else str(value)
        if isinstance(value, np.memmap):  # which may be far larger than memory
            return f"{value.shape} {_portable(str(value.filename), self._home)}"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        if type(value) in (list, tuple) and len(value) > 8 and set(map(type, value)) <= {float}:
            return self._leaf(np.array(value), name)
        if type(value).__name__ == "EagerTensor":
            return self._leaf(np.asarray(value), name)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, (dict, MappingProxyType, set, frozenset, list, tuple, deque, np.ndarray)) or _is_frame(
            value
        ):
            return None
        self.parts.append(value if callable(value) or is_record(value) else type(value))
        return "a part"

    def _children(self, value: Any, name: str) -> list[tuple[Any, str]]:
        """A set's order differs between processes, and so does that of a dict that is made from one."""
        if _is_frame(value):
            columns = value.items() if value.ndim == 2 else [("", value)]
            return [(item, "") for key, column in columns for item in (key, column.to_numpy())]
        if isinstance(value, (dict, MappingProxyType)):
            keys = sorted(value) if all(isinstance(key, str) for key in value) else value
            return [pair for key in keys for pair in ((key, ""), (value[key], key if isinstance(key, str) else ""))]
        if isinstance(value, (set, frozenset)):
            return [(text, "") for text in sorted(snapshot(item, name, self._home).digest for item in value)]
        return [(item, name) for item in (value.flat if isinstance(value, np.ndarray) else value)]


def _is_frame(value: Any) -> bool:
    return (
        type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "ndim")
    )


def _is_now(value: Any) -> bool:
    """As in START = time.time()."""
    if type(value) is datetime.datetime and value.microsecond and 2000 < value.year < 3000:
        value = value.timestamp()
    return type(value) is float and value > 1e9 and _began() - _CLOCK_SLACK_SECONDS <= value <= time.time()


@functools.cache
def _began() -> float:
    return psutil.Process().create_time()


def _portable(text: str, home: Path | None) -> str:
    text = _TEMPORARY.sub("", text)
    is_in_project = home and text.startswith("/") and Path(text).is_relative_to(_project_of(home))
    return os.path.relpath(text, home) if is_in_project else text


@functools.cache
def _project_of(folder: Path) -> Path:
    marked = (one for one in (folder, *folder.parents) if (one / ".git").exists() or (one / "pyproject.toml").exists())
    return next(marked, folder)

"""Digests of the data that a user's code refers to, alike in every process and without any secret."""

import dataclasses
import datetime
import enum
import hashlib
import numbers
import os
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from parmod.utils import secrets
from parmod.utils.sources import is_users

_SHOWN = (numbers.Number, np.generic, bytes, range, slice, datetime.date, datetime.timedelta, np.dtype, gym.Space)


class Snapshot(NamedTuple):
    """`parts` are the functions, classes and records inside the value, which are not in its digest."""

    value: Any
    name: str
    home: Path | None
    digest: str
    parts: list[Any]


_first_seen: dict[int, Snapshot] = {}  # of the values that a job has changed


def snapshot(value: Any, name: str = "", home: Path | None = None) -> Snapshot:
    """Paths count from the folder `home`, so that a project can move."""
    if id(value) in _first_seen:
        return _first_seen[id(value)]
    digest, parts = hashlib.sha256(), list[Any]()
    for piece in _pieces(value, name, home, parts, set()):
        digest.update(piece.encode(errors="backslashreplace") + b"\0")
    return Snapshot(value, name, home, digest.hexdigest()[:16], parts)


def note_state(snapshots: Iterable[Snapshot]) -> None:
    """What has changed while a job ran is a log or a cache. From now on it counts as a new process would find it."""
    for before in snapshots:
        if snapshot(before.value, before.name, before.home).digest != before.digest:
            _first_seen[id(before.value)] = before


def is_record(value: Any) -> bool:
    """An object whose attributes are the user's data. Those of a network or an env are mostly a library's."""
    if isinstance(value, (Namespace, SimpleNamespace)):
        return True
    bases = [base for base in type(value).__mro__ if base.__module__ not in ("builtins", "abc", "typing")]
    return is_users(type(value)) and (dataclasses.is_dataclass(value) or all(map(is_users, bases)))


def _pieces(value: Any, name: str, home: Path | None, parts: list[Any], seen: set[int]) -> Iterator[str]:
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, enum.Enum):
        yield f"{value.name}={value.value!r}"
    elif isinstance(value, (str, PurePath)):
        yield repr(secrets.hidden(_portable(str(value), home), name))
    elif value is None or isinstance(value, _SHOWN):
        yield secrets.HIDDEN if name and secrets.is_secret(name, value) else str(value)
    elif isinstance(value, np.memmap):  # which may be far larger than memory
        yield f"{value.shape} {_portable(str(value.filename), home)}"
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif library == "pandas" and hasattr(value, "to_numpy"):
        columns = dict(value.items()) if value.ndim == 2 else {"": value}
        yield from _pieces({key: column.to_numpy() for key, column in columns.items()}, "", home, parts, set())
    elif type(value).__name__ == "EagerTensor":
        yield from _pieces(value.numpy(), "", home, parts, set())
    elif id(value) in seen or value is os.environ:
        yield "..."
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _pieces(key, "", home, parts, seen)
            yield from _pieces(item, key if isinstance(key, str) else "", home, parts, seen | {id(value)})
        yield "}"
    elif isinstance(value, (set, frozenset)):
        yield from sorted("".join(_pieces(item, name, home, [], seen)) for item in value)
    elif isinstance(value, (list, tuple, deque, np.ndarray)):
        within = seen | {id(value)}
        for item in value.flat if isinstance(value, np.ndarray) else value:
            yield from _pieces(item, name, home, parts, within)
        yield "]"
    elif isinstance(value, ModuleType):
        yield value.__name__
    else:
        parts.append(value if callable(value) or is_record(value) else type(value))
        yield "<part>"


def _portable(text: str, home: Path | None) -> str:
    is_near = home and text.startswith("/") and Path(text).parts[:2] == home.parts[:2]
    return os.path.relpath(text, home) if is_near else text

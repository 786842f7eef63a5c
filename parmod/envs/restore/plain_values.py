"""Copies and compares the plain data that an env holds, and keeps secrets out of it."""

import zlib
from collections import deque
from typing import Any

import numpy as np

from parmod.utils import secrets

SCALARS = frozenset(
    {bool, int, float, str, bytes, type(None), *np.sctypeDict.values()} - {np.object_, np.void},
)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_ITEM_BYTES, _ARRAY_BYTES = 32, 1024  # what each weighs beside its data, in time and in a checkpoint
_LONGEST_COMPARED = 10_000  # a longer list of containers is compared by its length
_DEEPEST = 16


class NotPlainError(Exception):
    """The value holds other objects than plain data, or too much of it."""


def copied(value: Any, max_bytes: int) -> Any:
    """A deep copy. Only the outermost container may be of a subclass, such as a defaultdict, which it does not keep."""
    kind = type(value)  # the usual ones take a short way, since this runs at every reset
    if kind is np.ndarray and value.nbytes + _ARRAY_BYTES <= max_bytes and not value.dtype.hasobject:
        return value.copy()
    if kind in (dict, list) and len(value) * _ITEM_BYTES <= max_bytes:
        items = (*value, *value.values()) if kind is dict else value
        if SCALARS.issuperset(map(type, items)):
            return value.copy()
    return _copied_within(value, max_bytes)


def _copied_within(value: Any, left: int) -> Any:
    def copy(value: Any, depth: int) -> Any:
        nonlocal left
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is np.ndarray and not value.dtype.hasobject:
            left -= value.nbytes + _ARRAY_BYTES
            if left >= 0:
                return value.copy()
        elif kind in CONTAINERS or (not depth and isinstance(value, (dict, list))):
            left -= (len(value) + 8) * _ITEM_BYTES
            if left >= 0 and depth < _DEEPEST:
                return copy_container(value, depth + 1)
        raise NotPlainError

    def copy_container(value: Any, depth: int) -> Any:
        is_flat = SCALARS.issuperset(map(type, value))
        if not isinstance(value, dict):
            return _like(value, value if is_flat else [copy(item, depth) for item in value])
        if is_flat and SCALARS.issuperset(map(type, value.values())):
            return dict(value)
        return {copy(key, depth): copy(item, depth) for key, item in value.items()}

    return copy(value, 0)


def _like(container: Any, items: Any) -> Any:
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    return list(items) if isinstance(container, list) else type(container)(items)


def fingerprint(value: Any, depth: int = 0) -> Any:
    """Equal for equal data, and unaffected by later changes to it."""
    if type(value) in SCALARS:
        return type(value), value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if not isinstance(value, CONTAINERS) or depth == _DEEPEST:
        return type(value)
    if isinstance(value, (set, frozenset)):
        return frozenset(value)
    items = (*value, *value.values()) if isinstance(value, dict) else tuple(value)
    if SCALARS.issuperset(map(type, items)):
        return items
    return [fingerprint(item, depth + 1) for item in items] if len(value) <= _LONGEST_COMPARED else len(value)


def _texts(value: Any) -> list[Any]:
    if not isinstance(value, CONTAINERS):
        return [value] if isinstance(value, (str, bytes)) else []
    items = (*value, *value.values()) if isinstance(value, dict) else value
    return [text for item in items for text in _texts(item)]


def concealed(value: Any, name: str = "") -> Any:
    """Plain data with HIDDEN in the place of each text that holds a noted secret, or has the form or name of one.

    A list's name says nothing of its items: `tokens` may be words.
    """
    if isinstance(value, dict):
        return {concealed(key): concealed(item, key if isinstance(key, str) else "") for key, item in value.items()}
    if isinstance(value, CONTAINERS):
        return _like(value, map(concealed, value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU":
        return value if concealed(value.tolist()) == value.tolist() else secrets.HIDDEN
    if not isinstance(value, (str, bytes)):
        return value
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return secrets.HIDDEN if secrets.HIDDEN in secrets.hidden(secrets.scrubbed(text), name) else value


def is_concealed(value: Any) -> bool:
    return secrets.HIDDEN in [text for text in _texts(value) if isinstance(text, str)]


def revealed(stored: Any, live: Any) -> Any:
    """`stored`, with each secret taken from the same place in what the env holds now, if there is one."""
    if isinstance(stored, str) and stored == secrets.HIDDEN and isinstance(live, (str, bytes, np.ndarray)):
        return live
    if isinstance(stored, dict) and isinstance(live, dict):
        return {key: revealed(item, live.get(key)) for key, item in stored.items()}
    if isinstance(stored, (list, tuple, deque)) and isinstance(live, (list, tuple, deque)):
        return _like(stored, map(revealed, stored, [*live, *[None] * len(stored)]))
    return stored

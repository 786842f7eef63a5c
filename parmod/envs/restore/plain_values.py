"""Copies and compares the plain data that an env holds: numbers, texts, arrays and containers of those."""

import zlib
from collections import deque
from typing import Any

import numpy as np

SCALARS = frozenset(
    {bool, int, float, str, bytes, type(None), *np.sctypeDict.values()} - {np.object_, np.void},
)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_ITEM_BYTES, _ARRAY_BYTES = 32, 1024  # the overhead of each, in copying time and in a checkpoint
_MAX_COMPARED_ITEMS = 10_000  # a longer list of containers is compared by its length
_MAX_DEPTH = 16


class NotPlainError(Exception):
    """The value holds other objects than plain data, or too much of it."""


def copied(value: Any, max_bytes: int) -> Any:
    """A deep copy. Only the outermost container may be of a subclass, such as a defaultdict, which it does not keep."""
    kind = type(value)  # arrays and flat containers have a fast path, since this runs at every reset
    if kind is np.ndarray and value.nbytes + _ARRAY_BYTES <= max_bytes and not value.dtype.hasobject:
        return value.copy()
    if kind in (dict, list) and len(value) * _ITEM_BYTES <= max_bytes:
        items = (*value, *value.values()) if kind is dict else value
        if SCALARS.issuperset(map(type, items)):
            return value.copy()
    return _copied_within(value, max_bytes)


def _copied_within(value: Any, bytes_left: int) -> Any:
    def copy(value: Any, depth: int) -> Any:
        nonlocal bytes_left
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is np.ndarray and not value.dtype.hasobject:
            bytes_left -= value.nbytes + _ARRAY_BYTES
            if bytes_left >= 0:
                return value.copy()
        elif kind in CONTAINERS or (not depth and isinstance(value, (dict, list))):
            bytes_left -= (len(value) + 8) * _ITEM_BYTES
            if bytes_left >= 0 and depth < _MAX_DEPTH:
                return copy_container(value, depth + 1)
        raise NotPlainError

    def copy_container(value: Any, depth: int) -> Any:
        is_flat = SCALARS.issuperset(map(type, value))
        if not isinstance(value, dict):
            return container_like(value, value if is_flat else [copy(item, depth) for item in value])
        if is_flat and SCALARS.issuperset(map(type, value.values())):
            return dict(value)
        return {copy(key, depth): copy(item, depth) for key, item in value.items()}

    return copy(value, 0)


def container_like(container: Any, items: Any) -> Any:
    """A plain container of the same kind, with these items."""
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    return list(items) if isinstance(container, list) else type(container)(items)


def fingerprint(value: Any, depth: int = 0) -> Any:
    """Equal for equal data, and unaffected by later changes to it."""
    if type(value) in SCALARS:
        return type(value), value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if not isinstance(value, CONTAINERS) or depth == _MAX_DEPTH:
        return type(value)
    if isinstance(value, (set, frozenset)):
        return frozenset(value)
    items = (*value, *value.values()) if isinstance(value, dict) else tuple(value)
    if SCALARS.issuperset(map(type, items)):
        return items
    return [fingerprint(item, depth + 1) for item in items] if len(value) <= _MAX_COMPARED_ITEMS else len(value)

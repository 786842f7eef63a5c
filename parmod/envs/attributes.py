"""Checksums of an env's attributes, which show what a restore has missed."""

import random
import zlib
from collections import deque
from typing import Any

import numpy as np

from parmod.utils import wrappers
from parmod.utils.sources import is_users

_NUMBERS = (int, float, np.number, np.bool_)
_DEPTH, _ITEMS = 4, 1_000  # deeper or longer containers are more likely data than state


class Doubt(str):
    """Names what a restore did not bring back. Unlike a failed restore, it lets the episode go on."""


def _checksum(value: Any, depth: int = 0) -> int:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if isinstance(value, (*_NUMBERS, str, bytes)):
        return zlib.crc32(repr(value.item() if isinstance(value, np.generic) else value).encode())
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif isinstance(value, (np.random.RandomState, random.Random)):
        value = value.getstate() if isinstance(value, random.Random) else value.get_state()
    elif hasattr(value, "__dict__") and is_users(type(value)):
        value = vars(value)
    if not isinstance(value, (dict, list, tuple, deque, set, frozenset)) or depth == _DEPTH:
        return 0
    items = list(value.values() if isinstance(value, dict) else value) if len(value) <= _ITEMS else [len(value)]
    parts = [_checksum(item, depth + 1) for item in items]
    return zlib.crc32(repr(sorted(parts) if isinstance(value, (set, frozenset)) else parts).encode())


class Attributes:
    """Those of the user's own env and wrappers that have changed since they were built, but for `transient` ones."""

    def __init__(self, env: Any) -> None:
        layers = getattr(env, "_joined_layers", None) or wrappers.layers(env)  # the former around several agents
        self._layers = [layer for layer in layers if is_users(type(layer)) and hasattr(layer, "__dict__")]
        self._as_built = {name: _checksum(value) for name, value in self._values().items()}

    def _values(self) -> dict[str, Any]:
        return {
            f"{type(layer).__name__}.{name}": value
            for layer in self._layers
            for name, value in vars(layer).items()
            if name not in ("env", "_np_random_seed") and name not in getattr(layer, "transient", ())
        }

    def checksums(self) -> dict[str, int]:
        now = {name: _checksum(value) for name, value in self._values().items()}
        return {name: checksum for name, checksum in now.items() if checksum != self._as_built.get(name, 0)}

    def differing(self, checksums: dict[str, int], *, numbers_only: bool = False) -> list[str]:
        values = self._values()
        names = [name for name in checksums if not numbers_only or isinstance(values.get(name), _NUMBERS)]
        return [name for name in names if _checksum(values.get(name)) != checksums[name]]

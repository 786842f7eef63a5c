"""Finds the objects whose attributes are an env's state: its layers, and the helper objects that those hold."""

import enum
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from parmod.envs.restore.plain_values import CONTAINERS
from parmod.system.sources import is_users

# Their envs and wrappers keep no state across episodes, except what snapshots.py reads.
_LIBRARIES = frozenset({"gymnasium", "parmod", "ale_py", "envpool", "minatar", "pettingzoo", "mpe2"})
_MAX_DEPTH, _MAX_ITEMS = 4, 100  # deeper or longer containers are more likely data than helpers
_NEVER_SAVED = ("env", "_np_random_seed")

is_users_class: Callable[[type], bool] = functools.lru_cache(1024)(is_users)


def left_out(owner: Any) -> frozenset[str]:
    """The names of the attributes that are not saved."""
    return frozenset((*_NEVER_SAVED, *getattr(type(owner), "transient", ())))


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def find_owners(layers: list[Any]) -> dict[str, Any]:
    """The layers and their helpers by path, such as "Maze.curriculum". Empty if all layers are of known libraries.

    A helper is an object whose class is the user's, or comes from the same package as a layer.
    """
    packages = set(map(_package, layers)) - _LIBRARIES - sys.stdlib_module_names
    if not (packages or any(is_users_class(type(layer)) for layer in layers)):
        return {}
    owners: dict[str, Any] = {}
    seen = set(map(id, layers))

    def is_helper(value: Any) -> bool:
        is_authors = _package(value) in packages or is_users_class(type(value)) or type(value) is SimpleNamespace
        return is_authors and hasattr(value, "__dict__") and not isinstance(value, (enum.Enum, type, *CONTAINERS))

    def add(path: str, owner: Any, depth: int) -> None:
        owners[path] = owner
        if depth == _MAX_DEPTH:
            return
        for name, value in vars(owner).items():
            if name in left_out(owner):
                continue
            for suffix, item in _items(value):
                if id(item) not in seen and is_helper(item):
                    seen.add(id(item))
                    add(f"{path}.{name}{suffix}", item, depth + 1)

    for layer in layers:
        is_plumbing = type(layer) in (SyncVectorEnv, AsyncVectorEnv) or type(layer).__name__.endswith("RewardTap")
        if hasattr(layer, "__dict__") and not is_plumbing:
            path = type(layer).__name__
            while path in owners:
                path += "'"
            add(path, layer, 0)
    return owners


def _items(value: Any) -> list[tuple[str, Any]]:
    """A short container's items, or else the value itself, each with the suffix of its path."""
    if not (isinstance(value, (dict, list, tuple)) and len(value) <= _MAX_ITEMS):
        return [("", value)]
    return [(f"[{index}]", item) for index, item in enumerate(value.values() if isinstance(value, dict) else value)]

"""A policy's frozen earlier versions, for self-play."""

from collections.abc import Callable
from typing import Any

from parmod.utils.archive import copy_plain


class Pool:
    """A new version replaces the oldest. The others keep their slots, since running episodes refer to them by slot.

    With the size 0 it stays empty.
    """

    def __init__(self, size: int, every: int) -> None:
        self._size, self._every = size, every
        self.versions: list[dict[str, Any]] = []  # what replicas load, with the job's `env_steps` at the time

    def add_if_due(self, env_steps: int, read: Callable[[], dict[str, Any]]) -> None:
        added_at = [version["env_steps"] for version in self.versions]
        if not self._size or (added_at and env_steps // self._every <= max(added_at) // self._every):
            return
        slot = len(added_at) if len(added_at) < self._size else added_at.index(min(added_at))
        version = copy_plain(read()) | {"env_steps": env_steps}
        self.versions = [*self.versions[:slot], version, *self.versions[slot + 1 :]]  # workers may hold the old list

    def get_state(self) -> dict[str, Any]:
        return {"pool": self.versions} if self._size else {}

    def restore(self, versions: list[dict[str, Any]]) -> None:
        if len(versions) > self._size:
            versions = sorted(versions, key=lambda version: version["env_steps"])[len(versions) - self._size :]
        self.versions = list(versions)

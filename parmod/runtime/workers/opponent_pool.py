"""A policy's frozen earlier versions, for self-play."""

from collections.abc import Callable
from typing import Any

from parmod.utils.archive import copy_plain


class Pool:
    """A new version takes the place of the oldest, and the others keep theirs, since episodes name them by it."""

    def __init__(self, size: int, every: int) -> None:
        self._size, self._every = size, every
        self.versions: list[dict[str, Any]] = []  # what replicas load, with the job's `env_steps` at the time

    def add_if_due(self, env_steps: int, read: Callable[[], dict[str, Any]]) -> None:
        ages = [version["env_steps"] for version in self.versions]
        if ages and env_steps // self._every <= max(ages) // self._every:
            return
        place = len(ages) if len(ages) < self._size else ages.index(min(ages))
        version = copy_plain(read()) | {"env_steps": env_steps}
        self.versions = [*self.versions[:place], version, *self.versions[place + 1 :]]  # workers may hold the old list

    def restore(self, versions: list[dict[str, Any]]) -> None:
        if len(versions) > self._size:
            versions = sorted(versions, key=lambda version: version["env_steps"])[-self._size :]
        self.versions = list(versions)

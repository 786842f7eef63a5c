"""Gives each request to a back end a time limit and retries, and turns its failures into StoreError."""

import functools
from collections.abc import Callable
from typing import Any

from parmod.stores.backends import ActorBackend, FolderBackend, FsspecBackend, MemoryBackend, RedisBackend
from parmod.stores.deadlines import USUAL_SECONDS, Patience, StoreError, shared_patience, within
from parmod.stores.parameters import DataStoreParameters

_TRIES = 3
_KINDS = {"memory": MemoryBackend, "folder": FolderBackend, "actor": ActorBackend, "s3": FsspecBackend}
_KINDS |= {"redis": RedisBackend, "rediss": RedisBackend}


class GuardedBackend:
    """Every library's errors become a StoreError that names the store and shows no password."""

    def __init__(self, parameters: DataStoreParameters, seconds: float = USUAL_SECONDS) -> None:
        kind = _KINDS.get(parameters.store_type)  # of the others, some connect as they are built
        self._backend = kind(parameters) if kind else within(seconds, lambda: FsspecBackend(parameters), parameters.url)
        self._parameters, self._seconds = parameters, seconds
        self.moved_bytes = self.failures = 0

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._request, getattr(self._backend, method))

    def _request(self, method: Callable[..., Any], *arguments: Any) -> Any:
        patience = shared_patience.get() or Patience(self._seconds)
        for tries_left in reversed(range(_TRIES)):  # for a stale connection, or a server that is busy for a moment
            try:
                result = within(patience, lambda: method(*arguments), self._parameters.url)
                break
            except Exception as error:  # redis, botocore, aiohttp and Ray share no base class
                self.failures += 1
                if isinstance(error, StoreError):
                    raise
                if not tries_left:
                    cause = self._parameters.scrub(str(error) or type(error).__name__)
                    raise StoreError(f"The store {self._parameters.url} failed: {cause}") from None
        moved = sum(len(value) for value in (*arguments, result) if isinstance(value, bytes))
        patience.spend(0, moved)
        self.moved_bytes += moved
        return result

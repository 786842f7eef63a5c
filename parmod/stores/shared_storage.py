"""SharedStorage: what a learner and its free-running workers share, over any DataStore."""

import itertools
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from parmod.stores.data_store import POLICY, SETUP, TARGET, DataStore
from parmod.utils import archive
from parmod.utils.errors import StateError

_WORKER_LOGS, _EVALUATION_LOGS = "worker-logs", "evaluation-logs"


class SharedStorage:
    """The weights, counters and logs that async mode shares through a store.

    Each process makes its own over the same store. Only the learner sets weights and the start signal.
    """

    def __init__(self, store: DataStore) -> None:
        self.store = store
        self._backend = store.backend
        self._writer = secrets.token_hex(6)
        self._serials = itertools.count()
        self._counts: dict[str, int] = {}

    def set_start_signal(self, setup: Any = True) -> None:
        """`setup` is plain data that tells workers what to build."""
        self.store.save_value(SETUP, setup)
        self.store.mark_ready()

    def get_start_signal(self) -> Any:
        """The setup while a trainer is ready, and otherwise None."""
        found = self.store.load_value(SETUP) if self.store.trainer_state() == "ready" else None
        return found and found[1]

    def set_weights(self, weights: Any) -> int:
        """Publish the acting weights, and return their version."""
        return self.store.save_value(POLICY, weights)

    def get_weights(self, newer_than: int = 0) -> tuple[int, Any] | None:
        """The version and the weights, or None if there are no newer ones."""
        return self.store.load_value(POLICY, newer_than)

    def set_target_weights(self, weights: Any) -> int:
        """Like `set_weights`, for the weights that side tasks use."""
        return self.store.save_value(TARGET, weights)

    def get_target_weights(self, newer_than: int = 0) -> tuple[int, Any] | None:
        """Like `get_weights`."""
        return self.store.load_value(TARGET, newer_than)

    def incr_counter(self, amount: int = 1, name: str = "steps") -> None:
        """Each writer keeps its own total, so no back end needs an atomic add."""
        total = self._counts.get(name, 0) + int(amount)
        self._backend.put(f"counter-{quote(name, '')}/{self._writer}", str(total).encode())
        self._counts[name] = total

    def get_counter(self, name: str = "steps") -> int:
        """The sum over all writers."""
        folder = f"counter-{quote(name, '')}"
        return sum(int(self._backend.get(f"{folder}/{writer}") or 0) for writer in self._backend.names(folder))

    def set_data_worker_logs(
        self,
        episode_lengths: Iterable[float] = (),
        returns: Iterable[float] = (),
        clipped_returns: Iterable[float] = (),
        **named: Any,
    ) -> None:
        """`named` are numbers, or arrays to show as histograms."""
        episodes = {"episode_length": episode_lengths, "raw_return": returns, "clipped_return": clipped_returns}
        pairs = [(name, float(value)) for name, values in episodes.items() for value in values]
        self.push(_WORKER_LOGS, [*pairs, *named.items()])

    def set_evaluation_logs(self, logs: Mapping[str, Any]) -> None:
        """Also advances the counter "evaluations"."""
        self.push(_EVALUATION_LOGS, list(logs.items()))
        self.incr_counter(name="evaluations")

    def drain_data_worker_logs(self) -> list[tuple[str, Any]]:
        """Remove and return the workers' logs, as pairs of a name and a value."""
        return [pair for pairs in self.drain(_WORKER_LOGS) for pair in pairs]

    def drain_evaluation_logs(self) -> list[tuple[str, Any]]:
        """Remove and return the evaluators' logs, as pairs of a name and a value."""
        return [pair for pairs in self.drain(_EVALUATION_LOGS) for pair in pairs]

    # Queues of plain data. Items are ordered by their writers' clocks, which only has to be roughly right.

    def push(self, queue: str, value: Any) -> str:
        """Add a nest of plain data to a queue, and return its name there."""
        name = f"{time.time_ns():020d}-{self._writer}-{next(self._serials)}"
        self._backend.put(f"{queue}/{name}", archive.to_bytes(value))
        return name

    def waiting(self, queue: str) -> list[str]:
        """The names of a queue's items, oldest first by their writers' clocks."""
        return sorted(self._backend.names(queue))

    def peek(self, queue: str, name: str) -> Any:
        """None if the item has gone, or fails its checksum."""
        data = self._backend.get(f"{queue}/{name}")
        try:
            return None if data is None else archive.from_bytes(data)
        except StateError:
            return None

    def discard(self, queue: str, names: Iterable[str]) -> None:
        """Remove items unread."""
        for name in names:
            self._backend.delete(f"{queue}/{name}")

    def drain(self, queue: str) -> list[Any]:
        """For a queue with one reader."""
        names = self.waiting(queue)
        values = [self.peek(queue, name) for name in names]
        self.discard(queue, names)
        return [value for value in values if value is not None]

    def claim(self, queue: str) -> Any:
        """For a queue with several readers: remove and return an item that no other gets, or None."""
        for name in self.waiting(queue):
            if self._backend.create(f"{queue}-claims/{name}", b"claimed"):
                value = self.peek(queue, name)
                self.discard(queue, [name])
                self.discard(f"{queue}-claims", [name])
                if value is not None:
                    return value
        return None

"""Which workers' batches make a round of async mode, and in which of its columns."""

import math
import time
from typing import Any

import numpy as np

Item = dict[str, Any]  # a worker's batch, with that `worker`'s id, its `serial` and the `seconds` that it took
_FREE_WAIT_SECONDS, _SHARE_OF_WAITING = 1.0, 0.1
_LEAST_PATIENCE_SECONDS = 5.0
_ROUNDS_REMEMBERED = 50


class Seating:
    """A round has a seat for each of `workers` batches. Episodes go on across rounds while each worker keeps its own.

    For that they must be paced: each gives one batch to every round, and has no more waiting than will still be fresh.
    With another number of workers, or if waiting for the slowest costs too much, any batches fill a round, and are cut.
    """

    def __init__(self, seats: int, max_staleness: int, *, is_paced: bool, longest_wait: float = math.inf) -> None:
        self.is_paced, self._max_staleness, self._longest_wait = is_paced, max_staleness, longest_wait
        self._paced_rounds = max_staleness * is_paced  # after so many, no batch from before the pacing is left
        self._awaited: list[tuple[int, int] | None] = [None] * seats  # the batch that each seat's episodes go on in
        self._last_seen: dict[int, int] = {}  # the round, by worker
        self._round, self._slowest, self._wasted = 0, _LEAST_PATIENCE_SECONDS, 0.0
        self._began = time.monotonic()
        self._any_since: float | None = None
        self._enough_since: float | None = None

    def choose(self, waiting: list[Item]) -> list[Item] | None:
        """A batch for each seat from those that wait, oldest first, or None if the round must wait."""
        now, seats = time.monotonic(), len(self._awaited)
        self._any_since = self._any_since or (now if waiting else None)
        self._enough_since = self._enough_since or (now if len(waiting) >= seats else None)
        self._last_seen |= {item["worker"]: self._round for item in waiting}
        patience = min(_LEAST_PATIENCE_SECONDS + 3 * self._slowest, self._longest_wait)
        if self._any_since and now - self._any_since > patience:
            self.stop_pacing()
        by_key = {(item["worker"], item["serial"]): item for item in waiting}
        chosen = [by_key.pop(key, None) if key else None for key in self._awaited]
        others = list(by_key.values())
        if self.is_paced:  # each other worker's oldest, which for a seat that is awaited must be its own worker's
            oldest = {item["worker"]: item for item in reversed(others)}
            for seat, key in enumerate(self._awaited):
                own = oldest.pop(key[0], None) if key else None
                chosen[seat] = chosen[seat] or own
            if any(key and not item for key, item in zip(self._awaited, chosen, strict=True)):
                return None
            others = [item for item in others if oldest.get(item["worker"]) is item]
        if len(others) < chosen.count(None):
            return None
        return [item or others.pop(0) for item in chosen]

    def seat(self, chosen: list[Item]) -> tuple[np.ndarray, bool]:
        """Begins the round. Returns the seats whose last episodes break off, and whether these ones will go on."""
        keys, now = [(item["worker"], item["serial"]) for item in chosen], time.monotonic()
        is_broken = np.array([awaited not in (None, key) for awaited, key in zip(self._awaited, keys, strict=True)])
        self._round, self._slowest = self._round + 1, max(item["seconds"] for item in chosen)
        if self._round > 1:  # the first waits for the workers to start
            self._wasted += now - (self._enough_since or now)
        self._any_since = self._enough_since = None
        self._last_seen = {
            worker: seen for worker, seen in self._last_seen.items() if self._round - seen < _ROUNDS_REMEMBERED
        }
        is_affordable = self._wasted < _FREE_WAIT_SECONDS + _SHARE_OF_WAITING * (now - self._began)
        was_paced = self.is_paced
        self.is_paced = is_affordable and len(self._last_seen) == len(dict(keys)) == len(keys)
        self._paced_rounds = self._paced_rounds + 1 if was_paced and self.is_paced else 0
        goes_on = self._paced_rounds > self._max_staleness
        self._awaited = [(worker, serial + 1) if goes_on else None for worker, serial in keys]
        return is_broken, goes_on

    def stop_pacing(self) -> None:
        """For when a worker has gone."""
        self.is_paced, self._last_seen = False, {}

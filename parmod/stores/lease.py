"""A trainer's expiring lease on its job, and the markers that tell others how it is doing."""

import contextlib
import enum
import json
import logging
import secrets
import threading
import time
from typing import Any

from parmod.stores.backends import Backend
from parmod.stores.deadlines import StoreError, attempts, holding
from parmod.utils.errors import ParmodError, UsageError

logger = logging.getLogger(__name__)


class SyncFiles(enum.StrEnum):
    """The markers of a trainer's state in a store.

    Each is kept per epoch, and only the highest epoch's counts.
    """

    LOCK = "lock"
    READY = "ready"
    FINISHED = "finished"  # holds "finished", "stopped" or "failed"


class LeaseLostError(ParmodError):
    """Another trainer has taken over the job."""


def epoch_key(folder: str, epoch: int) -> str:
    return f"{folder}/{epoch:09d}"


def newest_epoch(backend: Backend, folder: str = SyncFiles.LOCK) -> int:
    return max((int(name) for name in backend.names(folder) if name.isdecimal()), default=0)


class Watcher:
    """Tells a trainer's state. Silence is timed by this machine's clock alone, since clocks may disagree."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.epoch = 0
        self.lock: dict[str, Any] = {}
        self._changed_at = time.monotonic()

    def state(self) -> str:
        """One of absent, starting, ready, finished, stopped, failed and silent."""
        try:
            self.epoch = newest_epoch(self._backend)
            lock, ready, outcome = (self._backend.get(epoch_key(marker, self.epoch)) for marker in SyncFiles)
        except StoreError:
            self._changed_at = time.monotonic()  # the trainer could not renew its lease either
            raise
        if lock is None:
            return "absent"
        if json.loads(lock) != self.lock:
            self.lock, self._changed_at = json.loads(lock), time.monotonic()
        if outcome is not None:
            return outcome.decode()
        if time.monotonic() - self._changed_at > self.lock["seconds"]:
            return "silent"
        return "starting" if ready is None else "ready"


class Lease:
    def __init__(self, backend: Backend, url: str, seconds: float) -> None:
        """Takes the next epoch, once the holder of the last has left or has been silent for its lease's length."""
        self._backend, self._url, self._seconds = backend, url, seconds
        in_use = UsageError(f"Another trainer is running on {url}. Stop it, or choose another store URL.")
        watcher = Watcher(backend)
        if watcher.state() in ("starting", "ready"):
            first = watcher.lock
            logger.info("Waiting up to %g s for the last trainer's lease to run out.", first["seconds"])
            for _ in attempts(first["seconds"] + 1):
                if watcher.state() not in ("starting", "ready"):
                    break
                if watcher.lock != first:
                    raise in_use
        self.epoch = watcher.epoch
        if not self._take_next_epoch(self._heartbeat()):
            raise in_use
        self._next_heartbeat: bytes | None = None
        self._is_ready = self._must_mark_ready = False
        self._epoch_lock = threading.RLock()  # policies and checkpoints are sent from two threads
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def _take_next_epoch(self, heartbeat: bytes) -> bool:
        key = epoch_key(SyncFiles.LOCK, self.epoch + 1)
        # A retry may meet its own write.
        is_taken = self._backend.create(key, heartbeat) or self._backend.get(key) == heartbeat
        self.epoch += is_taken
        return is_taken

    def doubt_epoch(self) -> None:
        """Makes later writes go to a new epoch, since one that was given up on may still arrive and undo them."""
        self._next_heartbeat = self._next_heartbeat or self._heartbeat()

    def leave_doubted_epoch(self) -> None:
        """Takes the new epoch that `doubt_epoch` asked for, if any."""
        with holding(self._epoch_lock, self._url):
            if self._next_heartbeat:
                if not self._take_next_epoch(self._next_heartbeat):
                    raise self._lost()
                self._next_heartbeat, self._must_mark_ready = None, self._is_ready
            if self._must_mark_ready:
                self.mark_ready()

    def _lost(self) -> LeaseLostError:
        return LeaseLostError(f"Another trainer has taken over {self._url}.")

    def _heartbeat(self) -> bytes:
        return json.dumps({"beat": secrets.token_hex(8), "seconds": self._seconds, "time": time.time()}).encode()

    def _renew(self) -> None:
        while not self._released.wait(self._seconds / 5):
            with contextlib.suppress(StoreError):
                self._backend.put(epoch_key(SyncFiles.LOCK, self.epoch), self._heartbeat())

    def check(self) -> None:
        """Raises LeaseLostError if another trainer has taken over."""
        with holding(self._epoch_lock, self._url):
            self.leave_doubted_epoch()  # this trainer may hold the next epoch already
            if newest_epoch(self._backend) > self.epoch:
                raise self._lost()

    def mark_ready(self) -> None:
        self._backend.put(epoch_key(SyncFiles.READY, self.epoch), b"ready")
        self._is_ready, self._must_mark_ready = True, False

    def stop_renewing(self, seconds: float = 0) -> None:
        """Waits up to `seconds` for a renewal that is on its way."""
        self._released.set()
        self._renewer.join(seconds)

    def release(self, outcome: str) -> None:
        self.stop_renewing()
        self._backend.put(epoch_key(SyncFiles.FINISHED, self.epoch), outcome.encode())

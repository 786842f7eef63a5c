"""The stores and the mirror that one start of a job uses, and the uploads to them in the background."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.backup_targets import BackupTarget, MirrorCopy, Record, StoreCopy, job_in
from parmod.runtime.checkpoints.format import Checkpoint, Checkpoints
from parmod.runtime.config.job_config import JobConfig
from parmod.stores import DataStore, LeaseLostError, StoreError
from parmod.stores.deadlines import POLL_SECONDS, USUAL_SECONDS, Patience, through_outages
from parmod.stores.mirror import Mirror
from parmod.utils.errors import ParmodError, UsageError

logger = logging.getLogger(__name__)
_ONLY_HERE = "The last checkpoint is only on this disk. Resume the job to upload it."


class NotUploadedError(ParmodError):
    """The last checkpoint is whole, but has not reached the store or the mirror."""


class Uploader:
    """Sends the newest request to a target, trying again through outages. Older requests are skipped."""

    def __init__(self, target: BackupTarget) -> None:
        self._target = target
        self.changed = threading.Condition()  # held while pruning, so that no upload starts meanwhile
        self._next: tuple[Sequence[Checkpoint], Record] | None = None
        self._current: Sequence[Checkpoint] = ()
        self._error: Exception | None = None
        self._is_closed = False
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def rounds_in_use(self) -> list[int]:
        return [checkpoint.round for checkpoint in self._current]

    def request(self, checkpoints: Sequence[Checkpoint], record: Record) -> None:
        with self.changed:
            self._raise_if_fatal()
            self._next = checkpoints, dict(record)
            self.changed.notify_all()

    def _raise_if_fatal(self) -> None:
        if self._error and not isinstance(self._error, StoreError):
            raise self._error

    def _work(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._next or self._is_closed)
                if self._is_closed or not self._next:
                    return
                request, self._current = self._next, self._next[0]
                self._next = None
            error = None
            try:
                self._target.push(*request)
            except Exception as caught:
                error = caught
            with self.changed:
                if isinstance(error, StoreError):
                    if not (self._error or self._is_closed):
                        logger.warning("%s. Training goes on, and the upload is tried again.", str(error).rstrip("."))
                    self._next = self._next or request
                self._error, self._current = error, ()
                self.changed.notify_all()
                if error:
                    self.changed.wait_for(lambda: self._is_closed, 1.0)

    def flush(self, patience: Patience) -> None:
        """Wait for the last request. A mirror has its own time limit, so only its failures try the patience."""
        sent = self._target.sent_bytes
        with self.changed:
            while not self.changed.wait_for(self._is_done, POLL_SECONDS):
                before, sent = sent, self._target.sent_bytes
                if sent is not None or (self._error and not self._current):
                    patience.spend(POLL_SECONDS, (sent or 0) - (before or 0))
                if patience.left <= 0:
                    cause = self._error or f"The upload was too slow, or got no answer, for {patience.seconds():.3g} s."
                    self._is_closed = True
                    raise NotUploadedError(f"{_ONLY_HERE} {cause}")
            self._raise_if_fatal()

    @property
    def is_behind(self) -> bool:
        return not self._is_done()

    def _is_done(self) -> bool:
        return not (self._current or self._next)

    def close(self, seconds: float) -> None:
        with self.changed:
            if not (self._is_closed or self.changed.wait_for(self._is_done, seconds)):
                logger.warning("%s", _ONLY_HERE)
            self._is_closed = True
            self.changed.notify_all()


class Backups:
    def __init__(self, jobdir: Path, mirror: Mirror | None, is_stopping: Callable[[], Any] = bool) -> None:
        self._jobdir, self._is_stopping = jobdir, is_stopping
        self._mirror = mirror and MirrorCopy(mirror, jobdir)
        self.store: DataStore | None = None
        self.policy_store: DataStore | None = None
        self._uploaders: list[Uploader] = []
        self._timeout = self._grace_seconds = USUAL_SECONDS

    def store_seconds(self) -> float:
        """How long a wait may take. A stop has up to three: for the round, the upload and the lease."""
        return min(self._timeout, self._grace_seconds / 4) if self._is_stopping() else self._timeout

    def pull_mirror(self, may_take: Callable[[Record], bool]) -> Record | None:
        return self._mirror.pull(may_take) if self._mirror else None

    @property
    def is_mirror_ahead(self) -> bool:
        """After a pull, whether it is further on and was not taken."""
        return bool(self._mirror and self._mirror.is_ahead)

    def look_at_store(self, url: str, timeout: float) -> Any:
        """Prove that the store works, before anything slow. Returns what it says about the job that it holds."""
        store = DataStore(url, timeout=timeout)
        store.deploy()
        about = store.first_contact(lambda: job_in(store))
        if policy := store.first_contact(store.eviction_policy):
            danger = (
                f"The Redis at {store.url} has maxmemory-policy {policy}, so when it is full it may drop this run, "
                "with all of its checkpoints. Set the policy to noeviction"
            )
            if about is None:
                raise UsageError(f"{danger}, or use it only as an async job's policy_store.")
            logger.warning("%s.", danger)  # the job is there already, and must be able to come out
        return about

    def open(self, config: JobConfig) -> None:
        """Take the leases, and fetch what the folder lacks."""
        self._timeout, self._grace_seconds = config.store_timeout, config.grace_seconds
        with Patience(self.store_seconds).for_all_requests():
            self._uploaders = list(map(Uploader, self._opened_targets(config)))

    def _opened_targets(self, config: JobConfig) -> list[BackupTarget]:
        times = {"lease_seconds": config.lease_seconds, "timeout": config.store_timeout}
        copies: list[BackupTarget] = [self._mirror] if self._mirror else []
        if config.mode == "async" and config.policy_store not in (None, config.store):
            self.policy_store = DataStore(str(config.policy_store), **times)
            self.policy_store.deploy()
            self.policy_store.acquire()
        if config.store:
            self.store = DataStore(config.store, **times)
            self.store.acquire()
            copy = StoreCopy(self.store, self._jobdir)
            copy.pull()
            copies.append(copy)
        return copies

    def prune_and_upload(self, checkpoints: Checkpoints, keep: int, record: Record) -> None:
        with contextlib.ExitStack() as locks:
            for uploader in self._uploaders:
                locks.enter_context(uploader.changed)
            kept = checkpoints.prune(
                keep, [number for uploader in self._uploaders for number in uploader.rounds_in_use]
            )
            for uploader in self._uploaders:
                uploader.request(kept, record)

    def finish_uploads(self, checkpoints: Checkpoints, keep: int, record: Record) -> None:
        if self._uploaders:
            self.prune_and_upload(checkpoints, keep, record)
            for uploader in self._uploaders:
                uploader.flush(Patience(self.store_seconds))
            checkpoints.prune(keep)

    def stop_uploads(self) -> None:
        while self._uploaders:
            self._uploaders.pop().close(min(1, self.store_seconds() / 4))

    def close(self, status: str) -> None:
        is_down = any(uploader.is_behind for uploader in self._uploaders)
        seconds = min(0.5 if is_down else 5, self._timeout / 4, self.store_seconds())
        self.stop_uploads()
        for store in (self.store, self.policy_store):
            if store and store.lease:
                try:
                    through_outages(_ending(store, status), seconds)
                except (StoreError, LeaseLostError) as error:
                    store.lease.stop_renewing()
                    logger.warning("The lease will run out by itself. %s", error)


def _ending(store: DataStore, status: str) -> Callable[[], Any]:
    return lambda: store.end_of_policies(status)

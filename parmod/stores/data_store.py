"""DataStore: the protocol that all back ends share."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parmod.stores.bundles import BLOB_BYTES, BlobGoneError, Bundle, pieces_of
from parmod.stores.deadlines import FIRST_CONTACT_SECONDS, USUAL_SECONDS, Patience, StoreError, attempts
from parmod.stores.guard import GuardedBackend
from parmod.stores.lease import Lease, Watcher
from parmod.stores.parameters import DataStoreParameters
from parmod.system import files
from parmod.utils import archive
from parmod.utils.errors import ParmodError, UsageError

_READ_SECONDS = 60.0
FILES, POLICY, TARGET, SETUP = _BUNDLES = ("files", "policy", "target", "setup")


class DataStore:
    """One job's place in a folder, S3, Redis, memory (memory://NAME) or a Ray actor (actor://NAME).

    Any number of readers may use it. The first write takes the job's lease, which makes this object its trainer.
    A request that takes over `timeout` seconds raises a StoreError.
    """

    def __init__(
        self,
        where: str | os.PathLike | DataStoreParameters,
        *,
        lease_seconds: float = 20.0,
        timeout: float = USUAL_SECONDS,
    ) -> None:
        self.parameters = where if isinstance(where, DataStoreParameters) else DataStoreParameters.from_url(where)
        self.url = self.parameters.url
        self.backend: Any = GuardedBackend(self.parameters, timeout)
        self.lease: Lease | None = None
        self.policy_version = 0  # of the last policy that was saved or loaded
        self._lease_seconds, self._timeout = lease_seconds, timeout
        self._first_patience = Patience(min(FIRST_CONTACT_SECONDS, timeout))
        self._bundles = {name: Bundle(self.backend, name) for name in _BUNDLES}
        self._watcher = Watcher(self.backend)
        self._folder: Path | None = None
        self._is_ready = False

    def deploy(self) -> None:
        """Prepare the job's place, and prove that it takes writes and can refuse a second one."""

        def probe() -> bool:
            key = f"probe/{secrets.token_hex(8)}"
            is_exclusive = self.backend.create(key, b"first") and not self.backend.create(key, b"second")
            is_exclusive &= self.backend.get(key) == b"first"
            self.backend.delete(key)
            return is_exclusive

        if not self.first_contact(probe):
            raise UsageError(f"{self.url} cannot serve as a store: it has no exclusive create, which leases need.")

    def first_contact(self, call: Callable[[], Any]) -> Any:
        """Run `call`, and treat a failure as bad input: it is most likely the URL or the credentials."""
        try:
            with self._first_patience.for_all_requests(), self._first_patience.renewed_if_quick():
                return call()
        except StoreError as error:
            is_s3 = self.parameters.store_type == "s3"
            parts = "the address, the credentials and the bucket" if is_s3 else "the address and any password"
            raise UsageError(f"{str(error).rstrip('.')}. Check {parts}.") from None

    def undeploy(self) -> None:
        """Remove this job's data, and nothing else."""
        if self.lease:
            self.lease.stop_renewing(self._timeout)
        self.backend.delete("")
        self.lease, self._is_ready, self.policy_version = None, False, 0
        self._bundles = {name: Bundle(self.backend, name) for name in _BUNDLES}

    def get_info(self) -> dict[str, Any]:
        """`state` is absent, starting, ready, finished, stopped, failed or silent.

        It reads the store once, so it judges silence by the trainer's clock. `trainer_state` compares no clocks.
        """
        state, lock = self.trainer_state(), self._watcher.lock
        if state in ("starting", "ready") and time.time() - lock["time"] > lock["seconds"]:
            state = "silent"
        kinds = {"store_type": self.parameters.store_type, "orchestrator_type": self.parameters.orchestrator_type}
        versions = {"epoch": self._watcher.epoch, "policy_version": self.newest_version(POLICY)}
        return {"url": self.url, "state": state} | kinds | versions

    def trainer_state(self) -> str:
        """The trainer is silent once calls have seen no renewal for the length of its lease."""
        return self._watcher.state()

    def acquire(self) -> Lease:
        """Become the job's trainer. Refuses a live job, and waits out the lease of a killed one."""
        if self.lease is None:
            lease = Lease(self.backend, self.url, self._lease_seconds)
            try:
                for bundle in self._bundles.values():
                    bundle.take_over(lease)
            except BaseException:
                lease.stop_renewing()
                raise
            self.lease = lease
        self.lease.leave_doubted_epoch()
        return self.lease

    def eviction_policy(self) -> str | None:
        """The policy of a Redis server that drops whole jobs when it is full, or None."""
        return self.backend.eviction_policy() if self.parameters.store_type in ("redis", "rediss") else None

    def mark_ready(self) -> None:
        if not self._is_ready:
            self.acquire().mark_ready()
            self._is_ready = True

    def end_of_policies(self, outcome: str = "finished") -> None:
        """Tell readers that nothing more will come, and give up the lease."""
        self.acquire().release(outcome)
        self.lease, self._is_ready = None, False

    def save_policy(self, policy: Any) -> int:
        """Publish any nest of arrays, numbers and strings. Returns its version."""
        self.policy_version = self.save_value(POLICY, policy)
        self.mark_ready()
        return self.policy_version

    def load_policy(self, timeout: float = 60.0) -> Any:
        """The newest policy, once there is one that this object has not loaded.

        Returns None if the trainer has ended well without another. Raises if it has failed or gone silent.
        """
        for _ in attempts(timeout):
            state = self.trainer_state()  # first, so that a last policy is not missed
            if found := self.load_value(POLICY, self.policy_version):
                self.policy_version, policy = found
                return policy
            if state in ("finished", "stopped"):
                return None
            if state in ("failed", "silent"):
                raise ParmodError(f"The trainer of {self.url} has {'failed' if state == 'failed' else 'gone silent'}.")
        raise TimeoutError(f"No new policy reached {self.url} within {timeout:g} s.")

    def save_value(self, name: str, value: Any) -> int:
        self.acquire()
        bundle = self._bundles[name]
        return bundle.commit({"value": bundle.write(pieces_of(archive.to_bytes(value)))}, spare_previous=True)

    def newest_version(self, name: str) -> int:
        return (self._bundles[name].pointer() or {"version": 0})["version"]

    def load_value(self, name: str, newer_than: int = 0) -> tuple[int, Any] | None:
        """The version and the value, or None if there is no newer one."""
        bundle = self._bundles[name]

        def read(pointer: dict[str, Any]) -> tuple[int, Any] | None:
            if pointer["version"] <= newer_than:
                return None
            return pointer["version"], archive.from_bytes(b"".join(bundle.read(pointer["files"]["value"])))

        return self._read_newest(bundle, read)

    def _read_newest(self, bundle: Bundle, read: Callable[[dict[str, Any]], Any]) -> Any:
        pointer = bundle.pointer()
        for _ in attempts(_READ_SECONDS, longest_pause=0.01):
            try:
                return pointer and read(pointer)
            except BlobGoneError:
                previous, pointer = pointer, bundle.pointer()
                if pointer == previous:
                    raise
        raise TimeoutError(f"{self.url} changes faster than it can be read.")

    def setup_checkpoint_dir(self, folder: str | os.PathLike) -> None:
        """Name the local folder that `save_to_store` and `load_from_store` work on."""
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)

    def _local(self, name: str = "") -> Path:
        if self._folder is None:
            raise UsageError("Call setup_checkpoint_dir(folder) first.")
        return files.inside(self._folder, name) if name else self._folder

    def save_to_store(self, checksums: Mapping[str, str | None] | None = None, about: Any = None) -> None:
        """Make the store hold the folder's files, sending only what it lacks, and drop all others.

        `checksums` picks some files. One whose SHA-256 is given is not read if the store has it, and is left out if
        it no longer matches, so that damage does not spread. `about` is JSON that `about_files` returns.
        """
        self.acquire()
        bundle, entries = self._bundles[FILES], {}
        if checksums is None:
            paths = [path for path in self._local().rglob("*") if path.is_file()]
            checksums = dict.fromkeys(path.relative_to(self._local()).as_posix() for path in paths)
        for name, checksum in checksums.items():
            entry = bundle.committed["files"].get(name)
            if not (entry and entry["sha256"] == checksum) and self._local(name).exists():
                entry = bundle.write(files.read_chunks(self._local(name), BLOB_BYTES))
            if entry and checksum in (None, entry["sha256"]):
                entries[name] = entry
        if not self._local().is_dir():  # or the store would lose the files that could not be read
            raise ParmodError(f"{self._local()} has been moved or deleted, so {self.url} keeps what it had.")
        bundle.commit(entries, about)

    def about_files(self) -> Any:
        return (self._bundles[FILES].pointer() or {}).get("about")

    def load_from_store(self, wanted: Callable[[str], bool] = lambda name: True) -> list[str]:
        """Fetch the wanted files that the folder lacks, or that differ. Returns those that the store has lost."""
        bundle = self._bundles[FILES]

        def read(pointer: dict[str, Any]) -> list[str]:
            paths, lost = {name: self._local(name) for name in pointer["files"]}, []  # all are checked first
            for name, entry in pointer["files"].items():
                if not wanted(name) or (paths[name].is_file() and files.sha256_of(paths[name]) == entry["sha256"]):
                    continue
                try:
                    with files.atomic_file(paths[name]) as file:
                        file.writelines(bundle.read(entry))
                except BlobGoneError:
                    if bundle.pointer() != pointer:
                        raise
                    bundle.forget(name)
                    lost.append(name)
            return lost

        return self._read_newest(bundle, read) or []

"""A bundle is a set of files that readers see whole: checksummed blobs, and one pointer that is written last.

Pointers and blobs carry their writer's epoch. So a trainer that has lost its lease writes where no reader looks,
and can never delete a blob of its successor's. Nor can a request that arrives after it was given up on.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from parmod.stores.deadlines import StoreError
from parmod.stores.guard import GuardedBackend
from parmod.stores.lease import Lease, epoch_key, newest_epoch
from parmod.utils.errors import ParmodError

BLOB_BYTES = 4 << 20
Entry = dict[str, Any]  # size, sha256, and the names of its blobs


class BlobGoneError(ParmodError):
    """A blob is missing or damaged. If the pointer has moved on since, it was merely pruned."""


class Bundle:
    def __init__(self, backend: GuardedBackend, name: str) -> None:
        self._backend = backend
        self._pointers, self._blobs = f"{name}-pointer", f"{name}-blobs"
        self._lease: Lease | None = None
        self.committed: dict[str, Any] = {"version": 0, "files": {}}
        self._stored: dict[str, str] = {}  # blob names by SHA-256

    def pointer(self) -> dict[str, Any] | None:
        data = self._backend.get(epoch_key(self._pointers, newest_epoch(self._backend, self._pointers)))
        try:
            pointer = None if data is None else dict(json.loads(data))
        except (TypeError, ValueError) as error:
            raise ParmodError(f"The store's {self._pointers} is damaged: {error}") from error
        if pointer and pointer.get("format", 1) > 1:
            raise ParmodError(
                f"The store has format {pointer['format']}, and this parmod reads up to 1. Upgrade parmod."
            )
        return pointer if pointer and pointer["version"] else None

    def read(self, entry: Entry) -> Iterator[bytes]:
        for name in entry["blobs"]:
            data = self._backend.get(f"{self._blobs}/{name}")
            if data is None or hashlib.sha256(data).hexdigest() != name.partition("-")[2]:
                raise BlobGoneError(f"The store's blob {name} is missing or damaged.")
            yield data

    def take_over(self, lease: Lease) -> None:
        """Carry the pointer into the new epoch, so that nothing an older one commits from now on is seen."""
        self.committed = self.pointer() or self.committed
        self._lease, self._stored = lease, self._blobs_in_use()
        with self._must_not_arrive_late():
            self._backend.put(epoch_key(self._pointers, lease.epoch), json.dumps(self.committed).encode())

    def _blobs_in_use(self) -> dict[str, str]:
        return {name.partition("-")[2]: name for entry in self.committed["files"].values() for name in entry["blobs"]}

    def forget(self, file: str) -> None:
        """Makes the next write send a file again, since its copy in the store is damaged."""
        for name in self.committed["files"].pop(file, {"blobs": ()})["blobs"]:
            self._stored.pop(name.partition("-")[2], None)

    def write(self, pieces: Iterable[bytes]) -> Entry:
        """Send the pieces that the store lacks. No reader sees them before `commit`."""
        assert self._lease is not None
        file_hash, size, blobs = hashlib.sha256(), 0, []
        for piece in pieces:
            file_hash.update(piece)
            size += len(piece)
            checksum = hashlib.sha256(piece).hexdigest()
            if checksum not in self._stored:
                self._backend.put(f"{self._blobs}/{self._lease.epoch}-{checksum}", piece)
                self._stored[checksum] = f"{self._lease.epoch}-{checksum}"
            blobs.append(self._stored[checksum])
        return {"size": size, "sha256": file_hash.hexdigest(), "blobs": blobs}

    def commit(self, files: dict[str, Entry], about: Any = None, *, spare_previous: bool = False) -> int:
        """Publishes the files, and prunes unused blobs. `spare_previous` keeps those of readers that are still busy."""
        assert self._lease is not None
        spared = self._blobs_in_use() if spare_previous else {}
        present = set(self._backend.names(self._blobs))
        if lost := [file for file, entry in files.items() if not present.issuperset(entry["blobs"])]:
            # The server came back from an older snapshot, say. The caller's next try sends them again.
            self._stored = {checksum: name for checksum, name in self._stored.items() if name in present}
            for file in lost:
                self.committed["files"].pop(file, None)
            raise StoreError(f"The store has lost {len(lost)} files that it had been sent.")
        pointer = {"format": 1, "version": self.committed["version"] + 1, "files": files, "about": about}
        with self._must_not_arrive_late():
            self._backend.put(epoch_key(self._pointers, self._lease.epoch), json.dumps(pointer).encode())
        self.committed = pointer
        self._stored = self._blobs_in_use()
        unused = present - {*self._stored.values(), *spared.values()}
        # Checked after the put and the listing: any later trainer starts from this pointer, and needs none of them.
        self._lease.check()
        for name in unused:
            with self._must_not_arrive_late():
                self._backend.delete(f"{self._blobs}/{name}")
        return pointer["version"]

    @contextlib.contextmanager
    def _must_not_arrive_late(self) -> Iterator[None]:
        """Surrounds a write that would do harm if it arrived late. If it fails, later writes go to a new epoch."""
        assert self._lease is not None
        failures = self._backend.failures
        try:
            yield
        finally:
            if self._backend.failures > failures:  # also where a second try got through
                self._lease.doubt_epoch()


def pieces_of(data: bytes) -> Iterator[bytes]:
    return (data[start : start + BLOB_BYTES] for start in range(0, len(data), BLOB_BYTES))

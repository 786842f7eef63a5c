"""A module's buffers in a checkpoint: shared segments for parmod's own, and a folder of files for a user's."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parmod.buffers import ReplayBuffer, hdf5
from parmod.runtime.checkpoints.format import SEGMENTS, Checkpoint, Piece
from parmod.system import files
from parmod.system.temporary import scratch_prefix
from parmod.utils import archive
from parmod.utils.errors import StateError


def is_plain_replay(buffer: Any) -> bool:
    """Whether it saves as ReplayBuffer does, so that its segments hold all of its state."""
    return getattr(type(buffer), "save", None) is ReplayBuffer.save


class BufferFiles:
    def __init__(self, scope: str, buffers: dict[str, Any]) -> None:
        self._scope, self._buffers = scope, buffers
        self._index_name = f"{scope}.buffers.npz"
        self.digests: dict[str, str] = {}

    def save(self, known_segments: set[str]) -> Iterator[Piece]:
        index: dict[str, Any] = {}
        for number, (path, buffer) in enumerate(self._buffers.items()):
            if getattr(buffer, "_holds_dataset", False):
                index[path] = {"draws": buffer.header() | {"ring": {}}}
                self.digests[path] = archive.digest(index[path])
            elif is_plain_replay(buffer):
                index[path] = yield from self._save_segments(path, buffer, known_segments)
            else:
                index[path] = yield from self._save_folder(path, buffer, f"{self._scope}.buffers/{number}")
        data = archive.to_bytes(index) if index else b""
        for start in range(0, len(data), files.CHUNK_BYTES):
            yield Piece(self._index_name, data[start : start + files.CHUNK_BYTES])

    def _save_segments(self, path: str, buffer: Any, known: set[str]) -> Any:
        segments = buffer.segments()
        for segment in segments.values():
            if segment.receipt is not None and segment.receipt["file"] in known:
                yield Piece(segment.receipt["file"], None, is_segment=True)
                continue
            arrays = segment.read()
            data = hdf5.to_bytes(arrays)
            # The job's digest uses the arrays' hash, which no library version can change.
            segment.receipt = {"file": hashlib.sha256(data).hexdigest() + ".h5", "content": archive.digest(arrays)}
            yield Piece(segment.receipt["file"], data, is_segment=True)
        state, receipts = buffer.header(), {name: segment.receipt for name, segment in segments.items()}
        self.digests[path] = archive.digest([state, [receipt["content"] for receipt in receipts.values()]])
        return {"header": state, "segments": receipts}

    def _save_folder(self, path: str, buffer: Any, folder: str) -> Any:
        contents = hashlib.sha256()
        with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as scratch:
            with files.naming_failures(Path(scratch)):
                buffer.save(str(Path(scratch, "buffer")))
            for file in sorted(file for file in Path(scratch).rglob("*") if file.is_file()):
                for chunk in files.read_chunks(file):
                    contents.update(chunk)
                    yield Piece(f"{folder}/{file.relative_to(scratch).as_posix()}", chunk)
        self.digests[path] = contents.hexdigest()
        return {"folder": folder}

    def restore(self, jobdir: Path, checkpoint: str, lost_segments: set[str]) -> None:
        index_file = jobdir / checkpoint / self._index_name
        index = archive.read(index_file) if index_file.exists() else {}
        if len(index) != len(self._buffers):
            raise StateError(
                f"The checkpoint holds the buffers {list(index)} for {self._scope}, but the module has "
                f"{list(self._buffers)}. Create every buffer in __init__."
            )
        # A renamed attribute keeps its place in the order.
        in_order = [index[path] for path in self._buffers] if set(index) == set(self._buffers) else index.values()
        for buffer, saved in zip(self._buffers.values(), in_order, strict=True):
            if ("draws" in saved) != getattr(buffer, "_holds_dataset", False):
                raise StateError(f"{self._scope} does not keep the dataset in the buffers that it did. Start afresh.")
            if "draws" in saved:
                buffer._load_draws(saved["draws"])
            elif "folder" in saved:
                buffer.restore(str(files.inside(jobdir / checkpoint, saved["folder"]) / "buffer"))
            else:
                buffer.load(saved["header"], _read_segments(jobdir / SEGMENTS, saved["segments"], lost_segments))


def read_replay(checkpoint: Checkpoint, scope: str) -> list[ReplayBuffer]:
    """A module's plain buffers that hold steps of their own, without the module."""
    index_file, buffers = checkpoint.folder / f"{scope}.buffers.npz", []
    index = archive.read(index_file) if index_file.exists() else {}
    for saved in index.values():
        if ring := saved.get("header", {}).get("ring"):
            buffers.append(ReplayBuffer(ring["capacity"]))
            segments = _read_segments(checkpoint.folder.parent.parent / SEGMENTS, saved["segments"], set())
            buffers[-1].load(saved["header"], segments)
    return buffers


def _read_segments(folder: Path, receipts: dict[str, Any], lost: set[str]) -> Iterator[tuple[str, Any, Any]]:
    for name, receipt in receipts.items():
        yield name, None if receipt["file"] in lost else hdf5.read(files.inside(folder, receipt["file"])), receipt

"""Writes that survive a crash, and checksums."""

import errno
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from parmod.system.temporary import remove_abandoned, temporary_name
from parmod.utils.errors import ParmodError

CHUNK_BYTES = 16 << 20
GONE = (errno.ENOENT, errno.ESTALE)  # the second is for an open file that another NFS client has deleted
_tidy_once = functools.lru_cache(1024)(remove_abandoned)  # a folder may be large, and written to often


class WriteError(ParmodError, OSError):
    """A write that failed, with its path."""


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """ENOSPC and EIO carry no file name, so add it."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"Could not write {path}: {error.strerror or error}") from error


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there. On NFS, an open file stays, hidden, until it is closed."""

    def ignore_if_gone(error: Any) -> None:
        if error.errno not in (*GONE, errno.EBUSY, errno.ENOTEMPTY):
            raise error

    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, onerror=lambda _function, _name, raised: ignore_if_gone(raised[1]))
        else:
            path.unlink()
    except OSError as error:
        ignore_if_gone(error)


def make_folders(folder: Path, below: Path) -> None:
    """Make the folders between `below` and `folder`, but never `below`, which may have been moved."""
    for inner in reversed([folder, *folder.parents][: len(folder.relative_to(below).parts)]):
        inner.mkdir(exist_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path, below: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` whole, or not at all. Its folders are made, or those `below` one."""
    temporary = temporary_name(path)
    with naming_failures(path):
        try:
            make_folders(path.parent, below) if below else path.parent.mkdir(parents=True, exist_ok=True)
            _tidy_once(path.parent)
            yield temporary
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
            sync_folder(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path, below: Path | None = None) -> Iterator[BinaryIO]:
    with atomic_path(path, below) as temporary, temporary.open("wb") as file:
        yield file


def json_text(value: Any, **options: Any) -> str:
    """Strict JSON, with null for NaN and infinity."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), **options)


def write_json(path: Path, value: Any, below: Path | None = None) -> None:
    with atomic_file(path, below) as file:
        file.write(json_text(value, indent=1).encode() + b"\n")


def read_chunks(path: Path, size: int = CHUNK_BYTES) -> Iterator[bytes]:
    """The file in bounded pieces; an empty file is one empty piece."""
    with path.open("rb") as file:
        yield file.read(size)
        yield from iter(lambda: file.read(size), b"")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def inside(folder: Path, name: str) -> Path:
    """Join a name that came from a manifest or a store, refusing any that could leave `folder`."""
    relative = PurePosixPath(name)
    if not relative.parts or relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise ParmodError(f"Refusing the file name {name!r}: it points outside {folder}.")
    return folder / relative

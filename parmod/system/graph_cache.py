"""The user's cache of compiled graphs. Its entries are machine code, so only the user's intact files are read."""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import sys
from pathlib import Path

from parmod.system import libraries, machine
from parmod.system.temporary import remove_abandoned, temporary_name

logger = logging.getLogger(__name__)
MAX_BYTES = 256 << 20
_SUFFIX = ".graph"
_DIGEST_BYTES = 32


def read(key: str) -> bytes | None:
    """The entry, or None if it is absent, damaged, or was written by another user or for another machine."""
    with contextlib.suppress(OSError):
        if (path := _path_of(key)) and path.is_file():
            with path.open("rb") as file:
                is_private = _is_private(os.fstat(file.fileno()))
                digest, data = file.read(_DIGEST_BYTES), file.read()
            if is_private and digest == _digest(path, data):
                with contextlib.suppress(OSError):  # a cache may be read-only
                    os.utime(path)
                return data
    return None


def write(key: str, data: bytes) -> None:
    """Add an entry, and evict the least recently used beyond `MAX_BYTES`."""
    if not (path := _path_of(key)):
        return
    temporary = temporary_name(path)
    try:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(_digest(path, data) + data)
        temporary.replace(path)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
    with contextlib.suppress(OSError):  # another process may be tidying too
        temporary.unlink(missing_ok=True)
        _trim(path.parent)


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        if path := _path_of(key):
            path.unlink()


def _path_of(key: str) -> Path | None:
    if libraries.is_cache_off():
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "parmod")
    folder = Path(os.path.expanduser(os.environ.get(libraries.CACHE) or default))  # noqa: PTH111 (Path's raises without a home)
    if not folder.is_absolute():
        _warn_once(folder, "it is not an absolute path")
        return None
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        _warn_once(folder, error.strerror)
        return None
    return folder / (hashlib.sha256(f"{_fingerprint()} {key}".encode()).hexdigest() + _SUFFIX)


def _fingerprint() -> str:
    options = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_XLA_FLAGS")]
    # Asked directly, because TensorFlow is installed under several names.
    options += [getattr(sys.modules.get("tensorflow"), name, None) for name in ("__version__", "__git_version__")]
    return repr([machine.describe_machine(), machine.cpu_features(), sys.version, options])


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trim(folder: Path) -> None:
    remove_abandoned(folder)
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 64 + _SUFFIX)]
    room = MAX_BYTES
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (room := room - status.st_size) < 0:
            path.unlink()


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    level = logging.WARNING if os.environ.get(libraries.CACHE) else logging.DEBUG
    logger.log(level, "Compiled graphs cannot be kept in %s (%s), so each start compiles them again.", folder, reason)

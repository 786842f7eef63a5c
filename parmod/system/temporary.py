"""Temporary files carry their process in their name, so that a later one can remove those of a killed one."""

import atexit
import contextlib
import functools
import hashlib
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
from pathlib import Path

TEMPORARY = ".tmp-"
_OWNED = re.compile(r"(?:\.tmp|parmod)-([0-9a-f]{12})\.(\d{1,9})-")
_BESIDE_A_TARGET = re.compile(r"\.tmp-[0-9a-f]{12}[.-]")  # also without a process, as the first release named them
_LONGEST_WRITE_SECONDS = 24 * 3600


@functools.cache
def _system() -> str:
    """Names where this process's id means something: one boot of one machine, and one container on it."""
    boot, container = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    marks = socket.gethostname(), boot.exists() and boot.read_text(), container.exists() and container.stat().st_ino
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def temporary_name(path: Path) -> Path:
    """A new name beside `path`, with its suffix."""
    return path.with_name(f"{TEMPORARY}{_system()}.{os.getpid()}-{secrets.token_hex(6)}-{path.name[:100]}")


def scratch_prefix() -> str:
    """The prefix for a new folder in the system's temporary one."""
    return f"parmod-{_system()}.{os.getpid()}-"


def remove_abandoned(folder: Path) -> None:
    """Remove what dead processes left in `folder`. Another system's files must be a day old, and beside a target."""
    for path in folder.glob("*-*"):
        with contextlib.suppress(OSError):  # another user's, or another process was first
            if _is_abandoned(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_abandoned_scratch() -> None:
    remove_abandoned(Path(tempfile.gettempdir()))


def _is_abandoned(path: Path) -> bool:
    owner = _OWNED.match(path.name)
    if not (owner and owner[1] == _system()):
        return bool(_BESIDE_A_TARGET.match(path.name)) and time.time() - path.lstat().st_mtime > _LONGEST_WRITE_SECONDS
    try:
        os.kill(int(owner[2]), 0)
    except ProcessLookupError:
        return True
    return False


@functools.cache
def _scratch_of(process: int) -> str:
    folder = tempfile.mkdtemp(prefix=scratch_prefix())

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # a forked child inherits this handler
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def process_scratch() -> str:
    """A folder that lasts as long as this process."""
    Path(folder := _scratch_of(os.getpid())).mkdir(0o700, exist_ok=True)  # a system may clean its /tmp meanwhile
    return folder

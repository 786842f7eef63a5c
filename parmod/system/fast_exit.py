"""Spares Python's last garbage collections, which take a second or two once TensorFlow is loaded."""

import contextlib
import gc
import io
import itertools
import socket
import subprocess
import sys
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, ModuleType
from typing import Any

from parmod.system.sources import is_users

_HARMLESS = {"tensorflow", "keras", "parmod"}  # with no file open, their finalisers only free memory
_HARMLESS |= {"redis", "aiobotocore", "aiohttp", "asyncio", "_asyncio"}  # and the stores' only close connections


def skip_needless_collections() -> None:
    """An `atexit` handler that freezes the heap, unless a collection might flush a file or run an unknown finaliser."""
    if "tensorflow" not in sys.modules:
        return
    objects = gc.get_objects()
    types = list(map(type, objects))
    doubtful = {kind for kind in set(types) if hasattr(kind, "__del__") and not _is_harmless(kind.__module__)}
    unfinalised = list(filter(_may_matter, itertools.compress(objects, map(doubtful.__contains__, types))))
    # With TensorFlow loaded, a script's globals end up in a cycle, where a file may be closed before its buffer.
    for file in [value for value in unfinalised if isinstance(value, io.IOBase)]:
        with contextlib.suppress(OSError, ValueError):  # its finaliser will try again
            file.flush()
    reports_leaks = "ale_py" in sys.modules  # its bindings print each object that is left
    if not (unfinalised or reports_leaks or _is_writing_a_file()):
        gc.freeze()


def _is_writing_a_file() -> bool:
    """Whether a file descriptor is open for writing, since native writers such as tf.summary's buffer data too."""
    import psutil

    try:
        return any(file.fd > 2 and getattr(file, "mode", "w") != "r" for file in psutil.Process().open_files())
    except psutil.Error:
        return True


def _is_harmless(module: Any) -> bool:
    return str(module).partition(".")[0] in _HARMLESS


def _may_matter(value: Any) -> bool:
    if isinstance(value, GeneratorType):  # libraries leave many behind, as counters and the like
        return value.gi_suspended and _runs_users_code(value.gi_frame)
    if isinstance(value, (CoroutineType, AsyncGeneratorType)):
        return _runs_users_code(value.cr_frame if isinstance(value, CoroutineType) else value.ag_frame)
    if type(value) in (io.BufferedReader, io.FileIO, socket.socket, subprocess.Popen):  # none buffers any output
        return False
    if type(value) in (io.TextIOWrapper, io.BufferedWriter):
        standard = [file for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__) for file in _layers(stream)]
        return _is_open(value) and not any(value is file for file in standard)
    return type(value) not in (io.BytesIO, io.StringIO) and not (isinstance(value, io.IOBase) and not _is_open(value))


def _runs_users_code(frame: FrameType | None) -> bool:
    return bool(frame and is_users(ModuleType(str(frame.f_globals.get("__name__")))))


def _layers(stream: Any) -> list[Any]:
    return [stream, getattr(stream, "buffer", None)]


def _is_open(file: Any) -> bool:
    try:
        return not file.closed
    except ValueError:  # it has been detached
        return False

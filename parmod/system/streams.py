"""The standard streams of a process that parmod owns."""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import Any


def make_forgiving() -> None:
    """Keep printing from failing on a closed pipe, as after `head`, or on a character that the locale lacks.

    The work goes on, and its exit status stays true.
    """
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(stream, io.TextIOWrapper) and not stream.closed:
            file: Any = getattr(stream.buffer, "raw", stream.buffer)  # `python -u` has no buffer in between
            file.write = functools.partial(_write_or_drop, file)
            if sys.getfilesystemencoding() == "ascii":  # as in Python's UTF-8 mode, so that paths keep their bytes
                stream.reconfigure(encoding="utf-8", errors="surrogateescape")
            elif stream.errors == "strict":
                stream.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def native_errors_dropped() -> Iterator[None]:
    """For C++ libraries that write progress to standard error, and have no setting for it."""
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _write_or_drop(file: io.FileIO, data: Any) -> int:
    try:
        return io.FileIO.write(file, data)
    except BrokenPipeError:
        with open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), file.fileno())
        return len(data)

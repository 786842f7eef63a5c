"""Keeps what XLA compiles in the user's cache.

TensorFlow runs whatever it finds in its own cache folder, and fails on a torn file. So it gets a folder of this
process's, which holds an entry only during a function's first call, and only once its checksum has been verified.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from parmod.utils import archive, cache, libraries
from parmod.utils.temporary import process_scratch

_compiled: set[str] = set()


class UnusableEntryError(Exception):
    """The first call failed on a cached entry, which has been dropped."""


@contextlib.contextmanager
def first_call(name: str) -> Iterator[None]:
    """Surrounds the call that compiles the function of that canonical name."""
    folder = libraries.xla_folder()
    if folder is None or name in _compiled:
        yield
        return
    key = f"xla {name} {libraries.default_threads()} {libraries.visible_cores()}"
    entry = cache.read(key)
    known = archive.from_bytes(entry) if entry else {}
    _offer(folder, known)
    try:
        yield
        _compiled.add(name)
        with contextlib.suppress(OSError):
            if new := {path.name: np.fromfile(path, np.uint8) for path in _files(folder) if path.name not in known}:
                cache.write(key, archive.to_bytes(new))
    except tf.errors.OpError as error:
        if not known:
            raise
        cache.forget(key)
        raise UnusableEntryError from error
    finally:
        _offer(folder, {})


def _offer(folder: Path, files: dict[str, np.ndarray]) -> None:
    """Afterwards the folder holds these, or else none."""
    for path in _files(folder):
        path.unlink(missing_ok=True)
    try:
        process_scratch()  # which brings it back if the system has cleaned up
        folder.mkdir(exist_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data.tobytes())
    except OSError:
        if files:
            _offer(folder, {})


def _files(folder: Path) -> list[Path]:
    """Not those that another thread's compilation is still writing."""
    return list(folder.glob("*.pb"))

"""Keeps what XLA compiles in the user's cache.

TensorFlow runs whatever it finds in its own cache folder, and fails on a torn file or a failed write. So it gets a
folder in this process's memory, which holds an entry only during a function's first call, and only once its checksum
has been verified.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from parmod.system import graph_cache, libraries, machine
from parmod.utils import archive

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
    key = f"xla {name} {libraries.default_threads()} {machine.visible_cores()}"
    entry = graph_cache.read(key)
    known = archive.from_bytes(entry) if entry else {}
    _offer(folder, known)
    try:
        yield
        _compiled.add(name)
        if new := {file: _read(f"{folder}/{file}") for file in _files(folder) if file not in known}:
            graph_cache.write(key, archive.to_bytes(new))
    except tf.errors.OpError as error:
        if not known:
            raise
        graph_cache.forget(key)
        raise UnusableEntryError from error
    finally:
        _offer(folder, {})


def _read(path: str) -> np.ndarray:
    with tf.io.gfile.GFile(path, "rb") as file:
        return np.frombuffer(file.read(), np.uint8)


def _offer(folder: str, files: dict[str, np.ndarray]) -> None:
    """Replaces the folder's contents with `files`."""
    for name in _files(folder):
        tf.io.gfile.remove(f"{folder}/{name}")
    tf.io.gfile.makedirs(folder)
    for name, data in files.items():
        with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
            file.write(data.tobytes())


def _files(folder: str) -> list[str]:
    """Lists the finished entries, and not those that another thread's compilation is still writing."""
    return [path.rpartition("/")[2] for path in tf.io.gfile.glob(f"{folder}/*.pb")]

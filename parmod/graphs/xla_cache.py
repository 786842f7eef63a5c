"""Keeps what XLA compiles in the user's cache.

TensorFlow runs whatever it finds in its own cache folder, and fails on a torn file. So it gets a folder of this
process's, which holds an entry only during a function's first call, and only once its checksum has been verified.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from parmod.utils import archive, cache, libraries
from parmod.utils.temporary import process_scratch

_compiled: set[str] = set()


@contextlib.contextmanager
def first_call(name: str) -> Iterator[None]:
    """Surrounds the call that compiles the function of that canonical name."""
    folder = libraries.xla_folder()
    if folder is None or name in _compiled:
        yield
        return
    key = f"xla {name} {libraries.default_threads()} {libraries.usable_cores()}"
    entry = cache.read(key)
    known = archive.from_bytes(entry) if entry else {}
    process_scratch()  # which brings it back if the system has cleaned up
    folder.mkdir(exist_ok=True)
    _empty(folder)
    try:
        for file, data in known.items():
            (folder / file).write_bytes(data.tobytes())
        yield
        _compiled.add(name)
        if new := {path.name: np.fromfile(path, np.uint8) for path in folder.iterdir() if path.name not in known}:
            cache.write(key, archive.to_bytes(new))
    finally:
        _empty(folder)


def _empty(folder: Path) -> None:
    for path in folder.glob("*"):
        path.unlink(missing_ok=True)

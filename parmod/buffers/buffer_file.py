"""A whole buffer in one HDF5 file: its header, and one gzipped group for each segment."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from parmod.buffers import hdf5
from parmod.system.files import atomic_path
from parmod.utils import archive
from parmod.utils.errors import StateError

FORMAT = 1


def save(buffer: Any, stem: str | os.PathLike) -> None:
    segments = buffer.segments()
    header = archive.to_bytes({"format": FORMAT, "header": buffer.header(), "segments": list(segments)})
    with atomic_path(Path(f"{stem}.h5")) as path, h5py.File(path, "w", locking=False) as file:
        hdf5.write_group(file.create_group("header"), {"npz": np.frombuffer(header, np.uint8)}, always_gzip=True)
        for name, segment in segments.items():
            hdf5.write_group(file.create_group(name), segment.read(), always_gzip=True)


def restore(buffer: Any, stem: str | os.PathLike) -> None:
    path = Path(f"{stem}.h5")
    try:
        with h5py.File(path, "r", locking=False) as file:
            saved = archive.from_bytes(hdf5.read_group(file["header"])["npz"].tobytes())
            if saved["format"] > FORMAT:
                raise StateError(f"{path} has format {saved['format']}, and this parmod reads up to {FORMAT}.")

            def segments() -> Iterator[tuple[str, Any, None]]:
                return ((name, hdf5.read_group(file[name]), None) for name in saved["segments"])

            if len(buffer):  # read it all once before giving up the present contents; both might not fit
                deque(segments(), maxlen=0)
            try:
                buffer.load(saved["header"], segments())
            except (OSError, KeyError):
                buffer.load(buffer.header() | {"ring": {}}, ())
                raise
    except (OSError, KeyError) as error:
        raise StateError(f"Cannot restore a buffer from {path}: {error}") from error

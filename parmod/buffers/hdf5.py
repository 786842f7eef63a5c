"""Named arrays in HDF5."""

import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

_SAMPLE_BYTES = 32_768
_CHUNK_BYTES = 1 << 20


def _gzip_pays(array: np.ndarray) -> bool:
    """gzip is some fifty times slower than a plain write, so it has to halve a sample of a large array."""
    flat = array.reshape(-1).view(np.uint8)
    sample = flat[len(flat) // 2 :][:_SAMPLE_BYTES].tobytes()
    is_image_like = array.dtype.itemsize == 1 and array.ndim > 2
    return len(flat) >= _SAMPLE_BYTES and len(zlib.compress(sample, 1)) < len(sample) / (2 if is_image_like else 20)


def write_group(group: Any, arrays: Mapping[str, np.ndarray], *, always_gzip: bool = False) -> None:
    for name, array in arrays.items():
        array = np.ascontiguousarray(array)
        options = {}
        if array.size and (always_gzip or _gzip_pays(array)):
            rows = min(len(array), max(1, _CHUNK_BYTES * len(array) // array.nbytes))
            options = {"compression": "gzip", "compression_opts": 1, "chunks": (rows, *array.shape[1:])}
        group.create_dataset(name, data=array, track_times=False, **options)


def read_group(group: Any) -> dict[str, np.ndarray]:
    """Refuses links and external storage, through which a file could read others."""
    arrays = {}
    for name in group:
        is_link = not isinstance(group.get(name, getlink=True), h5py.HardLink)
        if is_link or group[name].external or group[name].is_virtual:
            raise OSError(f"{name} refers to another file")
        arrays[name] = group[name][()]
    return arrays


def to_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        write_group(file, arrays)
    return stream.getvalue()


def read(path: Path) -> dict[str, np.ndarray]:
    with h5py.File(path, "r", locking=False) as file:
        return read_group(file)

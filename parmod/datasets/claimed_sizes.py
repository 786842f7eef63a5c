"""Refuses a column whose header claims more than its file can hold, before anything of that size is read."""

import math
from pathlib import Path
from typing import Any

import h5py

from parmod.utils.errors import UsageError

_MAX_COMPRESSION = 10_000  # deflate reaches 1,032 on zeros


def require_plausible_size(file: str, name: str, column: Any, file_bytes: int) -> None:
    """`column` is an array or an HDF5 dataset, which reads as zeros wherever nothing was written."""
    shape = column.shape or (1,)
    claimed = max(math.prod(shape), shape[0]) * max(column.dtype.itemsize, 1)
    if claimed > _MAX_COMPRESSION * file_bytes and claimed > _MAX_COMPRESSION * (file_bytes + _linked_bytes(column)):
        raise UsageError(
            f"{file}: the column {name} claims the shape {shape}, which a file of {file_bytes:,} bytes cannot hold."
        )


def _linked_bytes(column: Any) -> int:
    """The bytes of the files that an HDF5 column is linked to."""
    if not isinstance(column, h5py.Dataset):
        return 0
    home = Path(column.file.filename)
    paths = {home, *(Path(name) for name, *_ in column.external or ())}
    if column.is_virtual:
        paths |= {home.parent / source.file_name for source in column.virtual_sources()}
    return sum(path.stat().st_size for path in paths if path.is_file())

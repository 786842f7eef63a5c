"""Reads the infos of a vector env."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def row_of(info: Mapping[str, Any], keys: Iterable[str], row: int) -> dict[str, Any]:
    """One sub-env's info. Gymnasium marks the envs that gave KEY under _KEY, and nests dicts."""
    given = [key for key in keys if f"_{key}" not in info or info[f"_{key}"][row]]
    return {key: entry_of(info[key], row) for key in given}


def entry_of(column: Any, row: int) -> Any:
    if isinstance(column, dict):
        marks = {f"_{key}" for key in column}
        return row_of(column, [key for key in column if key not in marks], row)
    return column if column is None or np.isscalar(column) else column[row]

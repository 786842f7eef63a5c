"""Writes episodes as a CSV or Parquet file, whole or not at all."""

import contextlib
import gzip
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from parmod.datasets.columns import PROBABILITY, Steps
from parmod.datasets.tables.env_columns import column_names
from parmod.system.files import atomic_file
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Spec, leaves_like

_ROWS_AT_ONCE, _MOST_COLUMNS = 100_000, 10_000
_ADVICE = "Give a folder, for Minari's format."


def write(path: Path, episodes: Iterable[Steps], spec: Spec) -> dict[str, Any]:
    """Returns the setting `columns` that reads it."""
    if spec._roster:
        raise UsageError(f"A table holds the steps of one agent, and this env has several. {_ADVICE}")
    if (width := sum(space.size for space in nest.leaves(spec.obs))) > _MOST_COLUMNS:
        raise UsageError(f"An observation has {width:,} numbers, and a table may have {_MOST_COLUMNS:,}. {_ADVICE}")
    with atomic_file(path) as file, contextlib.ExitStack() as closing:
        writer = None
        for group in _grouped(episodes):
            table = _as_table(group, spec)
            writer = writer or _open_writer(path, file, table.schema, closing)
            writer.write_table(table)
    roles = {"obs": "obs*", "action": "action*", "reward": "reward", "episode": "episode", "order": "step"}
    return roles | {name: name for name in ("terminated", "probability") if name in table.column_names}


def _open_writer(path: Path, file: Any, schema: pa.Schema, closing: contextlib.ExitStack) -> Any:
    name = path.name.lower()
    if name.endswith(".parquet"):
        return closing.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
    if name.endswith(".gz"):  # without a time or a name, so that the same data gives the same bytes
        file = closing.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
    options = pyarrow.csv.WriteOptions(delimiter="\t" if name.removesuffix(".gz").endswith(".tsv") else ",")
    return closing.enter_context(pyarrow.csv.CSVWriter(file, schema, write_options=options))


def _grouped(episodes: Iterable[Steps]) -> Iterator[Steps]:
    group, rows = [], 0
    for number, steps in enumerate(episodes):
        length = len(steps["reward"])
        group.append(steps | {"episode": np.full(length, number), "step": np.arange(length)})
        if (rows := rows + length) >= _ROWS_AT_ONCE:
            yield nest.concatenate(group)
            group, rows = [], 0
    if group:
        yield nest.concatenate(group)


def _as_table(steps: Steps, spec: Spec) -> pa.Table:
    if "mask" in steps and not spec._has_mask_in_obs:
        raise UsageError(f"A table has no place for the action masks in this env's info. {_ADVICE}")
    columns = [("episode", steps["episode"]), ("step", steps["step"])]
    for root, spaces in (("obs", spec.obs), ("action", spec.action)):
        parts = zip(
            column_names(spaces, root).values(), nest.leaves(spaces), leaves_like(spaces, steps[root]), strict=True
        )
        for names, space, values in parts:
            in_env = values if space.kind == "box" and root == "obs" else space.to_env(values)
            columns += zip(names, in_env.reshape(len(values), -1).T, strict=True)
    columns += [("reward", steps["reward"].astype(np.float64)), ("terminated", steps["terminated"])]
    columns += [("probability", steps[PROBABILITY])] if PROBABILITY in steps else []
    if len(dict(columns)) < len(columns):
        raise UsageError(f"Two parts of this env's spaces would get the same column. {_ADVICE}")
    return pa.table(dict(columns))

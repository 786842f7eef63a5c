"""Reads the named columns of a CSV file, a Parquet file or a DataFrame."""

import contextlib
import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from parmod.datasets.tables import DATA_FRAME
from parmod.datasets.tables.cells import Cells
from parmod.datasets.tables.roles import Roles
from parmod.utils.errors import UsageError

_SEPARATORS = ",;\t|"
_LINES_TO_THE_HEADER = 100
_BLOCK_BYTES = 8 << 20  # which is also the longest row


class Read(NamedTuple):
    cells: Cells
    roles: Roles
    header: list[str]


def read_table(data: Any, roles: Roles, extra: Sequence[str]) -> Read:
    """`data` is a path or a DataFrame. `extra` are further columns to read."""
    if not isinstance(data, Path):
        return _read_frame(data, roles, extra)
    with _reading(data):
        return (_read_parquet if data.suffix.lower() == ".parquet" else _read_csv)(data, roles, extra)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, csv.Error, UnicodeError, pa.ArrowException) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UsageError(f"{path} is not in UTF-8. Save it again as CSV UTF-8.") from error
        raise UsageError(f"Cannot read {path}: {error}") from error


def _spelled_as_named(titles: Sequence[Any], named: Sequence[str]) -> list[str]:
    """A name that the header lacks finds its column in any letter case."""
    header = [str(title).strip() for title in titles]
    lacking = {name.casefold(): name for name in set(named).difference(header)}
    return [title if title in named else lacking.get(title.casefold(), title) for title in header]


def _chosen(name: str, titles: Sequence[Any], roles: Roles, extra: Sequence[str]) -> tuple[Roles, list[str], dict]:
    """Also the header, and the place in it of each column that is wanted."""
    header = _spelled_as_named(titles, [*roles.names_of(), *extra])
    roles = roles.found_in(name, header)
    if lacking := set(extra).difference(header):
        raise UsageError(f"{name} has no column {min(lacking)}, which info_keys names.")
    return roles, header, {column: header.index(column) for column in [*roles.names_of(), *extra]}


def _read_frame(frame: Any, roles: Roles, extra: Sequence[str]) -> Read:
    name = f"The {DATA_FRAME}"
    roles, header, places = _chosen(name, frame.columns, roles, extra)

    def converted(series: Any) -> pa.Array:
        series = series.sparse.to_dense() if hasattr(series, "sparse") else series
        with contextlib.suppress(pa.ArrowException, OverflowError):
            if "interval" not in str((array := pa.array(series, from_pandas=True)).type):
                return array
        return pa.array(series.map(str, na_action="ignore"), from_pandas=True)  # mixed objects, or pandas' bins

    columns = {column: converted(frame.iloc[:, place]) for column, place in places.items()}
    return Read(Cells(name, columns, lambda row: f"row {row} (index {frame.index[row]})"), roles, header)


def _read_parquet(path: Path, roles: Roles, extra: Sequence[str]) -> Read:
    with pyarrow.parquet.ParquetFile(path) as file:
        titles = file.schema_arrow.names
        roles, header, places = _chosen(str(path), titles, roles, extra)
        table = file.read([titles[place] for place in places.values()])
    columns = {column: table[titles[place]] for column, place in places.items()}
    return Read(Cells(str(path), columns, lambda row: f"row {row} (from 0)"), roles, header)


class _Header(NamedTuple):
    titles: list[str]
    separator: str
    row: int  # from 1, as a spreadsheet counts
    lines: int  # up to its end, since a cell may hold line breaks


def _find_header(path: Path, roles: Roles) -> _Header:
    """The first row that has the most of the named columns, under any separator."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(file, _LINES_TO_THE_HEADER))
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # under the wrong separator, a wide row is too long a cell
            for row, titles in enumerate(reader, 1):
                candidates.append(_Header(titles, separator, row, reader.line_num))
    if not candidates:
        raise UsageError(f"{path} is empty.")
    named = set(map(str.casefold, roles.names_of()))

    def fit(header: _Header) -> tuple[int, ...]:
        matches = len(named.intersection(title.strip().casefold() for title in header.titles))
        width = 0 if matches else sum(bool(title.strip()) for title in header.titles) + (header.row == 1)
        return matches, width, -header.row

    return max(candidates, key=fit)


def _read_csv(path: Path, roles: Roles, extra: Sequence[str]) -> Read:
    """Every cell is read as text, since a type that is guessed from the first rows may not fit the others."""
    found = _find_header(path, roles)
    roles, header, places = _chosen(str(path), found.titles, roles, extra)
    blank, ragged = list[int](), list[str]()

    def on_ragged_row(row: Any) -> str:
        number = row.number - found.lines + found.row
        if not row.text.replace(found.separator, "").strip():
            blank.append(number)
            return "skip"
        ragged.append(f"{path}, row {number}: it has {row.actual_columns} cells, and the header has {len(header)}.")
        return "error"

    names, wanted = (
        list(map(str, range(len(header)))),
        list(map(str, dict.fromkeys([*places.values(), len(header) - 1]))),
    )
    options = (
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, skip_rows=found.lines, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=found.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted),
    )
    with pa.input_stream(path, compression="gzip" if path.suffix.lower() == ".gz" else None) as stream:
        try:
            table = pyarrow.csv.read_csv(stream, *options)
        except pa.ArrowInvalid as error:
            if ragged:
                raise UsageError(f"{ragged[0]} Put a cell that holds {found.separator!r} in quotes.") from None
            if "Empty CSV" in str(error) or "Could not skip" in str(error):
                raise UsageError(f"{path} has no steps.") from None
            raise
    columns = {column: table[str(place)] for column, place in places.items()}
    place = _row_numbers(found.row + 1, blank)
    # PyArrow takes all up to the next quote for the last cell, and the rows in it would be lost.
    a_whole_row = rf"[\r\n]([^\r\n]*{re.escape(found.separator)}){{{min(len(header) - 1, 50)}}}"
    if (swallows := np.asarray(pc.match_substring_regex(table[names[-1]], a_whole_row))).any():
        raise UsageError(f"{path}, {place(int(swallows.argmax()))}: a quote is never closed.")
    return Read(Cells(str(path), columns, place, separator=found.separator), roles, header)


def _row_numbers(first: int, skipped: list[int]) -> Callable[[int], str]:
    rows_before = np.array(skipped, int) - first - np.arange(len(skipped))
    return lambda row: f"row {first + row + np.searchsorted(rows_before, row, 'right')}"

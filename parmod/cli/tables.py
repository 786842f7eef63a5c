"""Tables on the terminal, as CSV and as Markdown. Text is escaped, so that it is never a formula or markup."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from parmod.system.files import atomic_file, json_text
from parmod.utils.errors import UsageError

Rows = Sequence[Sequence[Any]]  # the first is the header


def check_suffix(path: str | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".csv", ".md", ".json"):
        raise UsageError(f"--out must end in .csv, .md or .json, not {Path(path).name!r}.")


def write_table(path: str, *, numbers: Rows, shown: Rows, data: Any) -> None:
    """CSV gets the `numbers` in full, Markdown the table as it is `shown`, and JSON the `data`."""
    writers = {".csv": lambda: _csv(numbers), ".md": lambda: _markdown(shown), ".json": lambda: json_text(data) + "\n"}
    with atomic_file(Path(path).expanduser()) as file:
        file.write(writers[Path(path).suffix.lower()]().encode(errors="backslashreplace"))
    print(f"Wrote {path}", file=sys.stderr)


def _csv(rows: Rows) -> str:
    def escaped(value: Any) -> Any:
        is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([map(escaped, row) for row in rows])
    return text.getvalue()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "" if value is None else "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None else f"{_cell(low)} to {_cell(high)}"


def _aligned(cells: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    return [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]


def _markdown(rows: Rows) -> str:
    special = r"[\\`*|<>\[\]~$&]|(?<![^\W_])_|_(?![^\W_])"
    header, *body = _aligned([[re.sub(special, r"\\\g<0>", _cell(value)) for value in row] for row in rows])
    rule = ["-" * len(header[0]), *("-" * (len(title) - 1) + ":" for title in header[1:])]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def print_table(rows: Rows) -> None:
    for row in _aligned([list(map(_cell, row)) for row in rows]):
        print("  ".join(row).rstrip())

"""Tables on the terminal, and as CSV, Markdown and LaTeX. Text is escaped, so that it is never a formula or markup."""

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
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}", "†": r"$^\dagger$"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def check_suffix(path: str | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".csv", ".md", ".tex", ".json"):
        raise UsageError(f"--out must end in .csv, .md, .tex or .json, not {Path(path).name!r}.")


def write_table(path: str, *, numbers: Rows, shown: Rows, data: Any, notes: Sequence[str] = ()) -> None:
    """CSV gets the `numbers` in full, Markdown and LaTeX the table as it is `shown`, and JSON the `data`."""
    writers = {".csv": lambda: _csv(numbers), ".json": lambda: json_text(data) + "\n"}
    writers |= {".md": lambda: _markdown(shown, notes), ".tex": lambda: _latex(shown, notes)}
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


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "" if value is None else "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None else f"{cell(low)} to {cell(high)}"


def _aligned(cells: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    return [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells]


def _markdown(rows: Rows, notes: Sequence[str]) -> str:
    def escaped(value: Any) -> str:
        return re.sub(r"[\\`*|<>\[\]~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell(value))

    header, *body = _aligned([list(map(escaped, row)) for row in rows])
    rule = ["-" * len(header[0]), *("-" * (len(title) - 1) + ":" for title in header[1:])]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])
    return table + "".join(f"\n{escaped(note)}\n" for note in notes)


def _latex(rows: Rows, notes: Sequence[str]) -> str:
    """A tabular for the package booktabs."""

    def escaped(value: Any) -> str:
        text = cell(value).translate(str.maketrans(_LATEX))
        return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", text).replace("--", "-{}-")

    header, *body = (" & ".join(row) + r" \\" for row in _aligned([list(map(escaped, row)) for row in rows]))
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", header, r"\midrule", *body]
    lines += [r"\bottomrule", r"\end{tabular}", *(rf"\par{{\footnotesize {escaped(note)}}}" for note in notes)]
    return "".join(f"{line}\n" for line in lines)


def print_table(rows: Rows, notes: Sequence[str] = ()) -> None:
    for row in _aligned([list(map(cell, row)) for row in rows]):
        print("  ".join(row).rstrip())
    if notes:
        print("", *map(cell, notes), sep="\n")

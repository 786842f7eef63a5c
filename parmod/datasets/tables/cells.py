"""A table's cells as numbers or categories, however a spreadsheet has written them."""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from parmod.utils.errors import UsageError

_SPACES = r" \x{a0}\x{202f}'’"  # noqa: RUF001 (all of them group digits somewhere)
_TO_PLAIN_NUMBERS = {
    rf"[{_SPACES}]*\p{{Sc}}[{_SPACES}]*": "",
    r"^\((.*)\)$": r"-\1",
    r"^\x{2212}": "-",
    rf"[{_SPACES}]*%$": "e-2",
    "(?i)^true$": "1",
    "(?i)^false$": "0",
}
_LOOKS_LIKE_A_NUMBER = rf"^[^\pL\d]*\d[\d.,{_SPACES}]*([eE][+-]?\d+)?[^\pL\d]*$"
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_EXACT = 2**53  # the whole numbers that a float64 tells apart


class Coded(NamedTuple):
    """A column as its distinct `values`, in sorted order, and each row's place among them."""

    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Coded":
        return cls(*np.unique(rows, return_inverse=True))


def _is_text(column: Any) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _spelling_aside(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".").split())


def _as_numbers(texts: pa.Array, mark: str) -> np.ndarray:
    """With this decimal mark, and NaN for what is no such number."""
    grouping = f"[{'.,'.replace(mark, '')}{_SPACES}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
    fits = pc.match_substring_regex(texts, rf"^[+-]?({whole}(\{mark}\d*)?|\{mark}\d+)([eE][+-]?\d+)?$")
    plain = pc.replace_substring(pc.replace_substring_regex(pc.if_else(fits, texts, "nan"), grouping, ""), mark, ".")
    return np.asarray(plain.cast(pa.float64()))


class Cells:
    """Columns of any Arrow type, without the rows in which all are empty. `separator` is that of a CSV file."""

    def __init__(self, name: str, columns: dict[str, Any], place: Callable[[int], str], separator: str = "") -> None:
        self.name, self._place, self._separator = name, place, separator
        self._declared = {column for column, cells in columns.items() if pa.types.is_dictionary(cells.type)}
        self._columns = {column: self._plain(column, cells) for column, cells in columns.items()}
        empty = {column: self._empty(cells) for column, cells in self._columns.items()}
        is_kept = ~functools.reduce(np.logical_and, empty.values())
        self._rows = np.flatnonzero(is_kept)
        if not len(self._rows):
            raise UsageError(f"{name} has no steps.")
        if not is_kept.all():
            self._columns = {column: cells.filter(is_kept) for column, cells in self._columns.items()}
        for column, is_empty in empty.items():
            if (is_empty := is_empty[is_kept]).any():
                others = f", as are {is_empty.sum() - 1:,} more in it" * bool(is_empty.sum() > 1)
                self.refuse(column, int(is_empty.argmax()), f"is empty{others}. Fill it in, or remove the episode")

    def __len__(self) -> int:
        return len(self._rows)

    def _plain(self, column: str, cells: Any) -> Any:
        cells = cells.cast(cells.type.value_type) if column in self._declared else cells
        if isinstance(cells.type, pa.BaseExtensionType) or "binary" in str(cells.type):  # such as UUIDs
            cells = pa.array([None if value is None else str(value) for value in cells.to_pylist()], pa.string())
        if pa.types.is_float32(cells.type):  # by its text, so that 0.1 stays 0.1
            cells = cells.cast(pa.string()).cast(pa.float64())
        if pa.types.is_nested(cells.type):
            raise UsageError(f"{self.name}: the column {column} holds lists. Give each of their entries a column.")
        cells = cells.cast(pa.string()) if pa.types.is_decimal(cells.type) else cells
        return pc.utf8_trim_whitespace(cells) if _is_text(cells) else cells

    @staticmethod
    def _empty(cells: Any) -> np.ndarray:
        return np.asarray(
            pc.equal(cells, "").fill_null(True) if _is_text(cells) else pc.is_null(cells, nan_is_null=True)
        )

    def place(self, row: int) -> str:
        return self._place(int(self._rows[row]))

    def shown(self, column: str, row: int) -> str:
        value = self._columns[column][int(row)].as_py()
        return repr(value[:60]) if isinstance(value, str) else str(value)

    def refuse(self, column: str, row: int, problem: str) -> NoReturn:
        raise UsageError(f"{self.name}, {self.place(row)}: the column {column} {problem}.")

    def refuse_any(self, column: str, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            self.refuse(column, row := int(is_bad.argmax()), f"has {self.shown(column, row)}, {problem}")

    def _distinct_texts(self, column: str) -> tuple[pa.Array, np.ndarray]:
        cells = self._columns[column].cast(pa.large_string())
        texts = cells.unique()
        return texts, np.asarray(pc.index_in(cells, texts))

    def _readings(self, column: str) -> dict[str, np.ndarray]:
        """Each row's number by each decimal mark, or NaN. There is only one reading where no other can be meant."""
        cells = self._columns[column]
        if pa.types.is_temporal(cells.type):
            self.refuse(column, 0, f"holds {cells.type}. Turn it into numbers or text, such as a weekday")
        if not _is_text(cells) or (self._separator in ("", ",") and not self._has_commas):
            try:
                return {".": np.asarray(cells.cast(pa.float64(), safe=False))}
            except pa.ArrowInvalid:
                pass
        texts, codes = self._distinct_texts(column)
        for pattern, replacement in _TO_PLAIN_NUMBERS.items():
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        return {mark: _as_numbers(texts, mark)[codes] for mark in ".,"}

    @functools.cached_property
    def _has_commas(self) -> bool:
        """In any number."""
        texts = (cells for cells in self._columns.values() if _is_text(cells))
        with_commas = (cells.filter(pc.match_substring(cells, ",")) for cells in texts)
        return any(pc.any(pc.match_substring_regex(cells, _LOOKS_LIKE_A_NUMBER)).as_py() for cells in with_commas)

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        """Those that some column can only have."""
        marks = set()
        for column in (column for column, cells in self._columns.items() if _is_text(cells)):
            fitting = {mark: read for mark, read in self._readings(column).items() if not np.isnan(read).any()}
            marks |= {mark for mark, read in fitting.items() if len(fitting) == 1 and (read != np.rint(read)).any()}
        return marks

    def _numbers_or_nan(self, column: str) -> np.ndarray:
        readings = self._readings(column)
        misfits = {mark: int(np.isnan(read).sum()) for mark, read in readings.items()}
        first, *others = (mark for mark, count in misfits.items() if count == min(misfits.values()))
        if others and not misfits[first] and (differs := readings[first] != readings[others[0]]).any():
            if len(self._decimal_marks) != 1:
                problem = "which may have a decimal mark or a thousands separator. Save it without the latter, or with"
                self.refuse_any(column, differs, f"{problem} other than three decimals")
            [first] = self._decimal_marks
        return readings[first]

    def numbers(self, column: str) -> np.ndarray:
        return self._checked(column, self._numbers_or_nan(column), "")

    def _checked(self, column: str, numbers: np.ndarray, advice: str) -> np.ndarray:
        self.refuse_any(column, np.isnan(numbers), f"which is no number{advice}")
        self.refuse_any(column, np.abs(numbers) > np.finfo(np.float32).max, "which is no finite float32")
        return numbers

    def texts(self, column: str) -> Coded:
        texts, codes = self._distinct_texts(column)
        order = np.asarray(pc.sort_indices(texts))
        return Coded(np.asarray(texts, object)[order], order.argsort()[codes])

    def categories(self, column: str) -> Coded:
        """Numbers where those keep all that the cells say, which 01234 and 1.10 beside 1.1 do not. Or else text."""
        numbers, texts = self._numbers_or_nan(column), self.texts(column)
        if not (np.abs(numbers) < _EXACT).all() or any(re.match(r"0\d", text) for text in texts.values):
            return texts
        return coded if len((coded := Coded.of(numbers)).values) == len(texts.values) else texts

    def numbers_or_categories(self, column: str) -> np.ndarray | Coded:
        """One slip among numbers must not turn them all into categories."""
        cells = self._columns[column]
        if column in self._declared:
            return self.categories(column)
        if _is_text(cells) and not self._separator and pc.all(pc.utf8_is_digit(cells)).as_py():
            return self.texts(column)  # where columns have types, digits are text on purpose
        if not np.isnan(numbers := self._numbers_or_nan(column)).any():
            return self._checked(column, numbers, "")
        advice = ". If the column holds categories, name it in columns.categories"
        texts = self.texts(column)
        if pc.mean(pc.match_substring_regex(pa.array(texts.values), _LOOKS_LIKE_A_NUMBER)).as_py() >= 0.5:
            self._checked(column, numbers, advice)
        folded = Coded.of(np.array(list(map(_spelling_aside, texts.values)), object)).codes
        if len(alike := np.flatnonzero(np.bincount(folded)[folded] > 1)):
            rarest = alike[np.bincount(texts.codes)[alike].argmin()]
            advice = "If they differ, name the column in columns.categories"
            self.refuse_any(column, texts.codes == rarest, f"which other rows spell a little differently. {advice}")
        return texts

    def flags(self, column: str) -> np.ndarray:
        texts = self.texts(column)
        flags = np.array([_FLAGS.get(text.lower().removesuffix(".0"), np.nan) for text in texts.values])[texts.codes]
        self.refuse_any(column, np.isnan(flags), f"which is neither true nor false. Write {', '.join(_FLAGS)}")
        return flags.astype(bool)

    def _whole_numbers(self, column: str) -> np.ndarray | None:
        """Exactly, where a float64 would make two ids or times equal."""
        try:
            return np.asarray(self._columns[column].cast(pa.int64()))
        except pa.ArrowException:
            return None

    def ids(self, column: str) -> np.ndarray:
        """Numbers that are equal where the cells are."""
        texts, codes = self._distinct_texts(column)
        numbers = _as_numbers(texts, ".")
        if np.isnan(numbers).any() or len(np.unique(numbers)) < len(numbers):
            return np.asarray(pc.sort_indices(texts)).argsort()[codes]
        return numbers.argsort().argsort()[codes]

    def ranks(self, column: str) -> np.ndarray:
        """Values that sort as the cells' numbers or times do."""
        if (whole := self._whole_numbers(column)) is not None:
            return whole
        if pa.types.is_temporal(self._columns[column].type):
            return self.texts(column).codes
        if not np.isnan(numbers := self._numbers_or_nan(column)).all():
            return self._checked(column, numbers, "")

        import pandas as pd

        texts, codes = self._distinct_texts(column)
        texts = pc.replace_substring_regex(
            texts, r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1"
        )  # the day comes first there
        times = pd.to_datetime(texts.to_pandas(), errors="coerce", utc=True, format="ISO8601")
        problem = "which is neither a number nor a time like 2026-01-31, 2026-01-31 09:30 or 31.01.2026"
        self.refuse_any(column, np.asarray(times.isna())[codes], problem)
        return np.asarray(times.dt.tz_localize(None))[codes]

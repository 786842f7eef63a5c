"""Typed arrays used as a ring, whose rows have ids that only ever grow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

_MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 128 << 10, 16 << 20
_SEGMENTS_PER_RING = 128  # a save rewrites the two at the ends, which is then under 2% of the ring


@dataclass
class Segment:
    """A range of rows. Whoever saves it sets a `receipt`, which lasts as long as the rows are unchanged."""

    read: Callable[[], dict[str, np.ndarray]]
    span: tuple[int, int]
    receipts: dict[tuple[int, int], Any]

    @property
    def receipt(self) -> Any:
        return self.receipts.get(self.span)

    @receipt.setter
    def receipt(self, receipt: Any) -> None:
        self.receipts[self.span] = receipt


class Table:
    """Holds the rows with ids from `start` up to `end`. `columns` gives each array's row shape and type."""

    def __init__(self, columns: Sequence[np.ndarray], size: int, start: int = 0) -> None:
        self.arrays = [np.zeros((size, *column.shape[1:]), column.dtype) for column in columns]
        self.size, self.start, self.end = size, start, start
        self._shift = 0
        # Keeping the Segments themselves would make a cycle, and a dropped table would linger in RAM.
        self._receipts: dict[tuple[int, int], Any] = {}

    def __len__(self) -> int:
        return self.end - self.start

    def slots(self, ids: Any) -> Any:
        return (ids + self._shift) % self.size

    def take(self, ids: np.ndarray, columns: Sequence[int]) -> list[np.ndarray]:
        unwrapped = ids - (self.start - self.slots(self.start))  # under twice the size, which `wrap` makes cheap
        return [self.arrays[column].take(unwrapped, 0, mode="wrap") for column in columns]

    def write(self, first_id: int, values: Sequence[np.ndarray]) -> None:
        first = self.slots(first_id)
        fitting = self.size - first
        for array, rows in zip(self.arrays, values, strict=True):
            array[first : first + len(rows)] = rows[:fitting]
            if len(rows) > fitting:
                array[: len(rows) - fitting] = rows[fitting:]

    def append(self, values: Sequence[np.ndarray]) -> None:
        self.write(self.end, values)
        self.end += len(values[0])
        self.start = max(self.start, self.end - self.size)

    def edit(self, ids: np.ndarray, column: int, value: Any) -> None:
        self.arrays[column][self.slots(ids)] = value
        self._receipts = {span: receipt for span, receipt in self._receipts.items() if span[1] <= ids.min()}

    def grow(self, extra: int) -> None:
        """Adds room for `extra` rows in place, because a second copy of a large table might not fit."""
        first = self.slots(self.start)
        is_wrapped = first + len(self) > self.size
        for array in self.arrays:
            step = max(1, _MAX_SEGMENT_BYTES // max(array[0].nbytes, 1))
            array.resize((self.size + extra, *array.shape[1:]), refcheck=False)
            if is_wrapped:  # move the older part to the new end, a piece at a time
                for stop in range(self.size, first, -step):
                    begin = max(stop - step, first)
                    array[begin + extra : stop + extra] = array[begin:stop]
        self.size += extra
        self._shift = first + extra * is_wrapped - self.start

    def segments(self, capacity: int) -> dict[tuple[int, int], Segment]:
        """The rows, cut at fixed multiples of their ids, so that the cuts do not depend on when they were saved."""
        row_bytes = max(sum(array[0].nbytes for array in self.arrays), 1)
        wanted = np.clip(row_bytes * capacity // _SEGMENTS_PER_RING, _MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES)
        length = max(1, int(wanted) // row_bytes)
        cuts = range(self.start - self.start % length, self.end, length)
        spans = [(max(cut, self.start), min(cut + length, self.end)) for cut in cuts if len(self)]
        for gone in self._receipts.keys() - spans:
            del self._receipts[gone]
        return {span: Segment(partial(self._read, *span), span, self._receipts) for span in spans}

    def _read(self, first_id: int, end_id: int) -> dict[str, np.ndarray]:
        arrays = self.take(np.arange(first_id, end_id), range(len(self.arrays)))
        return {str(column): array for column, array in enumerate(arrays)}

    def load_segment(self, span: tuple[int, int], arrays: dict[str, np.ndarray] | None, receipt: Any) -> None:
        """Segments come oldest first. One that was lost has no arrays, and leaves zeros."""
        self.end = span[1]
        if arrays is not None:
            self.write(span[0], [arrays[str(column)] for column in range(len(self.arrays))])
            self._receipts[span] = receipt

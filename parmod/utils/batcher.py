"""Queues steps by lane, and hands them out as `[time, columns]` batches of one shape, without padding.

A lane is one env's or one agent's steps, in their order. In a column, each row follows from the one before, also across
batches, unless that one is `terminated` or `truncated`. So a column takes another lane's rows only where an episode has
ended, or has been cut.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parmod.utils import nest

Columns = dict[str, Any]
IS_SPLIT = ":is_split"  # if the rows have this column, it marks those where the batcher has cut an episode


def column_names(rows: Columns) -> set[str]:
    return {name for name, _ in nest.named_leaves(rows)}


class _RowStore:
    """Rows in numbered slots, so that one which waits is not copied again in each round."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self.columns["reward"]) - len(self._free) if self.columns else 0

    def put(self, rows: Columns) -> np.ndarray:
        count = len(rows["reward"])
        self.columns = self.columns or nest.map_nest(lambda column: column[:0], rows)
        size = len(self.columns["reward"])
        added = max(size, count) * (len(self._free) < count)
        self._free += range(size, size + added)
        slots = np.array(self._free[-count:])
        del self._free[-count:]

        def written(column: np.ndarray, values: np.ndarray) -> np.ndarray:
            if added or column.dtype != values.dtype:
                column = np.concatenate([column, np.zeros((added, *values.shape[1:]), values.dtype)])
            column[slots] = values
            return column

        self.columns = nest.map_nest(written, self.columns, rows)
        return slots

    def read(self, slots: Any) -> Columns:
        return nest.map_nest(lambda column: column.take(slots, 0), self.columns)

    def release(self, slots: np.ndarray) -> None:
        self._free += slots.ravel().tolist()

    def has_ended(self, slots: Any) -> np.ndarray:
        return self.columns["terminated"][slots] | self.columns["truncated"][slots]


@dataclass(eq=False)
class _Queue:
    lane: int | None  # whose next rows join it
    is_open: bool = False  # the episode of its last row goes on, whether or not that row still waits
    slots: list[int] = field(default_factory=list)
    is_cut_late: bool = False


class Batcher:
    """At first, lane `i` goes to column `i`. A lane without a column waits in a spare queue."""

    def __init__(self, width: int) -> None:
        self._store, self._columns, self._spares = _RowStore(), list(map(_Queue, range(width))), list[_Queue]()

    def add(self, lanes: np.ndarray, rows: Columns) -> None:
        """`rows` are `[steps, ...]`, sorted by `lanes` and then by time. Other columns than before replace all rows."""
        if not len(lanes):
            return
        if self._store.columns and column_names(rows) != column_names(self._store.columns):
            for queue in self._queues:
                queue.slots = []
                self._close(queue)
            self._store, self._spares = _RowStore(), []
        slots = self._store.put(rows)
        ends = np.append(np.flatnonzero(np.diff(lanes)) + 1, len(lanes))
        by_lane, all_slots = {queue.lane: queue for queue in self._queues}, slots.tolist()
        tails = zip(lanes[ends - 1].tolist(), self._store.has_ended(slots[ends - 1]).tolist(), strict=True)
        for (start, end), (lane, has_ended) in zip(itertools.pairwise([0, *ends.tolist()]), tails, strict=True):
            if lane not in by_lane:
                self._spares.append(by_lane.setdefault(lane, _Queue(lane)))
            queue = by_lane[lane]
            queue.slots += all_slots[start:end]
            queue.is_open = not has_ended

    def cut(self, lanes: np.ndarray) -> list[int]:
        """Truncates the episodes that these lanes have under way. Returns the lanes where a waiting row shows that."""
        chosen = set(lanes.tolist())
        queues = {queue.lane: queue for queue in self._queues if queue.lane in chosen and queue.lane is not None}
        shown = [lane for lane, queue in queues.items() if queue.is_open and queue.slots]
        for queue in queues.values():
            self._close(queue)
        return shown

    def take_late_cuts(self) -> np.ndarray:
        """The columns whose episode has been cut after its last row was handed out."""
        cuts = self._late_cuts()
        for queue in self._columns:
            queue.is_cut_late = False
        return cuts

    def _late_cuts(self) -> np.ndarray:
        return np.array([queue.is_cut_late for queue in self._columns])

    def counts(self) -> np.ndarray:
        """How many rows wait in each column."""
        return np.array([len(queue.slots) for queue in self._columns])

    def waiting_ends(self) -> np.ndarray:
        """How many episodes end in those."""
        slots, width = [slot for queue in self._columns for slot in queue.slots], len(self._columns)
        has_ended = self._store.has_ended(slots) if slots else np.zeros(0, bool)
        return np.bincount(np.arange(width).repeat(self.counts())[has_ended], minlength=width)

    def pop(self, length: int) -> Columns:
        """The oldest `length` rows of each column."""
        slots = np.array([queue.slots[:length] for queue in self._columns]).T
        for queue in self._columns:
            del queue.slots[:length]
        self._store.release(slots)
        return self._store.read(slots)

    def batches(self, length: int, patience: int, *, looks_ahead: bool) -> Iterator[Columns]:
        """Yields all batches that are whole. With `looks_ahead`, a row waits until it is known whether a next follows.

        A column that lacks rows takes whole episodes from other lanes. Only once a batch and `patience` rows more are
        waiting for each column, episodes are cut to share them out evenly. The rows need the column `first`.
        """

        def is_short(queue: _Queue) -> bool:
            return len(queue.slots) < length + (looks_ahead and queue.is_open)

        with_ends = deque(queue for queue in self._spares if self._store.has_ended(queue.slots).any())
        while True:
            if short := list(filter(is_short, self._columns)):
                self._insert_ended_episodes(short, length, is_short, with_ends)
                self._hand_over_lanes([queue for queue in short if is_short(queue) and not queue.is_open], length)
            if (short := list(filter(is_short, short))) and not self._level(short, length + looks_ahead + patience):
                return
            yield self.pop(length)

    def _insert_ended_episodes(
        self, short: list[_Queue], length: int, is_short: Callable[[_Queue], bool], spares: deque[_Queue]
    ) -> None:
        """They fit before a column's open episode, unless that has begun to leave. Used-up `spares` are removed."""
        first = self._store.columns.get("first", np.zeros(0, bool))
        takers = deque(queue for queue in short if not queue.is_open or first[queue.slots].any())

        def give(donor: _Queue, start: int) -> None:
            while takers and self._insert_episodes(donor, start, takers[0], length - len(takers[0].slots)):
                if not is_short(takers[0]):
                    takers.popleft()

        while takers and spares:
            if spares[0].slots:
                give(spares[0], 0)
                if not spares[0].slots:
                    self._spares.remove(spares[0])
            if takers:
                spares.popleft()
        if takers:
            for donor, start in self._unneeded_episodes(length):
                give(donor, start)

    def _insert_episodes(self, donor: _Queue, start: int, queue: _Queue, wanted: int) -> bool:
        """Moves as few ended episodes from `start` on as have `wanted` rows. Returns whether there were any."""
        first, sizes = self._store.columns["first"], np.flatnonzero(self._store.has_ended(donor.slots[start:])) + 1
        if not len(sizes):
            return False
        size = int(sizes.take(sizes.searchsorted(wanted), mode="clip"))
        place = np.flatnonzero(first[queue.slots])[-1] if queue.is_open else len(queue.slots)
        first[donor.slots[start : start + size + 1 : size]] = True  # neither follows the row before any longer
        queue.slots[place:place] = donor.slots[start : start + size]
        del donor.slots[start : start + size]
        return True

    def _hand_over_lanes(self, free: list[_Queue], length: int) -> None:
        """Each of these columns, whose episode has ended, takes on an open one."""
        donors = [(spare, 0) for spare in self._spares[: len(free)]]
        donors += self._unneeded_episodes(length) if len(donors) < len(free) else []
        for (donor, start), queue in zip(donors, free, strict=False):
            self._move(donor, start, queue)

    def _unneeded_episodes(self, length: int) -> list[tuple[_Queue, int]]:
        """The columns with episodes that their next batch does not need, and where the first of those begins."""
        found = []
        for queue in self._columns:
            if len(queue.slots) > length and (ends := self._store.has_ended(queue.slots[length - 1 : -1])).any():
                found.append((queue, length + int(ends.argmax())))
        return found

    def _level(self, short: list[_Queue], least: int) -> bool:
        """Fills the short columns up to the mean, if that is at least `least`. Returns whether it did."""
        level = len(self._store) // len(self._columns)
        would_cut_late = any(queue.is_open and not queue.slots for queue in short)
        if level < least * (2 if would_cut_late else 1):
            return False
        places = {queue: place for place, queue in enumerate(self._columns)}
        longest = sorted((-len(queue.slots), place) for queue, place in places.items() if len(queue.slots) > level)
        for queue in short:
            while len(queue.slots) < level:
                donor = (self._spares[0], 0) if self._spares else (self._columns[heapq.heappop(longest)[1]], level)
                self._move(*donor, queue)
            if len(queue.slots) > level:
                heapq.heappush(longest, (-len(queue.slots), places[queue]))
        return True

    def _move(self, donor: _Queue, start: int, queue: _Queue) -> None:
        """The donor's rows from `start` on, and its lane."""
        self._close(queue, is_split=True)
        moved, queue.lane, queue.is_open = donor.slots[start:], donor.lane, donor.is_open
        del donor.slots[start:]
        queue.slots += moved
        self._store.columns["first"][moved[0]] = True
        if start:
            donor.lane, donor.is_open = None, not self._store.has_ended(donor.slots[-1])
            self._close(donor, is_split=True)
        else:
            self._spares.remove(donor)

    def _close(self, queue: _Queue, *, is_split: bool = False) -> None:
        if queue.is_open and queue.slots:
            self._store.columns["truncated"][queue.slots[-1]] = True
            if IS_SPLIT in self._store.columns:
                self._store.columns[IS_SPLIT][queue.slots[-1]] = is_split
        elif queue.is_open:
            queue.is_cut_late = True
        queue.is_open = False

    @property
    def _queues(self) -> list[_Queue]:
        return self._columns + self._spares

    def get_state(self) -> dict[str, Any]:
        slots = [slot for queue in self._queues for slot in queue.slots]
        queues = [(queue.lane, queue.is_open, len(queue.slots)) for queue in self._queues]
        return {"rows": self._store.read(slots) if slots else None, "queues": queues, "late_cuts": self._late_cuts()}

    def set_state(self, state: dict[str, Any]) -> None:
        """If the width has changed, all waiting rows find new columns."""
        width, self._store = len(self._columns), _RowStore()
        slots = iter(self._store.put(state["rows"]).tolist() if state["rows"] else ())
        queues = [_Queue(lane, is_open, list(itertools.islice(slots, size))) for lane, is_open, size in state["queues"]]
        if len(state["late_cuts"]) == width:
            self._columns, self._spares = queues[:width], queues[width:]
            for queue, is_cut_late in zip(self._columns, state["late_cuts"].tolist(), strict=True):
                queue.is_cut_late = is_cut_late
        else:
            self._spares = [queue for queue in queues if queue.slots]
            taken = {queue.lane for queue in self._spares}
            self._columns = [_Queue(None if lane in taken else lane) for lane in range(width)]

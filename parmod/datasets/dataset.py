"""A checked dataset, from which any steps can be read."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parmod.datasets.columns import Steps, observed_masks
from parmod.datasets.sources import Source
from parmod.system.files import naming_failures
from parmod.utils import archive, nest
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Spec, has_only_choices

_NEXT_COLUMNS = {"obs": "next_obs", "mask": "next_mask"}
_BATCH_BYTES, _BATCH_STEPS = 2 << 20, 2_000


class Dataset:
    """The steps are kept in an unnamed temporary file, so they take no RAM, and no edit of the source reaches them.

    It has a record for each step, and one more after each episode for its last observation. `digest` is of those
    records, so it does not depend on the source's format.
    """

    def __init__(self, source: Source, spec: Spec, info_keys: Sequence[str] = ()) -> None:
        self.name, self._layout = source.name, dict[str, Any]()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does it)
        blocks = (steps for steps in source.steps(spec, info_keys) if len(steps["reward"]))
        if spec._has_mask_in_obs and has_only_choices(spec.action):
            blocks = (
                steps if "mask" in steps else steps | observed_masks(self.name, steps, spec.action) for steps in blocks
            )
        try:
            self._read(blocks, archive.digest([space.high for space in nest.leaves(spec.action)]))
        except BaseException:
            self.close()
            raise

    def _read(self, blocks: Iterator[Steps], bounds: str) -> None:
        sha, count, total = hashlib.sha256(bounds.encode()), 0, 0.0
        ends, totals, terminated = [], [], []
        for steps in blocks:
            last = np.flatnonzero(steps["terminated"] | steps["truncated"])
            records = self._as_records(steps, last)
            sha.update(records.data)
            with naming_failures(Path(tempfile.gettempdir())):
                self._file.write(records.data)
                self._file.flush()
            sums = total + steps["reward"].cumsum(dtype=np.float64)
            ends.append(count + last + 1)
            totals.append(sums[last])
            terminated.append(steps["terminated"][last])
            count, total = count + len(sums), sums[-1]
        if not count:
            raise UsageError(f"{self.name} has no steps.")
        self.ends, self.terminated = np.concatenate(ends), np.concatenate(terminated)
        self.lengths, self.returns = np.diff(self.ends, prepend=0), np.diff(np.concatenate(totals), prepend=0)
        sha.update(str(self._record).encode())
        self.digest = sha.hexdigest()

    def _as_records(self, steps: Steps, last: np.ndarray) -> np.ndarray:
        """`last` are the steps that end an episode. The next_* columns are left out: the next record holds them."""
        columns = {name: steps[name] for name in sorted(steps.keys() - _NEXT_COLUMNS.values())}
        if not self._layout:
            fields = [(str(index), array.dtype, array.shape[1:]) for index, array in enumerate(nest.leaves(columns))]
            self._record = np.dtype(fields)
            self._layout = nest.pack_as(columns, self._record.names or ())
        positions = np.arange(len(steps["reward"]))
        positions += np.searchsorted(last, positions)
        records = np.zeros(len(positions) + len(last), self._record)
        for (name, array), field in zip(nest.named_leaves(columns), nest.leaves(self._layout), strict=True):
            field_type = self._record[field]
            if array.shape[1:] != field_type.shape or not np.can_cast(array.dtype, field_type.base, "same_kind"):
                raise UsageError(f"{self.name}: the column {name} changes its shape or type between episodes.")
            records[field][positions] = array
        for name in _NEXT_COLUMNS.keys() & columns:
            for field, array in zip(
                nest.leaves(self._layout[name]), nest.leaves(steps[_NEXT_COLUMNS[name]]), strict=True
            ):
                records[field][positions[last] + 1] = array[last]
        return records

    @property
    def steps_in_a_batch(self) -> int:
        """As many as are worth reading at once. It is capped, as a network's activations take more RAM than they do."""
        return min(max(_BATCH_BYTES // self._record.itemsize, 1), _BATCH_STEPS)

    def take(self, ids: np.ndarray) -> Steps:
        """The steps with these numbers, in any shape. It is quickest where they count up along the first axis."""
        positions = (ids + np.searchsorted(self.ends, ids, "right")).T.ravel()
        # One read for each range of neighbouring records. A gap of 2 only skips an episode's last observation.
        gaps = np.diff(positions)
        firsts = np.concatenate([[0], np.flatnonzero((gaps < 1) | (gaps > 2)) + 1])
        steps_per_range = np.diff(firsts, append=len(positions))
        starts = positions[firsts]
        counts = positions[firsts + steps_per_range - 1] + 2 - starts
        size, file = self._record.itemsize, self._file.fileno()
        ranges = zip(starts.tolist(), counts.tolist(), strict=True)
        data = b"".join(os.pread(file, count * size, start * size) for start, count in ranges)
        records = np.frombuffer(data, self._record)
        rows = positions + np.repeat(counts.cumsum() - counts - starts, steps_per_range)
        rows = np.ascontiguousarray(rows.reshape(ids.T.shape).T)
        taken = nest.map_nest(lambda field: records[field][rows], self._layout)
        for name, next_name in _NEXT_COLUMNS.items():
            if name in taken:
                taken[next_name] = nest.map_nest(lambda field: records[field][rows + 1], self._layout[name])
        return taken

    def close(self) -> None:
        self._file.close()


class Lanes:
    """Some episodes, joined end to end and cut into `width` equal lanes, which stand in a batch for as many envs.

    The last lane is padded from the start of the first.
    """

    def __init__(self, dataset: Dataset, episodes: np.ndarray, width: int) -> None:
        self._dataset, self._episodes, self._width = dataset, episodes, width
        self._ends = dataset.lengths[episodes].cumsum()
        self.steps = int(self._ends[-1])
        self.length = -(-self.steps // width)

    def batch(self, start: int, stop: int) -> tuple[Steps, list[tuple]]:
        """`[time, width, ...]` columns, and the lane, return, length and termination of the episodes that end there."""
        dataset, times = self._dataset, np.arange(start, min(stop, self.length))[:, None]
        positions = (times + self.length * np.arange(self._width)) % self.steps
        order = np.searchsorted(self._ends, positions, "right")
        episodes, steps_left = self._episodes[order], self._ends[order] - positions
        batch = dataset.take(dataset.ends[episodes] - steps_left)
        batch["truncated"] |= (times == self.length - 1) & ~batch["terminated"]
        batch.setdefault("first", (steps_left == dataset.lengths[episodes]) | (times == 0))
        ended = episodes[steps_left == 1]
        fields = (
            np.nonzero(steps_left == 1)[1],
            dataset.returns[ended],
            dataset.lengths[ended],
            dataset.terminated[ended],
        )
        return batch, list(zip(*(field.tolist() for field in fields), strict=True))

    def batches(self, most_rows: int | None = None) -> Iterator[tuple[Steps, list[tuple]]]:
        """Consecutive batches from the start, up to `most_rows` rows in all."""
        length = min(self.length, most_rows or self.length)
        size = max(self._dataset.steps_in_a_batch // self._width, 1)
        return (self.batch(start, min(start + size, length)) for start in range(0, length, size))

"""A checked dataset, from which any steps can be read."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parmod.datasets.columns import PROBABILITY, Steps, observed_masks
from parmod.datasets.sources import Source
from parmod.system.files import naming_failures
from parmod.utils import archive, nest
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Spec, has_only_choices

_BATCH_BYTES, _BATCH_STEPS = 2 << 20, 2_000


def split_episodes(count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The training and the held-out episodes. They are the same for every seed, so that scores compare."""
    held = min(max(round(share * count), 1), count - 1) if share else 0
    order = np.random.default_rng(0).permutation(count)
    return np.sort(order[held:]), order[:held]


class StepFile:
    """Episodes in an unnamed temporary file, so that they take no RAM.

    It has a record for each step, and one more after each episode. `digest` is of those records.
    """

    _next_columns: dict[str, str] = {}  # those that are not stored, since the next record has their values

    def __init__(self, name: str, salt: str = "") -> None:
        self.name, self._layout = name, dict[str, Any]()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does it)
        self._sha, self.count, self._total = hashlib.sha256(salt.encode()), 0, 0.0
        self._episodes: list[tuple] = []  # for each block: their ends, the sum of all rewards so far, and terminations

    def append(self, steps: Steps) -> None:
        last = np.flatnonzero(steps["terminated"] | steps["truncated"])
        records = self._as_records(steps, last)
        self._sha.update(records.data)
        with naming_failures(Path(tempfile.gettempdir())):
            self._file.write(records.data)
            self._file.flush()
        sums = self._total + steps["reward"].cumsum(dtype=np.float64)
        self._episodes.append((self.count + last + 1, sums[last], steps["terminated"][last]))
        self.count, self._total = self.count + len(sums), sums[-1]

    def finish(self) -> None:
        """After the last `append`, and before any reading."""
        self.ends, totals, self.terminated = map(np.concatenate, zip(*self._episodes, strict=True))
        self.lengths, self.returns = np.diff(self.ends, prepend=0), np.diff(totals, prepend=0)
        self._sha.update(str(self._record).encode())
        self.digest, self._episodes = self._sha.hexdigest(), []

    def _as_records(self, steps: Steps, last: np.ndarray) -> np.ndarray:
        """`last` are the steps that end an episode."""
        columns = {name: steps[name] for name in sorted(steps.keys() - self._next_columns.values())}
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
        for name in self._next_columns.keys() & columns:
            for field, array in zip(
                nest.leaves(self._layout[name]), nest.leaves(steps[self._next_columns[name]]), strict=True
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
        for name, next_name in self._next_columns.items():
            if name in taken:
                taken[next_name] = nest.map_nest(lambda field: records[field][rows + 1], self._layout[name])
        return taken

    def close(self) -> None:
        self._file.close()


class Dataset(StepFile):
    """A source's steps, which no later edit of it reaches. Their `digest` does not depend on its format.

    `probabilities` has the logging policy's for each step, if all have one. Modules do not get them.
    """

    _next_columns = {"obs": "next_obs", "mask": "next_mask"}

    def __init__(self, source: Source, spec: Spec, info_keys: Sequence[str] = ()) -> None:
        meaning = [space.high for space in nest.leaves(spec.action)] + ([vars(spec._table)] if spec._table else [])
        super().__init__(source.name, archive.digest(meaning))
        probabilities = [np.zeros(0)]
        has_masks_in_obs = spec._has_mask_in_obs and has_only_choices(spec.action)
        try:
            for steps in source.steps(spec, info_keys):
                if len(steps["reward"]):
                    probabilities += [steps.pop(PROBABILITY)] if PROBABILITY in steps else []
                    needs_masks = has_masks_in_obs and "mask" not in steps
                    self.append(steps | observed_masks(self.name, steps, spec.action) if needs_masks else steps)
            if not self.count:
                raise UsageError(f"{self.name} has no steps.")
            self.finish()
            self.probabilities = joined if len(joined := np.concatenate(probabilities)) == self.count else None
        except BaseException:
            self.close()
            raise

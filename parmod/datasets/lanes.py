"""Lays recorded episodes out in lanes, which stand in a `[time, lanes, ...]` batch for as many envs."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parmod.datasets.columns import Steps
from parmod.datasets.dataset import StepFile
from parmod.utils.seeding import derive_seed


class Recorded(NamedTuple):
    """`episodes` has the lane, return, length and termination of each that ends in the batch.

    For a memory, `previous` has the `action` and the `reward` of the step before each, and its own `env_reward`.
    """

    batch: Steps
    episodes: list[tuple]
    previous: Steps | None = None


def read_steps(steps: StepFile, episodes: np.ndarray, offsets: np.ndarray, *, with_previous: bool = False) -> Recorded:
    """The steps at these `[time, lanes]` offsets in their episodes."""
    ids, is_last = steps.ends[episodes] - steps.lengths[episodes] + offsets, offsets == steps.lengths[episodes] - 1
    batch, ended, previous = steps.take(ids), episodes[is_last], None
    batch.setdefault("first", offsets == 0)
    fields = is_last.nonzero()[1], steps.returns[ended], steps.lengths[ended], steps.terminated[ended]
    if with_previous:
        before = steps.take(ids - (offsets > 0))
        previous = {"action": before["action"], "reward": before.get("env_reward", before["reward"])}
        previous["env_reward"] = batch.get("env_reward", batch["reward"])
    return Recorded(batch, list(zip(*(field.tolist() for field in fields), strict=True)), previous)


class Lanes:
    """Some episodes, each once: joined end to end, and cut into `width` equal lanes.

    The last lane is padded from the start of the first.
    """

    def __init__(self, steps: StepFile, episodes: np.ndarray, width: int, *, with_previous: bool = False) -> None:
        self._file, self._episodes, self._width, self._with_previous = steps, episodes, width, with_previous
        self._ends = steps.lengths[episodes].cumsum()
        self.steps = int(self._ends[-1])
        self.length = -(-self.steps // width)

    def batch(self, start: int, stop: int) -> Recorded:
        times = np.arange(start, min(stop, self.length))[:, None]
        positions = (times + self.length * np.arange(self._width)) % self.steps
        order = np.searchsorted(self._ends, positions, "right")
        episodes = self._episodes[order]
        offsets = self._file.lengths[episodes] - self._ends[order] + positions
        recorded = read_steps(self._file, episodes, offsets, with_previous=self._with_previous)
        recorded.batch["truncated"] |= (times == self.length - 1) & ~recorded.batch["terminated"]
        recorded.batch["first"] = np.logical_or(recorded.batch["first"], times == 0)
        return recorded

    def batches(self, most_rows: int | None = None) -> Iterator[Recorded]:
        """Consecutive batches from the start, up to `most_rows` rows in all."""
        length = min(self.length, most_rows or self.length)
        size = max(self._file.steps_in_a_batch // self._width, 1)
        return (self.batch(start, min(start + size, length)) for start in range(0, length, size))


class Passes:
    """Endless passes over some episodes, each in a new order. They are dealt whole to `width` lanes in turn."""

    def __init__(self, steps: StepFile, episodes: np.ndarray, width: int, seed: int, *, with_previous: bool) -> None:
        self._file, self._count, self._width, self._with_previous = steps, len(episodes), width, with_previous

        @functools.lru_cache(4)  # lanes may be in different passes
        def order(number: int) -> np.ndarray:
            return np.random.default_rng(derive_seed(seed, "dataset", number)).permutation(episodes)

        self._order = order
        self.seek(0)

    def seek(self, time: int) -> None:
        """Goes to where each lane has given so many rows."""
        dealt, rows = 0, np.zeros(self._width)
        while True:  # over whole passes
            lanes = (dealt + np.arange(self._count)) % self._width
            after = rows + np.bincount(lanes, self._file.lengths[self._order(dealt // self._count)], self._width)
            if after.max() > time:
                break
            dealt, rows = dealt + self._count, after
        # Each lane's episode, as its number among all that are dealt, and its rows so far.
        self._places = [(dealt + (lane - dealt) % self._width, time - int(rows[lane])) for lane in range(self._width)]

    def batch(self, length: int) -> Recorded:
        episodes, offsets = np.zeros((2, length, self._width), np.int64)
        for lane, (number, offset) in enumerate(self._places):
            time = 0
            while time < length:
                episode = self._order(number // self._count)[number % self._count]
                if offset >= (size := int(self._file.lengths[episode])):
                    number, offset = number + self._width, offset - size
                    continue
                count = min(size - offset, length - time)
                episodes[time : time + count, lane] = episode
                offsets[time : time + count, lane] = range(offset, offset + count)
                time, offset = time + count, offset + count
            self._places[lane] = number, offset
        return read_steps(self._file, episodes, offsets, with_previous=self._with_previous)

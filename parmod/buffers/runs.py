"""Runs of one env's steps that go on across episodes, so that none needs padding and every step is as likely."""

import numpy as np

from parmod.buffers.ring import Ring
from parmod.buffers.views import Windows
from parmod.utils.nest import Nest


def run_around(ring: Ring, ids: np.ndarray, offsets: np.ndarray, length: int, before: int) -> np.ndarray:
    """`[batches, length, runs]` ids, with each of `ids` at its offset, unless the buffer's ends push the run along."""
    rows, envs = np.divmod(ids - ring.steps.start, ring.envs)
    first_rows = np.clip(rows - offsets, before, len(ring) // ring.envs - length)
    return (ring.steps.start + first_rows * ring.envs + envs)[:, None] + np.arange(length)[:, None] * ring.envs


class Runs:
    """The steps of `ids`, with `before` earlier ones, and the later ones that their `windows` reach into.

    `restart` marks the steps that do not follow from the one before. For each transition, `last` is the place of its
    window's last step, counted from the first of `ids` as `[time * runs]`.
    """

    def __init__(self, ring: Ring, ids: np.ndarray, before: int, windows: Windows) -> None:
        (_, length, count), after = ids.shape, windows.ids.shape[-1] - 1
        self._ring, self._last_ids = ring, windows.ids[..., -1]
        every = ids[:, :1] + np.arange(-before, length + after)[:, None] * ring.envs
        self._ids = np.where(every < ring.steps.end, every, ids[:, -1:])  # no window reaches those that are not there
        self._outside = np.delete(self._ids, slice(before, before + length), 1)
        self.restart = np.diff(ring.episode_of(self._ids), axis=1, prepend=-1) != 0
        ahead = (self._last_ids - windows.ids[..., 0]) // ring.envs
        self.last = (np.arange(length * count) + ahead * count).astype(np.int32)

    def read(self, name: str) -> Nest:
        return self._ring.read(name, self._ids)

    def read_outside(self, name: str) -> Nest:
        """Only the earlier and the later steps, if there are any."""
        return self._ring.read(name, self._outside) if self._outside.size else None

    def read_last(self, name: str) -> Nest:
        return self._ring.read(name, self._last_ids)

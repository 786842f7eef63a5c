"""Subsequences of one env's steps for recurrent agents. They cross episodes, so none needs padding."""

import numpy as np

from parmod.buffers.ring import Ring
from parmod.buffers.windows import Windows
from parmod.utils.nest import Nest


def subsequences_around(ring: Ring, ids: np.ndarray, offsets: np.ndarray, length: int, burn_in: int) -> np.ndarray:
    """`[batches, length, count]` ids. Each of `ids` is at its offset, unless the buffer's ends shift it."""
    rows, envs = np.divmod(ids - ring.steps.start, ring.envs)
    first_rows = np.clip(rows - offsets, burn_in, len(ring) // ring.envs - length)
    return (ring.steps.start + first_rows * ring.envs + envs)[:, None] + np.arange(length)[:, None] * ring.envs


class Subsequences:
    """The steps of `ids`, with `burn_in` earlier ones, and the later ones that their n-step `windows` reach.

    `restart` marks the steps that begin an episode, or a subsequence. For each transition, `last` is the index of its
    window's last step, counted from the first of `ids` as `[time * count]`.
    """

    def __init__(self, ring: Ring, ids: np.ndarray, burn_in: int, windows: Windows) -> None:
        _, length, count = ids.shape
        after = windows.ids.shape[-1] - 1
        self._ring, self._last_ids = ring, windows.ids[..., -1]
        all_ids = ids[:, :1] + np.arange(-burn_in, length + after)[:, None] * ring.envs
        self._ids = np.where(all_ids < ring.steps.end, all_ids, ids[:, -1:])  # pads past the buffer's end
        self._outside = np.delete(self._ids, slice(burn_in, burn_in + length), 1)
        self.restart = np.diff(ring.episode_of(self._ids), axis=1, prepend=-1) != 0
        ahead = (self._last_ids - windows.ids[..., 0]) // ring.envs
        self.last = (np.arange(length * count) + ahead * count).astype(np.int32)

    def read(self, name: str) -> Nest:
        return self._ring.read(name, self._ids)

    def read_outside(self, name: str) -> Nest:
        """Only the burn-in and the later steps, or None if there are none."""
        return self._ring.read(name, self._outside) if self._outside.size else None

    def read_last(self, name: str) -> Nest:
        return self._ring.read(name, self._last_ids)

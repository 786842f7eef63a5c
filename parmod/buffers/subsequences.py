"""Subsequences of one env's steps for recurrent agents. They cross episodes, so none needs padding."""

import numpy as np

from parmod.buffers.hindsight import Hindsight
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
    window's last step, counted from the first of `ids` as `[time * count]`. `goal_steps` come from any hindsight.
    """

    def __init__(
        self, ring: Ring, ids: np.ndarray, burn_in: int, windows: Windows, goal_steps: np.ndarray | None = None
    ) -> None:
        _, length, count = ids.shape
        times = np.arange(-burn_in, length + windows.ids.shape[-1] - 1)
        self._ring, self._last_ids = ring, windows.ids[..., -1]
        all_ids = ids[:, :1] + times[:, None] * ring.envs
        self._ids = np.where(all_ids < ring.steps.end, all_ids, ids[:, -1:])  # pads past the buffer's end
        self._is_outside = (times < 0) | (times >= length)
        self.restart = np.diff(ring.episode_of(self._ids), axis=1, prepend=-1) != 0
        ahead = (self._last_ids - windows.ids[..., 0]) // ring.envs
        self.last = (np.arange(length * count) + ahead * count).astype(np.int32)
        # A step outside matters only in the episode of the nearest one inside, so it takes that one's goal.
        self._goal_steps = (
            np.full(all_ids.shape, -1) if goal_steps is None else goal_steps[:, times.clip(0, length - 1)]
        )
        self.is_relabelled = self._goal_steps >= 0

    def read(self, name: str) -> Nest:
        return self._ring.read(name, self._ids)

    def read_last(self, name: str) -> Nest:
        return self._ring.read(name, self._last_ids)

    def outside_obs(self) -> Nest:
        """Only of the burn-in and the later steps, or None if there are none."""
        if not self._is_outside.any():
            return None
        obs, goal_steps = self._ring.read("obs", self._ids[:, self._is_outside]), self._goal_steps[:, self._is_outside]
        if (chosen := goal_steps >= 0).any():
            obs["desired_goal"][chosen] = self._achieved("next_obs", goal_steps[chosen])
        return obs

    def rewards(self, hindsight: Hindsight | None) -> tuple[np.ndarray, np.ndarray]:
        """The env's reward before each step, and at the end of each window, for the goals that they now have."""
        before, last, chosen = self.read("previous_reward"), self.read_last("env_reward"), self.is_relabelled
        if hindsight and chosen.any():
            ids, goals = self._ids[chosen], self._achieved("next_obs", self._goal_steps[chosen])
            paid = hindsight.rewards(self._achieved("obs", ids), goals)
            before[chosen] = np.where(ids == self._ring.episode_of(ids), 0, paid)
            goal_steps = self._goal_steps[:, ~self._is_outside].reshape(last.shape)
            pairs = self._last_ids[goal_steps >= 0], goal_steps[goal_steps >= 0]
            last[goal_steps >= 0] = hindsight.rewards(*(self._achieved("next_obs", steps) for steps in pairs))
        return before, last

    def _achieved(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self._ring.read(name, ids, "achieved_goal")

"""Reads the task's own rewards from beneath an env's reward wrappers."""

from typing import Any

import gymnasium as gym
import numpy as np

from parmod.utils import wrappers


class _Tap:
    env: Any
    paid: Any = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.paid = self.paid + np.array(result[1], np.float64).ravel()  # an outer wrapper may take several steps
        return result


class RewardTap(_Tap, gym.Wrapper):
    pass


class VectorRewardTap(_Tap, gym.vector.VectorWrapper):
    pass


def tap(env: Any) -> _Tap | None:
    """Put a tap under the innermost reward wrapper, if there is one."""
    changers: list[Any] = [layer for layer in wrappers.layers(env) if isinstance(layer, wrappers.CHANGE_REWARDS)]
    if not changers:
        return None
    inner = changers[-1].env
    if not isinstance(inner, _Tap):
        changers[-1].env = VectorRewardTap(inner) if isinstance(inner, gym.vector.VectorEnv) else RewardTap(inner)
    return changers[-1].env


class TaskRewards:
    """For a group's single envs, or for its vector env and the envs in that."""

    def __init__(self, envs: list[Any], vector_env: Any = None) -> None:
        taps = [(slice(None), tap(vector_env)), *((slice(row, row + 1), tap(env)) for row, env in enumerate(envs))]
        self._taps = [(rows, own) for rows, own in taps if own]

    def before_step(self) -> None:
        for _, own in self._taps:
            own.paid = 0.0

    def beneath(self, reward: np.ndarray) -> np.ndarray:
        reward = reward.copy() if self._taps else reward
        for rows, own in self._taps:
            reward[rows] = own.paid
        return reward

"""Reads the task's rewards as they were before an env's reward wrappers."""

from typing import Any

import gymnasium as gym
import numpy as np

from parmod.envs.normalization import KeepsObservations
from parmod.envs.validation import as_numbers
from parmod.utils import wrappers


class _Tap(KeepsObservations):
    """Sits under a reward wrapper, and adds up the rewards in `paid`.

    That is None if the env gave no single number, such as reward parts that the wrapper has yet to combine.
    """

    env: Any
    paid: Any = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        _, reward, *_ = result
        numbers, envs = as_numbers(reward), self.env.num_envs if isinstance(self.env, gym.vector.VectorEnv) else 1
        if self.paid is None or numbers is None or numbers.size != envs:
            self.paid = None
        else:
            self.paid = self.paid + numbers.astype(np.float64).ravel()  # an outer wrapper may take several steps
        return result


class RewardTap(_Tap, gym.Wrapper):
    pass


class VectorRewardTap(_Tap, gym.vector.VectorWrapper):
    pass


def _changes_rewards(layer: Any) -> bool:
    return isinstance(layer, wrappers.CHANGE_REWARDS) or type(layer).__name__ == "gym_reward_lambda"  # SuperSuit's


def _put_taps(env: Any) -> list[_Tap]:
    """Puts a tap under each reward wrapper. Returns them, from the outermost in."""
    changers: list[Any] = list(filter(_changes_rewards, wrappers.layers(env)))
    for changer in changers:
        if not isinstance(inner := changer.env, _Tap):
            changer.env = VectorRewardTap(inner) if isinstance(inner, gym.vector.VectorEnv) else RewardTap(inner)
    return [changer.env for changer in changers]


class TaskRewards:
    """The taps of a group's single envs, or of its vector env. `innermost_tap` lies under every wrapper."""

    def __init__(self, envs: list[Any], vector_env: Any = None, innermost_tap: Any = None) -> None:
        tapped = [(slice(None), vector_env), *((slice(row, row + 1), env) for row, env in enumerate(envs))]
        self._taps: list[tuple[slice, Any]] = [(rows, tap) for rows, env in tapped for tap in _put_taps(env)]
        if innermost_tap:
            self._taps.append((slice(None), innermost_tap))

    def __bool__(self) -> bool:
        return bool(self._taps)

    def before_step(self) -> None:
        for _, tap in self._taps:
            tap.paid = 0.0

    def unwrapped(self, reward: np.ndarray) -> np.ndarray:
        """`reward`, with each env's replaced by that of its innermost tap which saw a number."""
        reward = reward.copy() if self._taps else reward
        for rows, tap in self._taps:
            if tap.paid is not None:
                reward[rows] = tap.paid
        return reward

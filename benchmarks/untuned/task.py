"""A task in its owner's units, and the scale that scores it: 0 is the best blind policy, and 1 the scripted one."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

EPISODES, FIRST_SEED = 50, 10_000


class Task(gym.Env):
    """An episode is cut after `length` steps."""

    length: int
    info: dict[str, float] = {}  # of the last step

    def begin(self, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        """The reward, and whether the episode has terminated."""
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def expert(self) -> Any:
        """A good action, by a script."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self.begin(self.np_random)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated = self.advance(action, self.np_random)
        self.time += 1
        truncated = self.time == self.length and not terminated
        return self.observe(), float(reward), bool(terminated), truncated, dict(self.info)


def unbounded(size: int) -> Box:
    return Box(-np.inf, np.inf, (size,))


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


def within(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def mean_return(env: Task, policy: Callable[[Any], Any]) -> float:
    total = 0.0
    for seed in range(FIRST_SEED, FIRST_SEED + EPISODES):
        obs, ends = env.reset(seed=seed)[0], [False]
        while not any(ends):
            obs, reward, *ends, _ = env.step(policy(obs))
            total += reward
    return total / EPISODES


def floor_and_expert(env: Task) -> tuple[float, float]:
    """The returns that score 0 and 1. A blind policy acts at random, or always does the same."""
    space: Any = env.action_space
    space.seed(0)
    constants = range(space.n) if isinstance(space, Discrete) else np.linspace(space.low, space.high, 11)
    blind = [mean_return(env, lambda _, action=action: action) for action in constants]
    return max(mean_return(env, lambda _: space.sample()), *blind), mean_return(env, lambda _: env.expert())

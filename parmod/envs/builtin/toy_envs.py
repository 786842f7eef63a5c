"""Small envs that show one idea each."""

import operator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class BitFlip(gym.Env):
    """Flip one bit a step to match a goal, within `bits` steps. Every step short of the goal costs 1."""

    def __init__(self, bits: int = 15) -> None:
        self.bits = bits
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        )
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(0, 2, (2, self.bits), np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self.state[action] ^= 1
        self.steps += 1
        success = bool(self.compute_terminated(self.state, self.goal, {}))
        return self._observe(), success - 1.0, success, self.steps >= self.bits, {"is_success": success}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


class Lock(gym.Env):
    """One of two actions moves on at each position, and the other goes back to the start. Only the end pays.

    A failed episode always lasts the same time, so a constant bonus for staying alive is no help.
    """

    def __init__(self, length: int = 16) -> None:
        self.code = np.random.default_rng(0).integers(2, size=length)
        self.observation_space = spaces.Discrete(length + 1)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.position = self.steps = 0
        return self.position, {}

    def step(self, action: Any) -> Step:
        self.position = self.position + 1 if action == self.code[self.position] else 0
        self.steps += 1
        opened = self.position == len(self.code)
        return self.position, float(opened), opened, self.steps >= 3 * len(self.code), {"is_success": opened}


class ThreeTasks(gym.Env):
    """Answer ten cues. Task 0 always pays, task 1 pays for each cue's one right answer, and task 2 never pays."""

    _CUES, _ANSWERS, _LENGTH = 100, 8, 10

    def __init__(self) -> None:
        self.answers = np.random.default_rng(0).integers(self._ANSWERS, size=self._CUES)
        self.observation_space = spaces.MultiDiscrete([3, self._CUES])
        self.action_space = spaces.Discrete(self._ANSWERS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.task, self.steps = (options or {}).get("task", 1), 0
        return self._next_cue(), {}

    def step(self, action: Any) -> Step:
        pays = (True, action == self.answers[self.cue], False)[self.task]
        self.steps += 1
        return self._next_cue(), pays / self._LENGTH, self.steps == self._LENGTH, False, {}

    def _next_cue(self) -> np.ndarray:
        self.cue = self.np_random.integers(self._CUES)
        return np.array([self.task, self.cue])


def cartpole_without_velocity(**arguments: Any) -> gym.Env:
    """CartPole-v1, showing only the cart's position and the pole's angle."""
    return _showing_only(gym.make("CartPole-v1", disable_env_checker=True, **arguments), slice(0, 4, 2))


def pendulum_without_velocity(**arguments: Any) -> gym.Env:
    """Pendulum-v1, showing only the cosine and sine of its angle."""
    return _showing_only(gym.make("Pendulum-v1", disable_env_checker=True, **arguments), slice(0, 2))


def _showing_only(env: Any, shown: slice) -> gym.Env:
    space = spaces.Box(env.observation_space.low[shown], env.observation_space.high[shown])
    return gym.wrappers.TransformObservation(env, operator.itemgetter(shown), space)

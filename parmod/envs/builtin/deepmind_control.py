"""The DeepMind Control Suite (Tassa et al., 2018) as Gymnasium envs, such as `dmc/walker-walk`."""

import logging
import warnings
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.utils.errors import UsageError, import_extra

_LARGEST_SEED = 2**32


def _suite() -> ModuleType:
    placeholder = logging.NullHandler()  # without any handler, its import would give the root logger one
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="glfw")  # of a missing display, which only rendering needs
            return import_extra("dm_control.suite", "dmc", "DeepMind Control")
    finally:
        logging.root.removeHandler(placeholder)


def register_tasks() -> None:
    for domain, task in _suite().ALL_TASKS:
        if (name := f"dmc/{domain}-{task}-v0") not in gym.registry:
            gym.register(name, f"{__name__}:ControlTask", kwargs={"domain": domain, "task": task})


class ControlTask(gym.Env):
    """One task, with its observations joined into a vector. A step holds its action for `action_repeat` frames."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}

    def __init__(self, domain: str, task: str, action_repeat: int = 2, render_mode: str | None = None) -> None:
        if type(action_repeat) is not int or action_repeat < 1:
            raise UsageError(f"action_repeat must be a whole number of at least 1, not {action_repeat!r}.")
        # Seeded, since `lqr` draws its model here.
        self._env = _suite().load(domain, task, {"random": 0}, {"flat_observation": True})
        self.action_repeat, self.render_mode = action_repeat, render_mode
        self.metadata = self.metadata | {"render_fps": round(1 / (self._env.control_timestep() * action_repeat))}
        actions, [observations] = self._env.action_spec(), self._env.observation_spec().values()
        low, high = (np.broadcast_to(np.float32(bound), actions.shape) for bound in (actions.minimum, actions.maximum))
        self.action_space = gym.spaces.Box(low, high)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, observations.shape)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(_LARGEST_SEED))  # so that `np_random` decides all
        return _observation(self._env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = 0.0
        for _ in range(self.action_repeat):
            frame = self._env.step(action)
            reward += float(frame.reward)
            if frame.last():
                break
        terminated = bool(frame.discount == 0)
        return _observation(frame), reward, terminated, frame.last() and not terminated, {}

    def render(self) -> np.ndarray:
        return self._env.physics.render(camera_id=0)

    def close(self) -> None:
        self._env.close()


def _observation(frame: Any) -> np.ndarray:
    return frame.observation["observations"].astype(np.float32)

"""Gymnasium's HalfCheetah-v5, Hopper-v5 and Walker2d-v5 on `mujoco.batch`, from Gymnasium's own model files."""

from importlib import resources
from typing import Any, ClassVar

import numpy as np

from parmod.envs.mujoco_batch import MujocoBatchEnv


class _Runner(MujocoBatchEnv):
    """Paid for its speed along x. Its first three joints are x, the height and the torso's angle."""

    model_file: ClassVar[str]
    control_weight: ClassVar[float]
    max_episode_steps = 1000

    def __init__(self, num_envs: int) -> None:
        super().__init__(str(resources.files("gymnasium") / "envs/mujoco/assets" / self.model_file), num_envs)

    def run(self, action: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """The reward for speed, less the cost of the controls, and the info."""
        x = self.batch.qpos[:, 0]
        before = x.copy()
        self.simulate(action)
        speed, control_reward = (x - before) / self.dt, -self.control_weight * np.square(action).sum(1)
        info = {"x_position": x.copy(), "x_velocity": speed, "reward_forward": speed, "reward_ctrl": control_reward}
        return speed + control_reward, info


class HalfCheetah(_Runner):
    model_file, frame_skip, control_weight = "half_cheetah.xml", 5, 0.1

    def start(self, rows: np.ndarray) -> None:
        self.batch.qpos[rows] += self.np_random.uniform(-0.1, 0.1, (len(rows), self.model.nq))
        self.batch.qvel[rows] = self.np_random.normal(0, 0.1, (len(rows), self.model.nv))

    def observe(self) -> np.ndarray:
        return np.concatenate([self.batch.qpos[:, 1:], self.batch.qvel], 1)

    def advance(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        reward, info = self.run(action)
        return reward, np.zeros(self.num_envs, bool), info


class _Upright(_Runner):
    """Also paid 1 for each step after which it has not fallen."""

    frame_skip, control_weight = 4, 1e-3

    def is_upright(self, height: np.ndarray, angle: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def start(self, rows: np.ndarray) -> None:
        self.batch.qpos[rows] += self.np_random.uniform(-5e-3, 5e-3, (len(rows), self.model.nq))
        self.batch.qvel[rows] = self.np_random.uniform(-5e-3, 5e-3, (len(rows), self.model.nv))

    def observe(self) -> np.ndarray:
        return np.concatenate([self.batch.qpos[:, 1:], self.batch.qvel.clip(-10, 10)], 1)

    def advance(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        reward, info = self.run(action)
        is_upright = self.is_upright(*self.batch.qpos[:, 1:3].T)
        return reward + is_upright, ~is_upright, info | {"reward_survive": is_upright.astype(np.float64)}


class Hopper(_Upright):
    model_file = "hopper.xml"

    def is_upright(self, height: np.ndarray, angle: np.ndarray) -> np.ndarray:
        others = np.concatenate([self.batch.qpos[:, 2:], self.batch.qvel], 1)
        return (height > 0.7) & (np.abs(angle) < 0.2) & (np.abs(others) < 100).all(1)


class Walker2d(_Upright):
    model_file = "walker2d_v5.xml"

    def is_upright(self, height: np.ndarray, angle: np.ndarray) -> np.ndarray:
        return (height > 0.8) & (height < 2) & (np.abs(angle) < 1)

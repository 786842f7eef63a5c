"""Gymnasium's CartPole-v1, Pendulum-v1 and Acrobot-v1 as TensorEnvs, in float32."""

import contextlib
import math
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from parmod.envs.tensor_env import TensorEnv

Outcome = tuple[tf.Tensor, tf.Tensor, tf.Tensor, dict[str, Any]]


def _symmetric(*high: float) -> Box:
    return Box(-np.array(high, np.float32), np.array(high, np.float32))


def _wrapped(angle: tf.Tensor) -> tf.Tensor:
    """From -π to π."""
    return angle - 2 * math.pi * tf.round(angle / (2 * math.pi))


class _ClassicControl(TensorEnv):
    """The state is `[envs, numbers]`, laid out like that of Gymnasium's env."""

    original: ClassVar[str]
    start_range: ClassVar[tuple[float, ...]]  # each number starts within ± this

    def reset(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform((count, len(self.start_range)), seed, -1, 1) * self.start_range

    def render(self, state: np.ndarray) -> Any:
        with contextlib.closing(gym.make(self.original, render_mode="rgb_array").unwrapped) as env:
            env.reset(seed=0)
            vars(env)["state"] = state.astype(np.float64)
            return env.render()


class CartPole(_ClassicControl):
    """Balance a pole on a cart (Barto, Sutton and Anderson, 1983)."""

    original, start_range, max_episode_steps = "CartPole-v1", (0.05,) * 4, 500
    metadata = {"render_fps": 50}
    max_position, max_angle = 2.4, math.radians(12)

    def __init__(self) -> None:
        self.observation_space = _symmetric(2 * self.max_position, math.inf, 2 * self.max_angle, math.inf)
        self.action_space = Discrete(2)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return state

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> Outcome:
        gravity, mass, pole_mass, half_length, seconds = 9.8, 1.1, 0.1, 0.5, 0.02
        _, speed, angle, spin = tf.unstack(state, axis=1)
        sin, cos = tf.sin(angle), tf.cos(angle)
        push = (tf.where(action > 0, 10.0, -10.0) + pole_mass * half_length * spin * spin * sin) / mass
        spin_change = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass / mass * cos * cos))
        speed_change = push - pole_mass * half_length / mass * spin_change * cos
        state += seconds * tf.stack([speed, speed_change, spin, spin_change], 1)
        has_failed = (tf.abs(state[:, 0]) > self.max_position) | (tf.abs(state[:, 2]) > self.max_angle)
        return state, tf.ones_like(angle), has_failed, {}


class Pendulum(_ClassicControl):
    """Swing a pendulum up with a weak motor, under the gravity `g`."""

    original, start_range, max_episode_steps = "Pendulum-v1", (math.pi, 1.0), 200
    metadata = {"render_fps": 30}
    max_spin = 8.0

    def __init__(self, g: float = 10.0) -> None:
        self.g = g
        self.observation_space, self.action_space = _symmetric(1, 1, self.max_spin), _symmetric(2)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        angle, spin = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(angle), tf.sin(angle), spin], 1)

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> Outcome:
        (angle, spin), torque, seconds = tf.unstack(state, axis=1), action[:, 0], 0.05
        cost = tf.square(_wrapped(angle)) + 0.1 * tf.square(spin) + 0.001 * tf.square(torque)
        spin += seconds * (1.5 * self.g * tf.sin(angle) + 3 * torque)
        spin = tf.clip_by_value(spin, -self.max_spin, self.max_spin)
        return tf.stack([_wrapped(angle + seconds * spin), spin], 1), -cost, tf.zeros_like(cost, tf.bool), {}


class Acrobot(_ClassicControl):
    """Swing the tip of two links above a line, with a motor between them (Sutton, 1996)."""

    original, start_range, max_episode_steps = "Acrobot-v1", (0.1,) * 4, 500
    metadata = {"render_fps": 15}
    max_spins = (4 * math.pi, 9 * math.pi)

    def __init__(self) -> None:
        self.observation_space, self.action_space = _symmetric(1, 1, 1, 1, *self.max_spins), Discrete(3)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        shoulder, elbow, *spins = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(shoulder), tf.sin(shoulder), tf.cos(elbow), tf.sin(elbow), *spins], 1)

    def step(self, state: tf.Tensor, action: tf.Tensor, seed: tf.Tensor) -> Outcome:
        torque, seconds = tf.cast(action - 1, tf.float32), 0.2
        slopes = [self._slope(state, torque)]
        for share in (0.5, 0.5, 1.0):  # Runge-Kutta of the fourth order
            slopes.append(self._slope(state + share * seconds * slopes[-1], torque))
        state += seconds / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        angles, limit = _wrapped(state[:, :2]), tf.constant(self.max_spins)
        state = tf.concat([angles, tf.clip_by_value(state[:, 2:], -limit, limit)], 1)
        is_up = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1]) > 1
        return state, tf.cast(is_up, tf.float32) - 1, is_up, {}

    @staticmethod
    def _slope(state: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """Solves the equations of motion. Each link has a mass, a length and a moment of inertia of 1."""
        shoulder, elbow, shoulder_spin, elbow_spin = tf.unstack(state, axis=1)
        sin, cos, gravity = tf.sin(elbow), tf.cos(elbow), 9.8
        whole, shared, lower = 3.5 + cos, 1.25 + 0.5 * cos, 1.25  # the entries of the mass matrix
        lower_weight = 0.5 * gravity * tf.sin(shoulder + elbow)
        at_shoulder = sin * elbow_spin * (0.5 * elbow_spin + shoulder_spin) - lower_weight
        at_shoulder -= 1.5 * gravity * tf.sin(shoulder)
        at_elbow = torque - 0.5 * sin * tf.square(shoulder_spin) - lower_weight
        determinant = whole * lower - tf.square(shared)
        changes = lower * at_shoulder - shared * at_elbow, whole * at_elbow - shared * at_shoulder
        return tf.stack([shoulder_spin, elbow_spin, *(change / determinant for change in changes)], 1)

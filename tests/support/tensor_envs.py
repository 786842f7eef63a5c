"""TensorEnvs whose steps can be worked out by hand."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete

import parmod as pm


class Homing(pm.TensorEnv):
    observation_space, action_space, max_episode_steps = Box(-5, 5, (1,)), Box(-0.2, 0.2, (1,)), 20

    def reset(self, count, seed):
        return tf.random.stateless_uniform((count, 1), seed, -1, 1)

    def observe(self, state):
        return state

    def step(self, state, action, seed):
        state += action
        return state, -tf.abs(state[:, 0]), tf.zeros(len(state), tf.bool), {}


class Walker(NamedTuple):
    place: tf.Tensor
    paid: tf.Tensor


class Corridor(pm.TensorEnv):
    """Step left, stay or step right among the places 1 to 5. The last ends it, and a mask guards the first."""

    observation_space = Dict([("place", Discrete(5, start=1)), ("paid", Box(-np.inf, np.inf, (1,)))])
    action_space, max_episode_steps = Discrete(3, start=-1), 7

    def reset(self, count, seed):
        return Walker(tf.random.stateless_uniform([count], seed, 1, 4, tf.int32), tf.zeros(count, tf.float64))

    def observe(self, state):
        allowed = tf.stack([state.place > 1, state.place > 0, state.place > 0], 1)
        return {"place": state.place, "paid": state.paid[:, None]}, {"action_mask": allowed}

    def step(self, state, action, seed):
        place = state.place + action
        reward = tf.cast(place, tf.float64) / 10 + tf.random.stateless_uniform(place.shape, seed, dtype=tf.float64)
        at_wall = tf.where(place == 1, reward, np.nan)
        info = {"is_success": place == 5, "place": place, "wall": {"pay": at_wall}}
        return Walker(place, state.paid + reward), reward, place == 5, info

    def render(self, state):
        return np.full((16, 16, 3), 50 * state.place, np.uint8)

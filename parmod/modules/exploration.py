"""Picking from Q-values, and acting on them."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.agent import Context


def epsilon_greedy(action: np.ndarray, epsilon: float, choices: Any, ctx: Context) -> np.ndarray:
    """Replaces a share `epsilon` of the greedy actions, in place, with any of the allowed ones."""
    draws = ctx.rng.random(len(action))
    if min(draws.tolist(), default=1) < epsilon:  # for a few envs, faster than NumPy
        explores = draws < epsilon
        scores = ctx.rng.random((len(explores), choices))
        action[explores] = (scores if ctx.mask is None else scores + ctx.mask).argmax(-1)[explores]
    return action


def value_of(action: tf.Tensor, q_values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(q_values * tf.one_hot(action, q_values.shape[-1]), -1)


def only_allowed(scores: np.ndarray, mask: Any) -> np.ndarray:
    return np.where(True if mask is None else mask, scores, -np.inf)


def q_estimates(q_values: np.ndarray, mask: Any) -> dict[str, np.ndarray]:
    allowed = only_allowed(q_values, mask)
    return {"values": allowed.max(-1), "q_values": allowed}

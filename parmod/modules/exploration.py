"""Acting at random, and on Q-values."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.agent import Context
from parmod.utils.nest import Nest, map_nest
from parmod.utils.spaces import Space


def epsilon_greedy(action: np.ndarray, epsilon: float, choices: Any, ctx: Context) -> np.ndarray:
    """Replaces a share `epsilon` of the greedy actions, in place, with any of the allowed ones."""
    draws = ctx.rng.random(len(action))
    if min(draws.tolist(), default=1) < epsilon:  # for a few envs, faster than NumPy
        explores = draws < epsilon
        scores = ctx.rng.random((len(explores), choices))
        action[explores] = (scores if ctx.mask is None else scores + ctx.mask).argmax(-1)[explores]
    return action


def uniform_actions(spaces: Nest, rng: np.random.Generator, count: int, mask: np.ndarray | None = None) -> Nest:
    """Any of the allowed actions, each as likely as the others."""
    start = 0

    def draw(space: Space) -> np.ndarray:
        nonlocal start
        if space.kind == "box":
            start, low, high = start + space.size, np.maximum(space.low, -1e3), np.minimum(space.high, 1e3)
            return rng.uniform(low, high, (count, *space.shape)).astype(np.float32)
        if mask is None:
            return rng.integers(space.sizes, size=(count, *space.shape))
        edges = start + np.cumsum([0, *np.ravel(space.sizes)])
        start, scores = int(edges[-1]), rng.random(mask.shape) + mask
        chosen = [scores[:, low:high].argmax(-1) for low, high in itertools.pairwise(edges)]
        return np.stack(chosen, -1).reshape(count, *space.shape)

    return map_nest(draw, spaces)


def value_of(action: tf.Tensor, q_values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(q_values * tf.one_hot(action, q_values.shape[-1]), -1)


def only_allowed(scores: np.ndarray, mask: Any) -> np.ndarray:
    return np.where(True if mask is None else mask, scores, -np.inf)


def q_estimates(q_values: np.ndarray, mask: Any) -> dict[str, np.ndarray]:
    allowed = only_allowed(q_values, mask)
    return {"values": allowed.max(-1), "q_values": allowed}

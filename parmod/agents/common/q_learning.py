"""Acting on Q-values."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.context import Context
from parmod.modules.distributions import masked


def epsilon_choices(epsilon: float, count: int, actions: int, ctx: Context) -> np.ndarray | None:
    """The noise of `epsilon_greedy`: for each env a random allowed action with probability `epsilon`, and else -1.

    It is None if no env explores, which makes the step quicker.
    """
    if ctx.greedy and not epsilon:
        return None
    draws = ctx.rng.random(count)
    if min(draws.tolist(), default=1) >= epsilon:  # for a few envs, faster than NumPy
        return None
    scores = ctx.rng.random((count, actions))
    choices = (scores if ctx.mask is None else scores + ctx.mask).argmax(-1).astype(np.int32)
    choices[draws >= epsilon] = -1
    return choices


def epsilon_greedy(q_values: tf.Tensor, choices: tf.Tensor | None, mask: Any) -> tf.Tensor:
    """The best allowed action, except where `epsilon_choices` has drawn one."""
    greedy = tf.argmax(masked(q_values, mask), -1, tf.int32)
    return greedy if choices is None else tf.where(choices < 0, greedy, choices)


def value_of(action: tf.Tensor, q_values: tf.Tensor) -> tf.Tensor:
    """Each row's Q-value at its action."""
    return tf.reduce_sum(q_values * tf.one_hot(action, q_values.shape[-1]), -1)


def q_estimates(q_values: tf.Tensor, mask: Any) -> dict[str, tf.Tensor]:
    """The `estimates` of an agent that is greedy in these Q-values."""
    return {"values": tf.reduce_max(masked(q_values, mask), -1), "q_values": q_values}

"""Acting on Q-values."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.context import Context
from parmod.modules.distributions import masked


def epsilon_choices(epsilon: float, count: int, actions: int, ctx: Context) -> np.ndarray:
    """The noise of `epsilon_greedy`: for each env a random allowed action with probability `epsilon`, and else -1."""
    choices = np.empty(count, np.int32)
    choices.fill(-1)  # for a few envs, faster than np.full
    if ctx.greedy and not epsilon:
        return choices
    draws = ctx.rng.random(count)
    if min(draws.tolist(), default=1) < epsilon:  # and this than NumPy's min
        explores, scores = draws < epsilon, ctx.rng.random((count, actions))
        choices[explores] = (scores if ctx.mask is None else scores + ctx.mask).argmax(-1)[explores]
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

"""Acting on Q-values."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.context import Context
from parmod.modules.distributions import masked
from parmod.modules.returns import linear_schedule
from parmod.utils.schedules import ramp_lengths


def epsilon_at(config: Any, env_steps: int) -> float:
    """The setting `epsilon`, which falls to `final_epsilon` over `explore_steps`."""
    length = ramp_lengths()["explore_steps"] if config.explore_steps is None else config.explore_steps  # outside a job
    return linear_schedule(config.epsilon, config.final_epsilon, length, env_steps)


def epsilon_ranks(epsilon: float, count: int, actions: int, ctx: Context) -> np.ndarray | None:
    """The noise of `epsilon_greedy`: with probability `epsilon` an env's actions ranked at random from 1, or else 0s.

    It needs no mask, so it can be drawn before a rollout. It is None if no env explores, which makes the step quicker.
    """
    if ctx.greedy and not epsilon:
        return None
    draws = ctx.rng.random(count)
    if min(draws.tolist(), default=1) >= epsilon:  # for a few envs, faster than NumPy
        return None
    ranks = ctx.rng.random((count, actions)).argsort().argsort() + 1
    return (ranks * (draws < epsilon)[:, None]).astype(np.float32)


def epsilon_greedy(q_values: tf.Tensor, ranks: tf.Tensor | None, mask: Any) -> tf.Tensor:
    """The best allowed action, by `epsilon_ranks` where an env has them, and else by the Q-values."""
    return tf.argmax(masked(q_values if ranks is None else tf.where(ranks > 0, ranks, q_values), mask), -1, tf.int32)


def value_of(action: tf.Tensor, q_values: tf.Tensor) -> tf.Tensor:
    """Each row's Q-value at its action."""
    return tf.reduce_sum(q_values * tf.one_hot(action, q_values.shape[-1]), -1)


def q_estimates(q_values: tf.Tensor, mask: Any) -> dict[str, tf.Tensor]:
    """The `estimates` of an agent that is greedy in these Q-values."""
    return {"values": tf.reduce_max(masked(q_values, mask), -1), "q_values": q_values}

"""TD-MPC2's losses. Rows are the steps of a minibatch's sequences, as `[horizon * batch, ...]`."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.tdmpc2.model import two_hot


def step_weights(valid: tf.Tensor, weight: Any, rho: float) -> tf.Tensor:
    """Step t counts `rho ** t`, and those past an episode's end do not. A weighted sum of rows is then a mean.

    `valid` is `[horizon, batch]`, and `weight` has the importance weights of prioritized replay.
    """
    horizon, batch = valid.shape
    decay = rho ** np.arange(horizon, dtype=np.float32)[:, None]
    return tf.reshape(tf.cast(valid, tf.float32) * weight * decay / (horizon * batch), [-1])


def consistency_loss(predicted: tf.Tensor, encoded: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The mean squared error of the next latent states."""
    return tf.reduce_sum(weights * tf.reduce_mean(tf.square(predicted - encoded), -1))


def two_hot_loss(logits: tf.Tensor, target: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The cross-entropy of a reward or a value."""
    return -tf.reduce_sum(weights[:, None] * two_hot(target, logits.shape[-1]) * tf.nn.log_softmax(logits))


def termination_loss(logit: tf.Tensor, terminated: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(weights * tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(terminated, tf.float32), logit))


def policy_loss(q: tf.Tensor, log_prob: tf.Tensor, q_range: Any, entropy_weight: Any, weights: tf.Tensor) -> tf.Tensor:
    """Values count as a share of their range, so that one `entropy_weight` suits all tasks."""
    return tf.reduce_sum(weights * (entropy_weight * log_prob - q / q_range))


def central_range(values: tf.Tensor) -> tf.Tensor:
    """The 95th less the 5th percentile, but at least 1."""
    rank = round(0.05 * (values.shape[0] - 1)) + 1
    high, negated_low = (tf.math.top_k(signed, rank).values[-1] for signed in (values, -values))
    return tf.maximum(high + negated_low, 1.0)

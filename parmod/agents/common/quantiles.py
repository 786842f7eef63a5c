"""Quantile regression (Dabney et al., 2018), which learns a return's distribution as equally likely atoms."""

import numpy as np
import tensorflow as tf


def huber(errors: tf.Tensor) -> tf.Tensor:
    """Huber's loss: quadratic within 1 of zero, and linear beyond."""
    return tf.where(tf.abs(errors) < 1, 0.5 * tf.square(errors), tf.abs(errors) - 0.5)


def quantile_loss(atoms: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Each row's quantile Huber loss: the mean over all pairs of an atom `[batch, n]` and a target `[batch, m]`.

    Atom i stands for the quantile (i + 1/2) / n, so a target above it pulls with that weight, and one below with the
    rest.
    """
    levels = (np.arange(atoms.shape[-1], dtype=np.float32)[:, None] + 0.5) / atoms.shape[-1]
    errors = targets[:, None, :] - atoms[:, :, None]
    return tf.reduce_mean(tf.where(errors < 0, 1 - levels, levels) * huber(errors), (1, 2))

"""TD-MPC2's world model: an encoder, and the dynamics, reward, termination and Q-functions of its latent state."""

from typing import Any

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents.common import NormalisedMLP
from parmod.agents.common.layer_norm import layer_norm
from parmod.modules.torso import Makers, Network

SIMPLEX = 8  # entries of the latent state that share a softmax
_REACH = 10.0  # of the bins, on the symlog scale


def bin_values(bins: int) -> np.ndarray:
    """They are evenly spaced on the symlog scale."""
    symlog = np.linspace(-_REACH, _REACH, bins)
    return (np.sign(symlog) * np.expm1(np.abs(symlog))).astype(np.float32)


def two_hot(value: tf.Tensor, bins: int) -> tf.Tensor:
    """Splits each value between its two nearest bins, so that their mean is that value.

    The paper splits and averages symlogs, by which a rare large reward counts for less than it is worth.
    """
    centres = bin_values(bins)
    gaps = np.diff(centres)
    offset = tf.clip_by_value(value, centres[0], centres[-1])[..., None] - centres
    return tf.nn.relu(1 - tf.maximum(-offset / np.r_[gaps[:1], gaps], offset / np.r_[gaps, gaps[-1:]]))


def expectation(logits: tf.Tensor) -> tf.Tensor:
    """Far bins that were never a target keep equal logits, and so cancel their mirror images."""
    return tf.reduce_sum(tf.nn.softmax(logits) * bin_values(logits.shape[-1]), -1)


class SimNorm(tf.Module):
    """Layer normalisation, and then a softmax over each group of entries. It keeps the latent state bounded."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scale, self.offset = tf.Variable(tf.ones(size)), tf.Variable(tf.zeros(size))

    def __call__(self, raw: tf.Tensor) -> tf.Tensor:
        simplices = tf.nn.softmax(tf.reshape(layer_norm(raw, self.scale, self.offset), (-1, SIMPLEX)))
        return tf.reshape(simplices, (-1, raw.shape[-1]))


class Critics(tf.Module):
    """Two Q-functions of a latent state and an action, each as logits over the bins."""

    def __init__(self, inputs: int, config: Any) -> None:
        super().__init__()
        self.heads = [_starting_at_zero(NormalisedMLP(inputs, config.hidden, config.bins)) for _ in range(2)]

    def __call__(self, latent: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        inputs = tf.concat([latent, action], -1)
        return [head(inputs) for head in self.heads]

    def mean_value(self, latent: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        first, second = map(expectation, self(latent, action))
        return (first + second) / 2

    def lower_value(self, latent: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.minimum(*map(expectation, self(latent, action)))


class WorldModel(tf.Module):
    """Actions are flat and in [-1, 1]. Nothing decodes a latent state: it only has to predict returns."""

    def __init__(self, makers: Makers, action_size: int, config: Any) -> None:
        super().__init__()
        inputs = config.latent_size + action_size
        self.encoder, self.encoder_norm = Network(makers, config.latent_size), SimNorm(config.latent_size)
        self.dynamics = NormalisedMLP(inputs, config.hidden, config.latent_size)
        self.dynamics_norm = SimNorm(config.latent_size)
        self.outcome = _starting_at_zero(NormalisedMLP(inputs, config.hidden, config.bins + 1))
        self.critics = Critics(inputs, config)

    def encode(self, obs: pm.Nest) -> tf.Tensor:
        return self.encoder_norm(self.encoder(obs))

    def next_latent(self, latent: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return self.dynamics_norm(self.dynamics(tf.concat([latent, action], -1)))

    def outcome_logits(self, latent: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Those of the step's reward over the bins, and that of its termination."""
        logits = self.outcome(tf.concat([latent, action], -1))
        return logits[:, :-1], logits[:, -1]

    def step(self, latent: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The next latent state, the expected reward, and the probability of termination."""
        reward, termination = self.outcome_logits(latent, action)
        return self.next_latent(latent, action), expectation(reward), tf.sigmoid(termination)


def _starting_at_zero(network: NormalisedMLP) -> NormalisedMLP:
    """Even logits stand for a value of 0."""
    last = network.linear.layers[-1]
    for variable in (last.kernel, last.bias):
        variable.assign(tf.zeros(variable.shape))
    return network

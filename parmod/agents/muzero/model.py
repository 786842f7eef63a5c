"""MuZero's representation, dynamics and prediction networks, with categorical values and rewards."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs.fast import fast
from parmod.modules.networks import MLP, encoder
from parmod.modules.normalizer import Normalizer
from parmod.modules.training import encode
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec

_EPSILON = 0.001


def squash(value: Any) -> tf.Tensor:
    return tf.sign(value) * (tf.sqrt(tf.abs(value) + 1) - 1) + _EPSILON * value


def unsquash(value: Any) -> tf.Tensor:
    """The root of squash's quadratic, in the form that does not cancel in float32."""
    shifted = tf.abs(value) + 1 + _EPSILON
    return tf.sign(value) * (tf.square(2 * shifted / (1 + tf.sqrt(1 + 4 * _EPSILON * shifted))) - 1)


def two_hot(value: Any, support: int) -> tf.Tensor:
    """Splits the squashed value between the two nearest of the integers from -support to support."""
    position = tf.clip_by_value(squash(value), -support, support)[..., None]
    return tf.nn.relu(1 - tf.abs(position - np.arange(-support, support + 1, dtype=np.float32)))


def expectation(logits: tf.Tensor) -> tf.Tensor:
    support = logits.shape[-1] // 2
    return unsquash(tf.reduce_sum(tf.nn.softmax(logits) * np.arange(-support, support + 1, dtype=np.float32), -1))


def _standardised(latent: tf.Tensor) -> tf.Tensor:
    centred = latent - tf.reduce_mean(latent, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-4)


class Model(tf.Module):
    """With `value_prefix`, the reward head has a memory, and predicts the sum of the rewards since it was cleared."""

    transient = ("config", "actions")

    def __init__(self, spec: Spec, config: Any, normalizer: Normalizer) -> None:
        super().__init__()
        self.config, self.actions = config, spec.discrete_actions("muzero")
        latent, hidden, bins = config.latent_size, config.hidden, 2 * config.support + 1
        self.encoder, features = encoder(spec, config.model, config.model_kwargs, normalizer)
        self._normalize = normalizer.__call__  # as a method, since the statistics are the agent's
        self.representation = MLP(features, hidden, latent)
        self.dynamics = MLP(latent + self.actions, hidden, latent + (latent if config.value_prefix else bins))
        self.prediction = MLP(latent, hidden, self.actions + bins, output_gain=0.01)
        if config.value_prefix:
            self.memory, self.prefix = MLP(2 * latent, (), 2 * latent), MLP(latent, hidden, bins, output_gain=0.01)
        if config.consistency_weight:
            self.projector, self.predictor = MLP(latent, hidden, latent), MLP(latent, hidden, latent)

    def represent(self, obs: Nest) -> tf.Tensor:
        return _standardised(self.representation(encode(self.encoder, self._normalize(obs))))

    def predict(self, latent: tf.Tensor) -> list[tf.Tensor]:
        """Policy logits and value logits."""
        return tf.split(self.prediction(latent), [self.actions, 2 * self.config.support + 1], -1)

    def advance(self, latent: tf.Tensor, memory: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The next latent state, the next memory, and the logits of the reward or of the value prefix."""
        outputs = self.dynamics(tf.concat([latent, tf.one_hot(action, self.actions)], -1))
        change, rest = outputs[:, : self.config.latent_size], outputs[:, self.config.latent_size :]
        if self.config.value_prefix:
            gate, candidate = tf.split(self.memory(tf.concat([memory, rest], -1)), 2, -1)
            memory += tf.sigmoid(gate) * (tf.tanh(candidate) - memory)
            rest = self.prefix(memory)
        return _standardised(latent + change), memory, rest

    # The search's two calls. Its state is the latent one, and with a value prefix also the memory, prefix and depth.

    @fast
    def root(self, obs: Nest) -> tuple[tf.Tensor, ...]:
        latent = self.represent(obs)
        logits, value = self.predict(latent)
        state = tf.pad(latent, [[0, 0], [0, self.config.latent_size + 2]]) if self.config.value_prefix else latent
        return state, logits, expectation(value)

    @fast
    def child(self, state: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, ...]:
        if self.config.value_prefix:
            latent, memory, before, depth = tf.split(state, [self.config.latent_size] * 2 + [1, 1], -1)
            latent, memory, outputs = self.advance(latent, memory, action)
            prefix = expectation(outputs)[:, None]
            goes_on = tf.cast(depth + 1 < self.config.unroll, tf.float32)  # it is trained for no more than one unroll
            state = tf.concat([latent, goes_on * tf.concat([memory, prefix, depth + 1], -1)], -1)
            reward = (prefix - before)[:, 0]
        else:
            state, _, outputs = self.advance(state, state, action)
            latent, reward = state, expectation(outputs)
        logits, value = self.predict(latent)
        return state, logits, expectation(value), reward

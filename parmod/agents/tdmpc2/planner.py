"""Model predictive path integral control (MPPI; Williams et al., 2017), as TensorFlow code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf

_LEAST_WEIGHT = 1e-12  # keeps the mean of all samples where their scores are equal


@dataclass(frozen=True)
class Planner:
    """`step(state, action)` gives the next state, the reward and the probability of termination.

    `value(state)` is the return from the horizon on. States and actions are `[rows, size]`, and actions lie in [-1, 1].
    """

    step: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor, tf.Tensor]]
    value: Callable[[tf.Tensor], tf.Tensor]
    gamma: float
    elites: int
    temperature: float
    initial_std: float
    min_std: float

    def plan(self, state: tf.Tensor, mean: tf.Tensor, noises: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """The `[horizon, actions]` mean and deviation of a Gaussian over the best action sequences from one state.

        Each iteration has its standard normal noise, shaped `[samples, horizon, actions]`.
        """
        std = self.initial_std
        for noise in noises:
            sequences = tf.clip_by_value(mean + std * noise, -1.0, 1.0)
            weights = self._weights(self.returns(state, sequences))[:, None, None]
            mean = tf.reduce_sum(weights * sequences, 0)
            std = tf.maximum(tf.sqrt(tf.reduce_sum(weights * tf.square(sequences - mean), 0)), self.min_std)
        return mean, std

    def returns(self, state: tf.Tensor, sequences: tf.Tensor) -> tf.Tensor:
        """The predicted return of each sequence."""
        state, total, discount = tf.tile(state, (sequences.shape[0], 1)), 0.0, 1.0
        for action in tf.unstack(sequences, axis=1):
            state, reward, termination = self.step(state, action)
            total += discount * reward
            discount *= self.gamma * (1 - termination)
        return total + discount * self.value(state)

    def _weights(self, returns: tf.Tensor) -> tf.Tensor:
        """Each elite's exponentiated return, less the runner-up's: so a plan does not jump when two samples swap."""
        leading = tf.math.top_k(returns, self.elites + 1).values
        weights = tf.exp(self.temperature * (returns - leading[0])) - tf.exp(
            self.temperature * (leading[-1] - leading[0])
        )
        weights = tf.maximum(weights, _LEAST_WEIGHT)
        return weights / tf.reduce_sum(weights)

"""Critics that learn in standard units: a value in the env's units is `offset + scale * prediction`.

To take a constant from each reward would change the task wherever episodes can end. To take one from each value does
not, and it removes a constant cost or pay just as well.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from parmod.graphs import freezing
from parmod.graphs.weights import VariableViews
from parmod.modules.arrays import array_module, as_float64
from parmod.modules.base import Batch
from parmod.modules.normalizer import FIXED

__all__ = ["RewardScale", "TargetScale"]

_LARGEST_REWARD = 10.0  # in standard units
_RECENT = 0.05  # a rollout's share of an average that forgets
_ROUNDING = 1e-5  # as a share of the rewards' size: a smaller spread is that of float32's n-step sums


class _ValueScale(tf.Module):
    transient = ("enabled",)

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        if enabled:
            self.offset, self.scale = tf.Variable(0.0, trainable=False), tf.Variable(1.0, trainable=False)

    @property
    def _learns(self) -> bool:
        return self.enabled and not freezing.is_marked_frozen(self.offset)

    def to_env(self, prediction: Any) -> Any:
        """A critic's output in the env's units."""
        return self.offset + self.scale * prediction if self.enabled else prediction


class RewardScale(_ValueScale):
    """For replay. It rewrites a minibatch's rewards, so that any TD target from them is in standard units.

    `offset` is the one value that fits all transitions so far on average. A reward becomes that value's TD error, over
    `scale`: the errors' root mean square, or a tenth of the largest where rewards are sparse.
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__(enabled)
        if enabled:
            self.largest_error = tf.Variable(0.0, trainable=False)
            self.products = tf.Variable(np.zeros((3, 3)), trainable=False)  # summed, of 1, reward and 1 - discount

    @property
    def is_used(self) -> bool:
        """Whether it has seen a transition, or is not meant to."""
        return not self._learns or bool(self.products.numpy()[0, 0])

    def update(self, reward: Any, discount: Any) -> None:
        """Merge transitions into the statistics, as TensorFlow code."""
        if not self._learns:
            return
        reward, decay = (tf.cast(tf.reshape(column, [-1]), tf.float64) for column in (reward, 1 - discount))
        columns = tf.stack([tf.ones_like(reward), reward, decay])
        sums = self.products.assign_add(tf.reduce_sum(columns[:, None] * columns, -1))
        offset = tf.math.divide_no_nan(sums[0, 1], sums[0, 2])
        squared_error = (sums[1, 1] - 2 * offset * sums[1, 2] + offset**2 * sums[2, 2]) / sums[0, 0]
        error, size = (tf.cast(tf.sqrt(tf.abs(x)), tf.float32) for x in (squared_error, sums[1, 1] / sums[0, 0]))
        largest = tf.maximum(self.largest_error, tf.cast(tf.reduce_max(tf.abs(reward - offset * decay)), tf.float32))
        scale = tf.where(error > _ROUNDING * size, tf.maximum(error, largest / _LARGEST_REWARD), size)
        self.largest_error.assign(largest)
        is_fixed = sums[0, 0] >= FIXED
        self.offset.assign(tf.where(is_fixed, self.offset, tf.cast(offset, tf.float32)))
        self.scale.assign(tf.where(is_fixed, self.scale, scale))

    def standard_reward(self, reward: Any, discount: Any) -> tf.Tensor:
        """The reward with which the same `discount` gives TD targets in standard units."""
        return tf.math.divide_no_nan(reward - (1 - discount) * self.offset, self.scale) if self.enabled else reward

    def __call__(self, batch: Batch) -> Batch:
        """Merge a minibatch into the statistics, and return it with standard rewards. This is TensorFlow code."""
        if not self.enabled:
            return batch
        self.update(batch["reward"], batch["discount"])
        return batch | {"reward": self.standard_reward(batch["reward"], batch["discount"])}


class _Statistics(NamedTuple):
    offset: np.float32
    scale: np.float32
    rollouts: np.float32


class TargetScale(_ValueScale):
    """For rollouts: MAPPO's value normalisation (Yu et al., 2022), by the mean and deviation of the value targets.

    The paper's averages forget nothing. Here `offset` follows the recent rollouts, or the values' whole rise would
    count as their spread. `scale` rises as quickly, but falls slowly, so that a solved task's noise is not magnified.
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__(enabled)
        if enabled:
            self.rollouts = tf.Variable(0.0, trainable=False)

    def _read(self) -> _Statistics:
        """One call for all is quicker than one `numpy()`."""
        if not tf.executing_eagerly():
            return _Statistics(*map(tf.convert_to_tensor, (self.offset, self.scale, self.rollouts)))
        return _Statistics(*map(np.float32, VariableViews([self.offset, self.scale, self.rollouts]).views()))

    def start(self, reward: np.ndarray, terminated: np.ndarray, gamma: float) -> None:
        """Before the first targets, every state gets the one value that fits these steps on average."""
        if self._learns and not self._read().rollouts:
            decay = np.mean(1 - gamma * ~terminated)
            self.offset.assign(np.float32(reward.mean(dtype=np.float64) / decay if decay else 0))
            self.scale.assign(0.0)

    def update(self, target: np.ndarray) -> None:
        """Merge a rollout's value targets, in the env's units, into the statistics."""
        if not self._learns:
            return
        xp, (offset, scale, rollouts, recent) = array_module(target), as_float64(*self._read(), _RECENT)
        slow = 1 / (rollouts + 1)
        quick = xp.maximum(slow, recent)
        offset = offset + quick * (xp.mean(target, dtype=np.float64) - offset)
        deviation = xp.sqrt(xp.mean(xp.square(xp.asarray(target, np.float64) - offset)))
        share = xp.where(scale == 0, xp.ones_like(slow), xp.where(deviation > scale, quick, slow))
        self.offset.assign(xp.asarray(offset, np.float32), read_value=False)
        self.scale.assign(xp.asarray(scale + share * (deviation - scale), np.float32), read_value=False)
        self.rollouts.assign(xp.asarray(rollouts + 1, np.float32), read_value=False)

    def standard_difference(self, difference: np.ndarray) -> np.ndarray:
        """Such as an advantage, from the env's units to standard ones."""
        if not self.enabled:
            return difference
        scale = self._read().scale
        return difference / array_module(scale).where(scale == 0, np.float32(1), scale)

    def __call__(self, target: np.ndarray) -> np.ndarray:
        """Merge value targets into the statistics, and return them in standard units."""
        self.update(target)
        return self.standard_difference(target - self._read().offset) if self.enabled else target

    def to_env(self, prediction: Any) -> Any:
        """A critic's output in the env's units. An array becomes float64, in which a large offset loses nothing."""
        if not self.enabled or (tf.is_tensor(prediction) and prediction.dtype != tf.float64):
            return super().to_env(prediction)
        offset, scale, prediction = as_float64(*self._read()[:2], prediction)
        return offset + scale * prediction

"""Action distributions. Noise is drawn in NumPy and passed in, so that TensorFlow holds no random state."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs.frozen_values import Constant
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, pack_as
from parmod.utils.spaces import Space, choice_sizes, has_only_choices, leaves_like

__all__ = ["ActionDistribution", "ActionScale", "masked", "squashed_sample"]

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
MASKED = -1e9  # finite, so that 0 * log 0 stays 0 in entropies


def masked(logits: tf.Tensor, mask: Any) -> tf.Tensor:
    """Make the logits of forbidden choices too low to be picked. A mask of None allows all."""
    if mask is None:
        return logits
    size = np.shape(mask)[-1]  # AutoGraph cannot convert a := here
    if size != logits.shape[-1]:
        raise UsageError(
            f"The action mask has {size} entries, but it needs one for each of {logits.shape[-1]} choices."
        )
    return tf.where(tf.cast(mask, tf.bool), logits, MASKED)


def choice_probabilities(spaces: Nest, outputs: tf.Tensor, mask: Any) -> tf.Tensor:
    """Laid out like a mask, for actions that are all choices."""
    parts = tf.split(masked(outputs, mask), choice_sizes(spaces).tolist(), -1)
    return tf.concat([tf.nn.softmax(logits) for logits in parts], -1)


def centre_and_radius(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The flat map from [-1, 1] onto a box. Where a bound is infinite it only shifts, to lie inside the other."""
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = np.maximum(-low, high) < 1e30
    with np.errstate(invalid="ignore"):
        centre = np.where(bounded, (low + high) / 2, np.clip(0, low + 1, high - 1))
        radius = np.where(bounded & (high > low), (high - low) / 2, 1)
    return centre.astype(np.float32), radius.astype(np.float32)


class ActionScale(tf.Module, Constant):
    """Maps flat actions in [-1, 1] to a box and back, in NumPy or TensorFlow."""

    transient = ("space", "centre", "radius")

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        self.centre, self.radius = centre_and_radius(space)

    def to_box(self, unit: Any) -> Any:
        """`[batch, size]` to `[batch, *shape]`."""
        reshape = np.reshape if isinstance(unit, np.ndarray) else tf.reshape
        return reshape(unit * self.radius + self.centre, (-1, *self.space.shape))

    def to_unit(self, action: tf.Tensor) -> tf.Tensor:
        """The other way."""
        return (tf.reshape(action, (-1, self.space.size)) - self.centre) / self.radius

    def uniform(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Random actions of the box."""
        return self.to_box(rng.uniform(-1, 1, (count, self.space.size)).astype(np.float32))


def gaussian_log_prob(standardised: tf.Tensor, log_std: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(-0.5 * tf.square(standardised) - log_std - _LOG_SQRT_2PI, -1)


def squashed_sample(mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """tanh of a Gaussian draw, and its log-density. The softplus form of log(1 - tanh²) cannot underflow."""
    raw = mean + tf.exp(log_std) * noise
    log_slope = 2 * (math.log(2) - raw - tf.nn.softplus(-2 * raw))
    return tf.tanh(raw), gaussian_log_prob(noise, log_std) - tf.reduce_sum(log_slope, -1)


class Gaussian(tf.Module, Constant):
    """Independent normals over a box, in half action ranges, with one learned standard deviation for all states."""

    transient = ("space", "size", "centre", "radius")

    def __init__(self, space: Space, log_std: float) -> None:
        super().__init__()
        self.space, self.size = space, space.size
        self.centre, self.radius = centre_and_radius(space)
        self.log_std = tf.Variable(np.full(space.size, log_std, np.float32))

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, self.size), np.float32)

    def sample(self, mean: tf.Tensor, noise: Any) -> tuple[tf.Tensor, tf.Tensor]:
        action = self.centre + self.radius * (mean + tf.exp(self.log_std) * noise)
        return tf.reshape(action, (-1, *self.space.shape)), gaussian_log_prob(noise, self.log_std)

    def log_prob_and_entropy(self, mean: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        unit = (tf.reshape(action, (-1, self.size)) - self.centre) / self.radius
        log_prob = gaussian_log_prob((unit - mean) * tf.exp(-self.log_std), self.log_std)
        return log_prob, tf.reduce_sum(self.log_std + 0.5 + _LOG_SQRT_2PI) + tf.zeros_like(log_prob)


class Categorical(tf.Module, Constant):
    """One choice at each position of a discrete, multi-discrete or multi-binary space."""

    transient = ("space", "size", "sizes")

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space, self.sizes = space, space.sizes.ravel()
        self.size = int(self.sizes.sum())

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.gumbel(size=(count, self.size)).astype(np.float32)

    def _split(self, flat: Any) -> list[tf.Tensor]:
        return [flat] if len(self.sizes) == 1 else tf.split(flat, self.sizes.tolist(), -1)

    def sample(self, logits: tf.Tensor, noise: Any) -> tuple[tf.Tensor, tf.Tensor]:
        choices = [tf.argmax(part, -1, tf.int32) for part in self._split(logits + noise)]
        action = tf.reshape(tf.stack(choices, -1), (-1, *self.space.shape)) if self.space.shape else choices[0]
        return action, self.log_prob_and_entropy(logits, action)[0]

    def log_prob_and_entropy(self, logits: tf.Tensor, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        choices = tf.unstack(tf.reshape(action, (-1, len(self.sizes))), axis=-1) if self.space.shape else [action]
        log_probs, entropies = [], []
        for part, choice in zip(self._split(logits), choices, strict=True):
            log_policy = tf.nn.log_softmax(part)
            log_probs.append(tf.reduce_sum(log_policy * tf.one_hot(choice, part.shape[-1]), -1))
            entropies.append(-tf.reduce_sum(tf.exp(log_policy) * log_policy, -1))
        return tf.add_n(log_probs), tf.add_n(entropies)


class ActionDistribution(tf.Module):
    """A distribution over any action space, driven by `size` network outputs. Zero noise, or None, gives its mode.

    A mask has one entry for each output: for a multi-discrete space, the choices of all positions in a row.
    """

    transient = ("spaces", "size")

    def __init__(self, spaces: Nest, log_std: float = 0.0) -> None:
        super().__init__()
        object.__setattr__(self, "spaces", spaces)  # past tf.Module, which would wrap its dicts and tuples
        parts = [Gaussian(space, log_std) if space.kind == "box" else Categorical(space) for space in leaves(spaces)]
        object.__setattr__(self, "parts", parts)  # its list wrapper is slow, too
        self.size = sum(part.size for part in self.parts)

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """What `sample` needs for `count` draws. Zeros in its place give the greedy action."""
        if len(self.parts) == 1:
            return self.parts[0].noise(rng, count)
        return np.concatenate([part.noise(rng, count) for part in self.parts], -1)

    def _split(self, flat: Any) -> list[tf.Tensor]:
        return [flat] if len(self.parts) == 1 else tf.split(flat, [part.size for part in self.parts], -1)

    def sample(self, outputs: tf.Tensor, noise: Any, mask: Any = None) -> tuple[Nest, tf.Tensor]:
        """The actions for a network's `outputs`, and their log-probabilities."""
        noise = tf.zeros_like(outputs) if noise is None else noise
        inputs = zip(self.parts, self._split(masked(outputs, mask)), self._split(noise), strict=True)
        actions, log_probs = zip(*[part.sample(piece, draw) for part, piece, draw in inputs], strict=True)
        return pack_as(self.spaces, actions), tf.add_n(log_probs)

    def probabilities(self, outputs: tf.Tensor, mask: Any = None) -> tf.Tensor | None:
        """Of each choice, laid out like a mask. None if any part of the action is a Box."""
        return choice_probabilities(self.spaces, outputs, mask) if has_only_choices(self.spaces) else None

    def log_prob_and_entropy(self, outputs: tf.Tensor, action: Nest, mask: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        """One of each for every row, summed over the action's parts."""
        inputs = zip(self.parts, self._split(masked(outputs, mask)), leaves_like(self.spaces, action), strict=True)
        log_probs, entropies = zip(*[part.log_prob_and_entropy(piece, x) for part, piece, x in inputs], strict=True)
        return tf.add_n(log_probs), tf.add_n(entropies)

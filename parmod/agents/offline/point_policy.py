"""A policy that has one action for each observation, and whose error against recorded actions can be measured."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.distributions import Categorical, centre_and_radius, masked
from parmod.utils.nest import Nest, leaves, pack_as
from parmod.utils.spaces import Space, leaves_like


class _Point:
    """For a Box. Outputs are in half action ranges, and pass through a tanh where it `squashes` and is bounded."""

    def __init__(self, space: Space, squashes: bool) -> None:
        self.space, self.size = space, space.size
        self.centre, self.radius = centre_and_radius(space)
        self.squashes = squashes and space.is_bounded_box

    def unit(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.tanh(outputs) if self.squashes else outputs

    def action(self, outputs: tf.Tensor, noise: Any) -> tf.Tensor:
        action = tf.reshape(self.centre + self.radius * (self.unit(outputs) + noise), (-1, *self.space.shape))
        return tf.minimum(tf.maximum(action, self.space.low), self.space.high)

    def error(self, outputs: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        recorded = (tf.reshape(action, (-1, self.size)) - self.centre) / self.radius
        return tf.reduce_mean(tf.square(self.unit(outputs) - recorded), -1)


class _Choice(Categorical):
    def action(self, logits: tf.Tensor, noise: Any) -> tf.Tensor:
        return self.sample(logits, noise)[0]

    def error(self, logits: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return -self.log_prob_and_entropy(logits, action)[0]


class PointPolicy:
    """Reads `size` network outputs as an action of any space. It has no state."""

    def __init__(self, spaces: Nest, *, squashes: bool) -> None:
        self._spaces = spaces
        self._parts = [_Point(space, squashes) if space.kind == "box" else _Choice(space) for space in leaves(spaces)]
        self.size = sum(part.size for part in self._parts)

    def _split(self, flat: Any) -> list[tf.Tensor]:
        return [flat] if len(self._parts) == 1 else tf.split(flat, [part.size for part in self._parts], -1)

    def noise(self, rng: np.random.Generator, count: int, deviation: float) -> np.ndarray:
        """With it, a Box's action is moved by `deviation` half ranges, and choices are drawn by their probabilities."""
        parts = [
            part.noise(rng, count) if isinstance(part, _Choice) else deviation * rng.standard_normal((count, part.size))
            for part in self._parts
        ]
        return np.concatenate(parts, -1, dtype=np.float32)

    def action(self, outputs: tf.Tensor, noise: Any, mask: Any = None) -> Nest:
        inputs = zip(self._parts, self._split(masked(outputs, mask)), self._split(noise), strict=True)
        return pack_as(self._spaces, [part.action(piece, draw) for part, piece, draw in inputs])

    def error(self, outputs: tf.Tensor, action: Nest, mask: Any = None) -> tf.Tensor:
        """For each row: a Box's mean squared error plus the cross-entropy of each choice."""
        inputs = zip(self._parts, self._split(masked(outputs, mask)), leaves_like(self._spaces, action), strict=True)
        return tf.add_n([part.error(piece, recorded) for part, piece, recorded in inputs])

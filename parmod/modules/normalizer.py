"""Running normalisation. The statistics are variables, so they travel with the weights and into exports."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import freezing
from parmod.utils.nest import Nest, leaves, pack_as
from parmod.utils.spaces import leaves_like

__all__ = ["Normalizer", "RunningMoments"]


class RunningMoments(tf.Module):
    """The `mean`, `variance` and `count` of all values so far."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.mean = tf.Variable(np.zeros(shape, np.float32), trainable=False)
        self.variance = tf.Variable(np.ones(shape, np.float32), trainable=False)
        self.count = tf.Variable(0.0, trainable=False)

    def update(self, values: np.ndarray) -> None:
        """Merge in values with any leading axes, by Chan's parallel formula. Frozen statistics stay as they are."""
        if freezing.is_marked_frozen(self.mean):
            return
        rows = np.asarray(values, np.float64).reshape(-1, *self.mean.shape)
        count, mean = float(self.count), self.mean.numpy()
        share = len(rows) / (count + len(rows))
        shift = rows.mean(0) - mean
        variance = (1 - share) * self.variance.numpy() + share * rows.var(0) + share * (1 - share) * shift**2
        self.mean.assign(np.float32(mean + share * shift))
        self.variance.assign(np.float32(variance))
        self.count.assign(count + len(rows))

    def __call__(self, values: Any) -> tf.Tensor:
        return tf.clip_by_value((values - self.mean) * tf.math.rsqrt(self.variance + 1e-8), -10.0, 10.0)


class Normalizer(tf.Module):
    """Standardises an observation's float arrays, clipped to ±10. Images and choices pass through."""

    transient = ("spaces", "has_unannounced_outputs")

    def __init__(self, spaces: Nest, enabled: bool = True) -> None:
        super().__init__()
        object.__setattr__(self, "spaces", spaces)  # past tf.Module, which would wrap its dicts and tuples
        self.has_unannounced_outputs = False  # whole numbers, which an encoder of `spaces` would scale again
        for index, space in enumerate(leaves(spaces)):
            if enabled and space.dtype == np.float32:
                setattr(self, str(index), RunningMoments(space.shape))
                self.has_unannounced_outputs |= bool(space.scaled_from)

    def output_spaces(self) -> Nest:
        """The spaces to build an encoder for, if it is to get this one's results."""
        self.has_unannounced_outputs = False
        return self._map(lambda _, space: dataclasses.replace(space, is_standardised=True), self.spaces)

    def _map(self, function: Any, obs: Nest) -> Nest:
        moments = (getattr(self, str(index), None) for index in range(len(leaves(self.spaces))))
        pairs = zip(moments, leaves_like(self.spaces, obs), strict=True)
        return pack_as(self.spaces, [part if kept is None else function(kept, part) for kept, part in pairs])

    def update(self, obs: Nest) -> None:
        """Merge observations into the statistics."""
        self._map(RunningMoments.update, obs)

    def __call__(self, obs: Nest) -> Nest:
        return self._map(RunningMoments.__call__, obs)

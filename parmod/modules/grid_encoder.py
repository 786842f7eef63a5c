"""The model `grid`: MinAtar's network (Young and Tian, 2019), for any small board of feature planes."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.networks import channels_last, flat_features
from parmod.utils import findings, limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves
from parmod.utils.spaces import Space, leaves_like

_WINDOW = 3


class GridEncoder(tf.Module):
    """One layer of 3x3 filters over each Box or MultiBinary with three axes. Other parts are flat, or one-hot."""

    transient = ("spaces",)

    def __init__(self, spaces: Nest, filters: int = 16) -> None:
        super().__init__()
        if type(filters) is not int or not 1 <= filters <= limits.WIDTH:
            raise UsageError(f"model_kwargs.filters must be a whole number from 1 to {limits.WIDTH}, not {filters!r}.")
        object.__setattr__(self, "spaces", spaces)  # past tf.Module, which would wrap its dicts and tuples
        parts = enumerate(leaves(spaces))
        self.grids = {str(i): _Filters(space.shape, filters) for i, space in parts if _is_grid(space)}
        if not self.grids:
            findings.refuse_setting(
                "model", "The model 'grid' has no filters, since no Box or MultiBinary observation has three axes."
            )

    def __call__(self, obs: Nest) -> tf.Tensor:
        pairs = zip(leaves(self.spaces), leaves_like(self.spaces, obs), strict=True)
        flat = [flat_features(space, values) for space, values in pairs]
        return tf.concat([self.grids[str(i)](x) if str(i) in self.grids else x for i, x in enumerate(flat)], -1)


def _is_grid(space: Space) -> bool:
    return space.kind in ("box", "multi_binary") and len(space.shape) == 3


class _Filters(tf.Module):
    transient = ("shape",)

    def __init__(self, shape: tuple[int, ...], filters: int) -> None:
        super().__init__()
        self.shape = shape
        height, width, channels = channels_last(tf.zeros((1, *shape)), shape).shape[1:]
        window = (min(height, _WINDOW), min(width, _WINDOW), channels)
        bound = math.sqrt(6 / math.prod(window))  # He's uniform start
        self.kernel = tf.Variable(np.random.uniform(-bound, bound, (*window, filters)).astype(np.float32))
        self.bias = tf.Variable(tf.zeros(filters))

    def __call__(self, flat: Any) -> tf.Tensor:
        planes = channels_last(tf.reshape(flat, (-1, *self.shape)), self.shape)
        features = tf.nn.relu(tf.nn.conv2d(planes, self.kernel, 1, "VALID") + self.bias)
        return tf.reshape(features, (-1, math.prod(features.shape[1:])))

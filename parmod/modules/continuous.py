"""For off-policy agents on Box actions: twin critics, and actions in [-1, 1] that are rescaled to the env's box."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.base import Batch
from parmod.modules.distributions import centre_and_radius
from parmod.modules.networks import MLP, encoder
from parmod.modules.training import encode
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, Spec


class ActionScale(tf.Module):
    """Maps flat actions in [-1, 1] to a box and back, in NumPy or TensorFlow."""

    transient = ("space", "centre", "radius")

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        self.centre, self.radius = centre_and_radius(space)

    def to_box(self, unit: Any) -> Any:
        reshape = np.reshape if isinstance(unit, np.ndarray) else tf.reshape
        return reshape(unit * self.radius + self.centre, (-1, *self.space.shape))

    def to_unit(self, action: tf.Tensor) -> tf.Tensor:
        return (tf.reshape(action, (-1, self.space.size)) - self.centre) / self.radius


class Actor(tf.Module):
    def __init__(self, spec: Spec, config: Any, outputs: int) -> None:
        super().__init__()
        self.encoder, features = encoder(spec, config.model)
        self.head = MLP(features, config.hidden, outputs)

    def __call__(self, obs: Nest) -> tf.Tensor:
        return self.head(encode(self.encoder, obs))


class TwinCritic(tf.Module):
    def __init__(self, spec: Spec, config: Any) -> None:
        super().__init__()
        self.encoder, features = encoder(spec, config.model)
        self.heads = [MLP(features + spec.action.size, config.hidden, 1) for _ in range(2)]

    def __call__(self, obs: Nest, action: tf.Tensor) -> list[tf.Tensor]:
        inputs = tf.concat([encode(self.encoder, obs), action], -1)
        return [head(inputs)[:, 0] for head in self.heads]


def critic_loss(values: list[tf.Tensor], target: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
    """Both critics' squared errors, weighted where the batch was drawn by priority."""
    first, second = (value - target for value in values)
    loss = 0.5 * tf.reduce_mean(batch.get("weight", 1.0) * (tf.square(first) + tf.square(second)))
    return {"critic_loss": loss, "q": tf.reduce_mean(values[0]), "errors": 0.5 * (tf.abs(first) + tf.abs(second))}

"""Dense layers with layer normalisation (Ba et al., 2016)."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from parmod.modules.networks import MLP
from parmod.utils import findings


def layer_norm(raw: tf.Tensor, scale: tf.Variable, offset: tf.Variable) -> tf.Tensor:
    centred = raw - tf.reduce_mean(raw, -1, keepdims=True)
    inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-5)
    return centred * inverse * scale + offset


class NormalisedMLP(tf.Module):
    """An MLP with layer normalisation before each hidden ReLU."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.linear = MLP(inputs, hidden, outputs, "linear")
        self.scales = [tf.Variable(tf.ones(size)) for size in hidden]
        self.offsets = [tf.Variable(tf.zeros(size)) for size in hidden]

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        *hidden, last = self.linear.layers
        for layer, scale, offset in zip(hidden, self.scales, self.offsets, strict=True):
            features = tf.nn.relu(layer_norm(layer(features), scale, offset))
        return last(features)


def q_head(inputs: int, outputs: int, config: Any) -> MLP | NormalisedMLP:
    """A Q-network's layers, by the settings `hidden` and `layer_norm`."""
    if config.layer_norm and not config.hidden:
        findings.refuse_if_given("layer_norm", "layer_norm does nothing while hidden is empty. Give a layer size.")
    return (NormalisedMLP if config.layer_norm and config.hidden else MLP)(inputs, config.hidden, outputs)

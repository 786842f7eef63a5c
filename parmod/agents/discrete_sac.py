"""What SAC needs for Discrete actions (Christodoulou, 2019): sums over all actions take the place of samples."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from parmod.modules.distributions import masked
from parmod.modules.exploration import value_of
from parmod.modules.networks import Body, Makers, features_from
from parmod.modules.training import encode
from parmod.utils.nest import Nest


class DiscreteCritic(Body):
    """Two Q-functions over one encoder, each with an output for every action."""

    def __init__(self, actions: int, makers: Makers) -> None:
        super().__init__()
        features = self._build_body(makers)
        self.heads = [makers.head(features, actions) for _ in range(2)]

    def __call__(self, obs: Nest, action: tf.Tensor | None = None) -> list[tf.Tensor]:
        """The values of `action`, or else those of all actions."""
        features = features_from(self, obs)
        values = [encode(head, features) for head in self.heads]
        return values if action is None else [value_of(action, q) for q in values]


def whole_policy(logits: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The probabilities, and the expected log-probability."""
    log_policy = tf.nn.log_softmax(masked(logits, mask))
    probabilities = tf.exp(log_policy)
    return probabilities, tf.reduce_sum(probabilities * log_policy, -1)


def expected_value(values: Sequence[tf.Tensor], probabilities: tf.Tensor) -> tf.Tensor:
    """Each action counts with the lower of its two values."""
    return tf.reduce_sum(probabilities * tf.minimum(*values), -1)


def highest_entropy(actions: int, mask: Any) -> tf.Tensor:
    """That of choosing evenly among the allowed actions, averaged over the batch."""
    allowed = float(actions) if mask is None else tf.reduce_sum(tf.cast(mask, tf.float32), -1)
    return tf.reduce_mean(tf.math.log(allowed))

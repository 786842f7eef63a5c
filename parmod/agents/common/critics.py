"""Twin critics, for clipped double Q-learning (Fujimoto et al., 2018)."""

import tensorflow as tf

from parmod.agents.common.q_learning import value_of
from parmod.modules.base import Batch
from parmod.modules.torso import Makers, Torso
from parmod.modules.training import encode
from parmod.utils.nest import Nest


class TwinCritic(Torso):
    """Two Q-functions of an observation and a flat action in [-1, 1], over one torso."""

    def __init__(self, makers: Makers, action_size: int, outputs: int = 1) -> None:
        super().__init__(makers)
        self.heads = [makers.head(self.size + action_size, outputs) for _ in range(2)]

    def __call__(self, obs: Nest, action: tf.Tensor) -> list[tf.Tensor]:
        return self.q_values(self.features(obs), action)

    def q_values(self, features: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        """Each critic's value of the action."""
        inputs = tf.concat([features, action], -1)
        return [encode(head, inputs)[:, 0] for head in self.heads]

    def policy_value(self, obs: Nest, action: tf.Tensor) -> tf.Tensor:
        """What a policy's action is taken to be worth: the lower of the two values."""
        return tf.minimum(*self(obs, action))


class DiscreteCritic(Torso):
    """Two Q-functions for Discrete actions over one torso, each with an output for every action."""

    def __init__(self, makers: Makers, actions: int) -> None:
        super().__init__(makers)
        self.heads = [makers.head(self.size, actions) for _ in range(2)]

    def __call__(self, obs: Nest, action: tf.Tensor | None = None) -> list[tf.Tensor]:
        return self.q_values(self.features(obs), action)

    def q_values(self, features: tf.Tensor, action: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Each critic's value of the action, or else of all actions."""
        values = [encode(head, features) for head in self.heads]
        return values if action is None else [value_of(action, q) for q in values]

    def policy_value(self, obs: Nest, probabilities: tf.Tensor) -> tf.Tensor:
        """The expectation under a policy, in which each action counts with the lower of its two values."""
        return tf.reduce_sum(probabilities * tf.minimum(*self(obs)), -1)


def critic_loss(q_values: list[tf.Tensor], target: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
    """Both critics' squared TD errors, with the importance weights of prioritized replay."""
    first, second = (q - target for q in q_values)
    loss = 0.5 * tf.reduce_mean(batch.get("weight", 1.0) * (tf.square(first) + tf.square(second)))
    return {"critic_loss": loss, "q": tf.reduce_mean(q_values[0]), "errors": 0.5 * (tf.abs(first) + tf.abs(second))}

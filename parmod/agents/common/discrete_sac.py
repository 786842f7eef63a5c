"""SAC's policy for Discrete actions (Christodoulou, 2019), in which sums over all actions take the place of samples."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.common.critics import DiscreteCritic
from parmod.modules.base import Batch
from parmod.modules.context import Context
from parmod.modules.distributions import masked
from parmod.modules.torso import Makers
from parmod.utils.nest import Nest


class SoftmaxActions:
    """SAC's policy for Discrete actions. It has the methods of `GaussianActions`, and the actor gives logits."""

    unused_setting = "target_entropy"

    def __init__(self, actions: int) -> None:
        self.outputs = actions

    def new_critic(self, makers: Makers) -> DiscreteCritic:
        return DiscreteCritic(makers, self.outputs)

    def noise(self, count: int, ctx: Context) -> np.ndarray:
        shape = count, self.outputs
        return np.zeros(shape, np.float32) if ctx.greedy else ctx.rng.gumbel(size=shape).astype(np.float32)

    def random_action(self, count: int, ctx: Context) -> np.ndarray:
        scores = ctx.rng.gumbel(size=(count, self.outputs))
        return (scores if ctx.mask is None else np.where(ctx.mask, scores, -np.inf)).argmax(-1)

    def action(self, logits: tf.Tensor, noise: Any, mask: Any) -> tf.Tensor:
        return tf.argmax(masked(logits if noise is None else logits + noise, mask), -1, tf.int32)

    def update_noise(self, batches: Batch, rng: np.random.Generator) -> Batch:
        return {}

    def sample(self, logits: tf.Tensor, noise: None, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The probabilities, in place of a sampled action, and their expected logarithm."""
        log_policy = tf.nn.log_softmax(masked(logits, mask))
        probabilities = tf.exp(log_policy)
        return probabilities, tf.reduce_sum(probabilities * log_policy, -1)

    def for_critic(self, action: tf.Tensor) -> tf.Tensor:
        return action

    def target_entropy(self, config: Any, mask: Any) -> tf.Tensor:
        """A share of that of choosing evenly among the allowed actions, averaged over the batch."""
        allowed = float(self.outputs) if mask is None else tf.reduce_sum(tf.cast(mask, tf.float32), -1)
        return config.entropy_share * tf.reduce_mean(tf.math.log(allowed))

    def estimates(self, logits: tf.Tensor, critic: DiscreteCritic, obs: Nest, mask: Any) -> dict[str, tf.Tensor]:
        probabilities, q_values = self.sample(logits, None, mask)[0], tf.minimum(*critic(obs))
        values = tf.reduce_sum(probabilities * q_values, -1)
        return {"values": values, "q_values": q_values, "probabilities": probabilities}

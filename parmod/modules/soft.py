"""What SAC and CrossQ share: a squashed Gaussian policy that maximises value and entropy, at a learned temperature."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.agent import Context
from parmod.modules.base import Batch
from parmod.modules.continuous import ActionScale, Actor
from parmod.modules.distributions import squashed_sample
from parmod.modules.networks import learnable
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.training import TrainingPass
from parmod.utils.adam import Adam
from parmod.utils.fast import fast
from parmod.utils.nest import Nest, leaves
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


def soft_target(
    next_values: Sequence[tf.Tensor], next_log_prob: tf.Tensor, temperature: Any, batch: Batch
) -> tf.Tensor:
    """The reward, and the lower of the two critics' next values with the entropy of the next action."""
    return batch["reward"] + batch["discount"] * (tf.minimum(*next_values) - temperature * next_log_prob)


def policy_loss(
    values: Sequence[tf.Tensor], log_prob: tf.Tensor, temperature: Any, log_temperature: Any, target_entropy: float
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The actor's loss plus the temperature's. They share no variable, so a step on the sum is a step on each."""
    actor_loss = tf.reduce_mean(temperature * log_prob - tf.minimum(*values))
    entropy = -tf.stop_gradient(tf.reduce_mean(log_prob))
    return actor_loss + log_temperature * (entropy - target_entropy), {"actor_loss": actor_loss, "entropy": entropy}


class SoftAgent(OffPolicyAgent):
    """A subclass adds a `critic` that returns two values, and a compiled `_step(batch, lr)`."""

    @dataclass(frozen=True)
    class Config(OffPolicyAgent.Config):
        temperature: float = setting(1.0, "first weight of the entropy", above=0)
        target_entropy: float = setting(-1.0, "entropy to steer towards, for each action dimension")

    replica_scopes = ("actor",)
    critic: Any
    _step: Any

    def __init__(self, scope: str, spec: Spec, config: Any = None, *, beta1: float = 0.9) -> None:
        super().__init__(scope, spec, config)
        self.scale = ActionScale(spec.bounded_actions(type(self).__name__.lower()))
        self.actor = Actor(spec, self.config, 2 * spec.action.size)
        self.log_temperature = tf.Variable(math.log(self.config.temperature))
        self.actor_optimizer = Adam(learnable(self.actor, self.log_temperature), beta1=beta1)

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        shape = len(leaves(obs)[0]), self.spec.action.size
        if ctx.env_steps < self.config.warmup_steps and not ctx.greedy:
            return {"action": self.scale.to_box(ctx.rng.uniform(-1, 1, shape).astype(np.float32))}
        noise = np.zeros(shape, np.float32) if ctx.greedy else ctx.rng.standard_normal(shape, np.float32)
        return {"action": self._sample(obs, noise)}

    @fast
    def _sample(self, obs: Nest, noise: Any) -> tf.Tensor:
        return self.scale.to_box(self._policy(obs, noise)[0])

    def greedy_action(self, obs: Nest, mask: Any = None) -> tf.Tensor:
        return self.scale.to_box(self._policy(obs, 0.0)[0])

    def _policy(self, obs: Nest, noise: Any) -> tuple[tf.Tensor, tf.Tensor]:
        mean, log_std = tf.split(self.actor(obs), 2, -1)
        return squashed_sample(mean, tf.clip_by_value(log_std, -20, 2), noise)

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        noise, next_noise = self.rng.standard_normal((2, *batches["reward"].shape, self.spec.action.size), np.float32)
        return self._step(batches | {"noise": noise, "next_noise": next_noise}, lr)

    def _improve_policy(self, batch: Batch, temperature: tf.Tensor, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        target_entropy = self.config.target_entropy * self.spec.action.size
        with tf.GradientTape() as tape:
            with TrainingPass(self.actor) as training:
                action, log_prob = self._policy(batch["obs"], batch["noise"])
            values = self.critic(batch["obs"], action)
            loss, metrics = policy_loss(values, log_prob, temperature, self.log_temperature, target_entropy)
            loss = training.regularised(loss)
        self.actor_optimizer.minimize(tape, loss, lr)
        return metrics

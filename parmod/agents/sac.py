"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018).

A gradient step moves the two critics, then the policy and the temperature, then the target critics. The policy works
in [-1, 1], and its actions are scaled to the env's box.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.presets import CONTINUOUS, PENDULUM, Presets
from parmod.graphs.adam import Adam
from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.agent import Context
from parmod.modules.base import Batch
from parmod.modules.distributions import ActionScale, squashed_sample
from parmod.modules.networks import Actor, TwinCritic, learnable, soft_update
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.training import TrainingPass
from parmod.utils.nest import Nest, leaves
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

PRESETS: Presets = CONTINUOUS | {
    "Pendulum-v*": PENDULUM | {"warmup_steps": 400, "batch_size": 64, "lr": 4e-3, "tau": 0.05, "temperature": 0.3},
    "HalfCheetah-v*": CONTINUOUS["HalfCheetah-v*"] | {"lr": 7e-4},
}


def soft_target(
    next_values: Sequence[tf.Tensor], next_log_prob: tf.Tensor, temperature: Any, batch: Batch
) -> tf.Tensor:
    """The reward, and the lower of the two critics' next values with the entropy of the next action."""
    return batch["reward"] + batch["discount"] * (tf.minimum(*next_values) - temperature * next_log_prob)


def critic_loss(values: list[tf.Tensor], target: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
    """Both critics' squared errors, weighted where the batch was drawn by priority."""
    first, second = (value - target for value in values)
    loss = 0.5 * tf.reduce_mean(batch.get("weight", 1.0) * (tf.square(first) + tf.square(second)))
    return {"critic_loss": loss, "q": tf.reduce_mean(values[0]), "errors": 0.5 * (tf.abs(first) + tf.abs(second))}


def policy_loss(
    values: Sequence[tf.Tensor], log_prob: tf.Tensor, temperature: Any, log_temperature: Any, target_entropy: float
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The actor's loss plus the temperature's. They share no variable, so a step on the sum is a step on each."""
    actor_loss = tf.reduce_mean(temperature * log_prob - tf.minimum(*values))
    entropy = -tf.stop_gradient(tf.reduce_mean(log_prob))
    return actor_loss + log_temperature * (entropy - target_entropy), {"actor_loss": actor_loss, "entropy": entropy}


@dataclass(frozen=True)
class SoftConfig(OffPolicyAgent.Config):
    """SAC's settings but for its target networks, which CrossQ lacks."""

    temperature: float = setting(1.0, "first weight of the entropy", above=0)
    target_entropy: float = setting(-1.0, "entropy to steer towards, for each action dimension")


class SAC(OffPolicyAgent):
    """Soft actor-critic, for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(SoftConfig):
        tau: float = setting(0.005, "how far the target critics move in a gradient step", above=0, high=1)

    presets = PRESETS
    replica_scopes = ("actor",)

    def __init__(self, scope: str, spec: Spec, config: SoftConfig | None = None, *, beta1: float = 0.9) -> None:
        super().__init__(scope, spec, config)
        self.scale = ActionScale(spec.bounded_actions(type(self).__name__.lower()))
        self.actor = Actor(spec, self.config, 2 * spec.action.size)
        self.log_temperature = tf.Variable(math.log(self.config.temperature))
        self.actor_optimizer = Adam(learnable(self.actor, self.log_temperature), beta1=beta1)
        self._build_critics(beta1)

    def _build_critics(self, beta1: float) -> None:
        self.critic: Any = TwinCritic(self.spec, self.config)
        self.critic_target = TwinCritic(self.spec, self.config)
        soft_update(self.critic_target, self.critic)
        self.critic_optimizer = Adam(learnable(self.critic), beta1=beta1)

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

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        return {"values": self._greedy_value(obs)}

    @fast
    def _greedy_value(self, obs: Nest) -> tf.Tensor:
        return tf.minimum(*self.critic(obs, self._policy(obs, 0.0)[0]))

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        noise, next_noise = self.rng.standard_normal((2, *batches["reward"].shape, self.spec.action.size), np.float32)
        return self._step(batches | {"noise": noise, "next_noise": next_noise}, lr)

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        temperature = tf.exp(self.log_temperature)
        metrics = self._improve_critics(batch, temperature, lr)
        metrics |= self._improve_policy(batch, temperature, lr)
        soft_update(self.critic_target, self.critic, self.config.tau)
        return metrics | {"temperature": temperature}

    def _improve_critics(self, batch: Batch, temperature: tf.Tensor, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        next_action, next_log_prob = self._policy(batch["next_obs"], batch["next_noise"])
        target = soft_target(self.critic_target(batch["next_obs"], next_action), next_log_prob, temperature, batch)
        with tf.GradientTape() as tape, TrainingPass(self.critic) as training:
            metrics = critic_loss(self.critic(batch["obs"], self.scale.to_unit(batch["action"])), target, batch)
            loss = training.regularised(metrics["critic_loss"])
        self.critic_optimizer.minimize(tape, loss, lr)
        return metrics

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

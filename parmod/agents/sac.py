"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018).

A gradient step moves the two critics, then the policy and the temperature, then the target critics. The
warm-up, the buffer and its sampling are in `pm.OffPolicyAgent`: see its `act`, `store_transitions` and `train`.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import (
    ReplayConfig,
    SoftmaxActions,
    TwinCritic,
    critic_loss,
    layer_norm_setting,
    q_head,
    refuse_if_given,
)
from parmod.modules.distributions import ActionScale, squashed_sample
from parmod.modules.memory import ReplayMemoryConfig
from parmod.modules.networks import MLP, soft_update
from parmod.modules.torso import Makers, Network
from parmod.modules.training import for_inference


def soft_target(next_q: tf.Tensor, next_log_prob: tf.Tensor, temperature: Any, batch: pm.Batch) -> tf.Tensor:
    """The soft Bellman target. `discount` is gamma to the power of the n steps, or 0 after termination."""
    return batch["reward"] + batch["discount"] * (next_q - temperature * next_log_prob)


def policy_loss(
    q: tf.Tensor, log_prob: tf.Tensor, temperature: Any, log_temperature: Any, target_entropy: Any
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The actor's loss plus the temperature's. They share no variable, so a step on the sum is a step on each."""
    actor_loss = tf.reduce_mean(temperature * log_prob - q)
    entropy = -tf.stop_gradient(tf.reduce_mean(log_prob))
    return actor_loss + log_temperature * (entropy - target_entropy), {"actor_loss": actor_loss, "entropy": entropy}


class GaussianActions:
    """The tanh of a Gaussian, whose means and log deviations the actor gives. The critics see actions in [-1, 1]."""

    unused_setting = "entropy_share"

    def __init__(self, box: pm.Space) -> None:
        self.scale, self.size, self.outputs = ActionScale(box), box.size, 2 * box.size

    def new_critic(self, makers: Makers) -> TwinCritic:
        return TwinCritic(makers, self.size)

    def noise(self, count: int, ctx: pm.Context) -> np.ndarray:
        shape = count, self.size
        return np.zeros(shape, np.float32) if ctx.greedy else ctx.rng.standard_normal(shape, np.float32)

    def random_action(self, count: int, ctx: pm.Context) -> np.ndarray:
        return self.scale.uniform(ctx.rng, count)

    def action(self, outputs: tf.Tensor, noise: Any, mask: None) -> tf.Tensor:
        return self.scale.to_box(self.sample(outputs, noise, mask)[0])

    def update_noise(self, batches: pm.Batch, rng: np.random.Generator) -> pm.Batch:
        noise, next_noise = rng.standard_normal((2, *batches["reward"].shape, self.size), np.float32)
        return {"noise": noise, "next_noise": next_noise}

    def sample(self, outputs: tf.Tensor, noise: Any, mask: None) -> tuple[tf.Tensor, tf.Tensor]:
        """A reparameterised action, and its log-probability."""
        mean, log_std = tf.split(outputs, 2, -1)
        return squashed_sample(mean, tf.clip_by_value(log_std, -20, 2), 0.0 if noise is None else noise)

    def for_critic(self, action: tf.Tensor) -> tf.Tensor:
        return self.scale.to_unit(action)

    def target_entropy(self, config: Any, mask: None) -> Any:
        return config.target_entropy * self.size

    def estimates(self, outputs: tf.Tensor, critic: TwinCritic, obs: pm.Nest, mask: None) -> dict[str, tf.Tensor]:
        return {"values": critic.policy_value(obs, self.sample(outputs, None, mask)[0])}


@dataclass(frozen=True)
class SoftConfig(ReplayConfig):
    """What SAC shares with TQC and CrossQ."""

    temperature: float = pm.setting(0.1, "initial entropy coefficient (alpha)", above=0)
    target_entropy: float = pm.setting(-0.5, "target entropy per action dimension")


class SAC(pm.OffPolicyAgent):
    """Soft actor-critic, for Box actions with finite bounds and for Discrete ones."""

    @dataclass(frozen=True)
    class Config(ReplayMemoryConfig, SoftConfig):
        tau: float = pm.setting(0.02, "Polyak averaging rate of the target critics", above=0, high=1)
        layer_norm: bool = layer_norm_setting()
        entropy_share: float = pm.setting(
            0.7, "Discrete actions: target entropy as a share of the maximum", low=0, high=1
        )

    presets = presets.SAC
    replica_scopes = ("actor",)
    main_optimizer = "critic_optimizer"
    replays_mask = True
    initial_only = ("temperature",)
    transient: ClassVar[tuple[str, ...]] = ("distribution",)

    def __init__(self, scope: str, spec: pm.Spec, config: SoftConfig | None = None) -> None:
        super().__init__(scope, spec, config)
        self.distribution = self._new_distribution()
        self.actor = Network(Makers(self, self.make_actor), self.distribution.outputs)
        self.log_temperature = tf.Variable(math.log(self.config.temperature))
        self.actor_optimizer = self.new_optimizer(self.actor, self.log_temperature)
        self._build_critics(Makers(self, self.make_critic))
        self.critic_optimizer = self.new_optimizer(self.critic)

    def _new_distribution(self) -> Any:
        is_discrete = getattr(self.spec.action, "kind", None) == "discrete"
        actions = SoftmaxActions(self.spec.discrete_actions("sac")) if is_discrete else self._new_gaussian()
        unused, used = actions.unused_setting, "entropy_share" if is_discrete else "target_entropy"
        is_scheduled = self.config.schedules.get(unused, "none") != "none"
        message = f"{unused} has no meaning for the actions {self.spec.action_space}. Set {used}."
        if is_scheduled:
            raise pm.UsageError(message)
        if getattr(self.config, unused) != getattr(SAC.Config, unused):
            refuse_if_given(unused, message)
        return actions

    def _new_gaussian(self) -> GaussianActions:
        return GaussianActions(self.spec.bounded_actions(type(self).__name__.lower()))

    def _build_critics(self, makers: Makers) -> None:
        self.critic, self.critic_target = (self.distribution.new_critic(makers) for _ in range(2))
        soft_update(self.critic_target, self.critic)

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the means and then the log deviations, or to the logits."""
        return MLP(inputs, self.config.hidden, outputs)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic: from the encoder's features and the action to its value, or from the features to all values."""
        return q_head(inputs, outputs, self.config)

    def policy(self, obs: pm.Nest, noise: Any, mask: Any) -> dict[str, tf.Tensor]:
        return {"action": self.distribution.action(self.actor(obs), noise, mask)}

    def policy_noise(self, count: int, ctx: pm.Context) -> np.ndarray:
        return self.distribution.noise(count, ctx)

    def random_action(self, count: int, ctx: pm.Context) -> np.ndarray:
        return self.distribution.random_action(count, ctx)

    def update(self, batches: pm.Batch, lr: float) -> dict[str, Any]:
        return super().update(batches | self.distribution.update_noise(batches, self.rng), lr)

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        temperature = tf.exp(self.log_temperature)
        metrics = self._update_critics(batch, step, temperature)
        metrics |= self._update_actor(batch, step, temperature)
        soft_update(self.critic_target, self.critic, self.config.tau)
        return metrics | {"temperature": temperature}

    def _sample_next_action(self, batch: pm.Batch) -> tuple[tf.Tensor, tf.Tensor]:
        return self.distribution.sample(self.actor(batch["next_obs"]), batch.get("next_noise"), batch.get("next_mask"))

    def _update_critics(self, batch: pm.Batch, step: pm.GradientStep, temperature: tf.Tensor) -> dict[str, tf.Tensor]:
        next_action, next_log_prob = self._sample_next_action(batch)
        next_q = self.critic_target.policy_value(batch["next_obs"], next_action)
        target = soft_target(next_q, next_log_prob, temperature, batch)
        with step.minimizing(self.critic_optimizer, self.critic) as loss:
            features = self.critic.features(batch["obs"])
            q_values = self.critic.q_values(features, self.distribution.for_critic(batch["action"]))
            metrics = critic_loss(q_values, target, batch)
            loss.add(metrics["critic_loss"], features)
        return metrics

    def _update_actor(self, batch: pm.Batch, step: pm.GradientStep, temperature: tf.Tensor) -> dict[str, tf.Tensor]:
        target_entropy = self.distribution.target_entropy(self.config, batch.get("mask"))
        with step.minimizing(self.actor_optimizer, self.actor) as loss:
            action, log_prob = self.distribution.sample(self.actor(batch["obs"]), batch.get("noise"), batch.get("mask"))
            q = for_inference(self.critic.policy_value, batch["obs"], action)
            total, metrics = policy_loss(q, log_prob, temperature, self.log_temperature, target_entropy)
            loss.add(total)
        return metrics

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        return self.distribution.estimates(self.actor(obs), self.critic, obs, mask)

    def action_values(self, obs: pm.Nest, action: tf.Tensor) -> tf.Tensor:
        return self.critic.policy_value(obs, self.distribution.for_critic(action))

    def features_of(self, obs: pm.Nest) -> tf.Tensor:
        return self.critic.features(obs)

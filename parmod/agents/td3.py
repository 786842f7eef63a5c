"""Twin delayed DDPG (Fujimoto et al., 2018). The networks work with actions in [-1, 1]."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import ReplayConfig, TwinCritic, critic_loss, layer_norm_setting, q_head
from parmod.modules.distributions import ActionScale
from parmod.modules.memory import ReplayMemoryConfig
from parmod.modules.networks import MLP, soft_update
from parmod.modules.torso import Makers, Network
from parmod.modules.training import for_inference


@dataclass(frozen=True)
class DelayedConfig:
    """What TD3 shares with TD3+BC."""

    tau: float = pm.setting(
        0.005, "Polyak averaging rate of the target networks, at each actor update", above=0, high=1
    )
    policy_delay: int = pm.setting(2, "critic updates for each actor update", low=1)
    target_noise: float = pm.setting(0.2, "standard deviation of the target policy smoothing noise", low=0)
    target_noise_clip: float = pm.setting(0.5, "limit of the smoothing noise", low=0)


def smoothing_noise(batches: pm.Batch, rng: np.random.Generator, config: Any, size: int) -> pm.Batch:
    noise = config.target_noise * rng.standard_normal((*batches["reward"].shape, size))
    return {"noise": noise.clip(-config.target_noise_clip, config.target_noise_clip)}


def smoothed(action: tf.Tensor, noise: Any) -> tf.Tensor:
    return tf.clip_by_value(action + noise, -1, 1)


def td_target(actor_target: Network, critic_target: TwinCritic, batch: pm.Batch, noise: Any) -> tf.Tensor:
    """Target policy smoothing, and the lower of the two target critics."""
    next_action = smoothed(tf.tanh(actor_target(batch["next_obs"])), noise)
    return batch["reward"] + batch["discount"] * critic_target.policy_value(batch["next_obs"], next_action)


def actor_loss(q_values: list[tf.Tensor], outputs: tf.Tensor, saturation_weight: Any) -> tf.Tensor:
    """The actor follows the first critic alone. The paper lacks the penalty, without which the tanh can get stuck."""
    return saturation_weight * tf.reduce_mean(tf.square(outputs)) - tf.reduce_mean(q_values[0])


class TD3(pm.OffPolicyAgent):
    """Twin delayed DDPG, for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(DelayedConfig, ReplayMemoryConfig, ReplayConfig):
        layer_norm: bool = layer_norm_setting()
        tau: float = pm.setting(
            0.1, "Polyak averaging rate of the target networks, at each actor update", above=0, high=1
        )
        saturation_weight: float = pm.setting(1e-3, "weight of the actor's squared outputs before their tanh", low=0)
        action_noise: float = pm.setting(
            0.2, "standard deviation of the exploration noise, in half action ranges", low=0
        )

    presets = presets.TD3
    replica_scopes = ("actor",)
    main_optimizer = "critic_optimizer"

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.scale = ActionScale(spec.bounded_actions("td3"))
        actors, critics = Makers(self, self.make_actor), Makers(self, self.make_critic)
        self.actor, self.actor_target = (Network(actors, spec.action.size) for _ in range(2))
        self.critic, self.critic_target = (TwinCritic(critics, spec.action.size) for _ in range(2))
        soft_update([self.actor_target, self.critic_target], [self.actor, self.critic])
        self.actor_optimizer, self.critic_optimizer = self.new_optimizer(self.actor), self.new_optimizer(self.critic)

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the action before its tanh."""
        return MLP(inputs, self.config.hidden, outputs)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic, from the encoder's features and the action to its value."""
        return q_head(inputs, outputs, self.config)

    def policy(self, obs: pm.Nest, noise: Any, mask: None) -> dict[str, tf.Tensor]:
        action = tf.tanh(self.actor(obs))
        return {"action": self.scale.to_box(action if noise is None else smoothed(action, noise))}

    def policy_noise(self, count: int, ctx: pm.Context) -> np.ndarray:
        deviation = 0.0 if ctx.greedy else self.config.action_noise
        return deviation * ctx.rng.standard_normal((count, self.spec.action.size), np.float32)

    def random_action(self, count: int, ctx: pm.Context) -> np.ndarray:
        return self.scale.uniform(ctx.rng, count)

    def update(self, batches: pm.Batch, lr: float) -> dict[str, Any]:
        return super().update(batches | smoothing_noise(batches, self.rng, self.config, self.spec.action.size), lr)

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        target = td_target(self.actor_target, self.critic_target, batch, batch["noise"])
        with step.minimizing(self.critic_optimizer, self.critic) as loss:
            features = self.critic.features(batch["obs"])
            metrics = critic_loss(self.critic.q_values(features, self.scale.to_unit(batch["action"])), target, batch)
            loss.add(metrics["critic_loss"], features)

        def update_actor() -> None:
            with step.minimizing(self.actor_optimizer, self.actor) as loss:
                outputs = self.actor(batch["obs"])
                q_values = for_inference(self.critic, batch["obs"], tf.tanh(outputs))
                loss.add(actor_loss(q_values, outputs, self.config.saturation_weight))
            soft_update([self.actor_target, self.critic_target], [self.actor, self.critic], self.config.tau)

        tf.cond(tf.equal(self.critic_optimizer.iterations % self.config.policy_delay, 0), update_actor, lambda: None)
        return metrics

    def estimates(self, obs: pm.Nest, mask: None) -> dict[str, tf.Tensor]:
        return {"values": self.critic.policy_value(obs, tf.tanh(self.actor(obs)))}

    def action_values(self, obs: pm.Nest, action: tf.Tensor) -> tf.Tensor:
        return self.critic.policy_value(obs, self.scale.to_unit(action))

    def features_of(self, obs: pm.Nest) -> tf.Tensor:
        return self.critic.features(obs)

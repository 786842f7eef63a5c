"""TD3+BC (Fujimoto and Gu, 2021): TD3, whose actor is also held close to the recorded actions."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

import parmod as pm
from parmod.agents.common import TwinCritic, critic_loss
from parmod.agents.offline.base import OfflineAgent
from parmod.agents.td3 import DelayedConfig, smoothing_noise, td_target
from parmod.modules.distributions import ActionScale
from parmod.modules.networks import MLP, soft_update
from parmod.modules.torso import Makers, Network
from parmod.modules.training import for_inference


def actor_loss(q_values: list[tf.Tensor], cloning_errors: tf.Tensor, alpha: Any) -> tf.Tensor:
    """The first critic's values are divided by their mean size, so that `alpha` suits any task."""
    size = tf.stop_gradient(tf.reduce_mean(tf.abs(q_values[0]))) + 1e-8
    return tf.reduce_mean(cloning_errors) - alpha * tf.reduce_mean(q_values[0]) / size


class TD3BC(OfflineAgent):
    """TD3 with a cloning term, for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(DelayedConfig, OfflineAgent.Config):
        alpha: float = pm.setting(2.5, "weight of the critic against cloning; 0 only clones", low=0)

    main_optimizer = "critic_optimizer"

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.scale = ActionScale(self._bounded_actions("a Box of actions with finite bounds"))
        self.actor_target = Network(self._actor_makers, spec.action.size)
        critics = Makers(self, self.make_critic)
        self.critic, self.critic_target = (TwinCritic(critics, spec.action.size) for _ in range(2))
        soft_update([self.actor_target, self.critic_target], [self.actor, self.critic])
        self.actor_optimizer, self.critic_optimizer = self.new_optimizer(self.actor), self.new_optimizer(self.critic)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic, from the encoder's features and the action to its value."""
        return MLP(inputs, self.config.hidden, outputs)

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
                cloning_errors = self.distribution.error(outputs, batch["action"])
                q_values = for_inference(self.critic, batch["obs"], tf.tanh(outputs))
                loss.add(actor_loss(q_values, cloning_errors, self.config.alpha))
            soft_update([self.actor_target, self.critic_target], [self.actor, self.critic], self.config.tau)

        tf.cond(tf.equal(self.critic_optimizer.iterations % self.config.policy_delay, 0), update_actor, lambda: None)
        return metrics

    def held_out_losses(self, batch: pm.Batch) -> pm.Metrics:
        return {"critic_loss": self._critic_loss_on(self._as_transitions(batch))}

    @pm.compiled(jit=False)
    def _critic_loss_on(self, batch: pm.Batch) -> tf.Tensor:
        batch = self._with_histories(batch)
        q_values = self.critic(batch["obs"], self.scale.to_unit(batch["action"]))
        return critic_loss(q_values, td_target(self.actor_target, self.critic_target, batch, 0.0), batch)["critic_loss"]

    def action_values(self, obs: pm.Nest, action: tf.Tensor) -> tf.Tensor:
        return self.critic.policy_value(obs, self.scale.to_unit(action))

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        return {"values": self.critic.policy_value(obs, tf.tanh(self.actor(obs)))}

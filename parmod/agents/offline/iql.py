"""Implicit Q-learning (Kostrikov et al., 2022), which never asks its critics about an action outside the data.

A value network learns an upper expectile of the critics' values, the critics learn from that network's next value, and
the actor clones the recorded actions, weighted by their advantage. The actor is deterministic for a Box, and its
learning rate is the critics'. All three losses use the networks from before the step.
"""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

import parmod as pm
from parmod.agents.common import DiscreteCritic, TwinCritic, critic_loss
from parmod.agents.offline.base import OfflineAgent
from parmod.modules.distributions import ActionScale
from parmod.modules.networks import MLP, soft_update
from parmod.modules.torso import Makers, Network


def expectile_loss(advantage: tf.Tensor, expectile: Any) -> tf.Tensor:
    return tf.reduce_mean(tf.where(advantage < 0, 1 - expectile, expectile) * tf.square(advantage))


def cloning_weights(advantage: tf.Tensor, sharpness: Any, limit: Any) -> tf.Tensor:
    return tf.minimum(tf.exp(sharpness * tf.stop_gradient(advantage)), limit)


class IQL(OfflineAgent):
    """Implicit Q-learning, for Box actions with finite bounds and for Discrete ones."""

    @dataclass(frozen=True)
    class Config(OfflineAgent.Config):
        expectile: float = pm.setting(
            0.7, "the value's expectile: 0.5 is the data's mean, and 1 its best", above=0, high=1
        )
        sharpness: float = pm.setting(3.0, "inverse temperature of the advantage weights (beta); 0 only clones", low=0)
        max_weight: float = pm.setting(100.0, "limit of the advantage weights", above=0)
        scale_rewards: bool = pm.setting(
            True, "sharpness is per typical advantage; false is per unit of the env's reward"
        )
        tau: float = pm.setting(0.005, "Polyak averaging rate of the target critics", above=0, high=1)

    main_optimizer = "critic_optimizer"

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        makers = Makers(self, self.make_critic)
        self.critic: DiscreteCritic | TwinCritic
        if getattr(spec.action, "kind", None) == "discrete":
            self.critic, self.critic_target = (DiscreteCritic(makers, self.distribution.size) for _ in range(2))
        else:
            self.scale = ActionScale(self._bounded_actions("Discrete actions, or a Box with finite bounds"))
            self.critic, self.critic_target = (TwinCritic(makers, spec.action.size) for _ in range(2))
        soft_update(self.critic_target, self.critic)
        self.value = Network(Makers(self, self.make_critic), 1)
        self.critic_optimizer = self.new_optimizer(self.critic)
        self.actor_optimizer = self.new_optimizer(self.actor, self.value)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic, as in SAC, or the value network, from the encoder's features to one number."""
        return MLP(inputs, self.config.hidden, outputs)

    def _targets(self, batch: pm.Batch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The actions as the critics take them, the value network's target, and the critics' target."""
        action = self.scale.to_unit(batch["action"]) if hasattr(self, "scale") else batch["action"]
        q_target = batch["reward"] + batch["discount"] * self.value(batch["next_obs"])[:, 0]
        return action, tf.minimum(*self.critic_target(batch["obs"], action)), q_target

    def _for_weights(self, advantage: tf.Tensor) -> tf.Tensor:
        """The paper rescales each dataset's rewards by hand. A minibatch's root mean square suits sparse ones too."""
        if self.config.scale_rewards:
            return tf.math.divide_no_nan(advantage, tf.sqrt(tf.reduce_mean(tf.square(advantage))))
        return advantage * self.value_scale.scale if self.config.normalize_reward else advantage

    def _value_and_actor_losses(self, batch: pm.Batch, value_target: tf.Tensor) -> dict[str, tf.Tensor]:
        config, advantage = self.config, value_target - self.value(batch["obs"])[:, 0]
        value_loss = expectile_loss(advantage, config.expectile)
        weights = cloning_weights(self._for_weights(advantage), config.sharpness, config.max_weight)
        weights *= batch.get("weight", 1.0)
        errors = self.distribution.error(self.actor(batch["obs"]), batch["action"], batch.get("mask"))
        return {"value_loss": value_loss, "actor_loss": tf.reduce_mean(weights * errors)}

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        action, value_target, q_target = self._targets(batch)
        with step.minimizing(self.critic_optimizer, self.critic) as loss:
            features = self.critic.features(batch["obs"])
            metrics = critic_loss(self.critic.q_values(features, action), q_target, batch)
            loss.add(metrics["critic_loss"], features)
        with step.minimizing(self.actor_optimizer, self.value, self.actor) as loss:
            metrics |= self._value_and_actor_losses(batch, value_target)
            loss.add(metrics["value_loss"] + metrics["actor_loss"])  # they share no variable
        soft_update(self.critic_target, self.critic, self.config.tau)
        return metrics

    def held_out_losses(self, batch: pm.Batch) -> pm.Metrics:
        return self._losses_on(self._as_transitions(batch))

    @pm.compiled(jit=False)
    def _losses_on(self, batch: pm.Batch) -> dict[str, tf.Tensor]:
        batch = self._with_histories(batch)
        action, value_target, q_target = self._targets(batch)
        loss = critic_loss(self.critic(batch["obs"], action), q_target, batch)["critic_loss"]
        return {"critic_loss": loss} | self._value_and_actor_losses(batch, value_target)

    def action_values(self, obs: pm.Nest, action: tf.Tensor) -> tf.Tensor:
        return self.critic.policy_value(obs, self.scale.to_unit(action))

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        q_values = {"q_values": tf.minimum(*self.critic(obs))} if isinstance(self.critic, DiscreteCritic) else {}
        return super().estimates(obs, mask) | {"values": self.value(obs)[:, 0]} | q_values

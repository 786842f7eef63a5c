"""Conservative Q-learning (Kumar et al., 2020): Q-learning that pushes down the values of actions outside the data.

With Discrete actions it is double Q-learning, and the `actor` is the Q-network. For a Box, the paper builds on SAC.
Here the actor is deterministic, as TD3's is, and Gaussian draws around its action stand in for a stochastic policy's.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents.common import TwinCritic, critic_loss, q_estimates, value_of
from parmod.agents.dqn import q_loss, q_target
from parmod.agents.offline.base import OfflineAgent
from parmod.agents.td3 import td_target
from parmod.modules.distributions import ActionScale, masked
from parmod.modules.networks import MLP, soft_update
from parmod.modules.torso import Makers, Network
from parmod.modules.training import for_inference

_SPREAD = 0.2  # of the draws around the actor's action, in half action ranges


def conservative_gap(q_values: tf.Tensor, q_logged: tf.Tensor, weight: Any = 1.0) -> tf.Tensor:
    """How far a soft maximum of `[batch, actions]` values lies above the logged action's."""
    return tf.reduce_mean(weight * (tf.reduce_logsumexp(q_values, -1) - q_logged))


def sampled_actions(centre: tf.Tensor, uniform: tf.Tensor, normal: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`[batch, draws, size]` actions in [-1, 1], half uniform and half near the `centre`, and their log-density."""
    actions = tf.concat([uniform, tf.clip_by_value(centre[:, None] + _SPREAD * normal, -1, 1)], 1)
    deviations = (actions - centre[:, None]) / _SPREAD
    near = tf.reduce_sum(-0.5 * tf.square(deviations) - math.log(_SPREAD * math.sqrt(2 * math.pi)), -1)
    anywhere = tf.zeros_like(near) - centre.shape[-1] * math.log(2)
    return actions, tf.reduce_logsumexp([near, anywhere], 0) - math.log(2)


class CQL(OfflineAgent):
    """Conservative Q-learning, for Discrete actions and for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(OfflineAgent.Config):
        conservatism: float = pm.setting(
            0.3, "weight of the penalty on actions outside the data (alpha); 0 is plain Q-learning", low=0
        )
        action_samples: int = pm.setting(
            4, "Box actions: uniform draws for the penalty, and as many near the actor's", low=1, high=100
        )
        tau: float = pm.setting(0.005, "Polyak averaging rate of the target critics", above=0, high=1)

    main_optimizer = "critic_optimizer"

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        if self._is_discrete:
            self.q_target = Network(self._actor_makers, self.distribution.size)
            soft_update(self.q_target, self.actor)
            self.critic_optimizer = self.new_optimizer(self.actor)
            return
        self.scale = ActionScale(self._bounded_actions("Discrete actions, or a Box with finite bounds"))
        makers = Makers(self, self.make_critic)
        self.critic, self.critic_target = (TwinCritic(makers, spec.action.size) for _ in range(2))
        soft_update(self.critic_target, self.critic)
        self.actor_optimizer, self.critic_optimizer = self.new_optimizer(self.actor), self.new_optimizer(self.critic)

    @property
    def _is_discrete(self) -> bool:
        return getattr(self.spec.action, "kind", None) == "discrete"

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network to the action before its tanh. With Discrete actions, `make_critic` builds it."""
        return self.make_critic(inputs, outputs) if self._is_discrete else super().make_actor(inputs, outputs)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic: from the encoder's features and the action to its value, or from the features to all values."""
        return MLP(inputs, self.config.hidden, outputs)

    def update(self, batches: pm.Batch, lr: float) -> dict[str, Any]:
        if not self._is_discrete:
            shape = *batches["reward"].shape, self.config.action_samples, self.spec.action.size
            uniform, normal = 2 * self.rng.random(shape, np.float32) - 1, self.rng.standard_normal(shape, np.float32)
            batches = batches | {"uniform": uniform, "normal": normal}
        return super().update(batches, lr)

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        return self._discrete_step(batch, step) if self._is_discrete else self._box_step(batch, step)

    def _discrete_target(self, batch: pm.Batch) -> tf.Tensor:
        return q_target(self.q_target(batch["next_obs"]), self.actor(batch["next_obs"]), batch)

    def _discrete_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        target = self._discrete_target(batch)
        with step.minimizing(self.critic_optimizer, self.actor) as loss:
            features = self.actor.features(batch["obs"])
            q_values = self.actor.from_features(features)
            metrics = q_loss(q_values, target, batch)
            allowed, logged = masked(q_values, batch.get("mask")), value_of(batch["action"], q_values)
            gap = conservative_gap(allowed, logged, batch.get("weight", 1.0))
            loss.add(metrics["loss"] + self.config.conservatism * gap, features)
        soft_update(self.q_target, self.actor, self.config.tau)
        return {"critic_loss": metrics["loss"], "q": metrics["q"], "errors": metrics["errors"], "gap": gap}

    def _box_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        target = td_target(self.actor, self.critic_target, batch, 0.0)
        drawn, log_density = sampled_actions(tf.tanh(self.actor(batch["obs"])), batch["uniform"], batch["normal"])
        with step.minimizing(self.critic_optimizer, self.critic) as loss:
            features = self.critic.features(batch["obs"])
            logged = self.critic.q_values(features, self.scale.to_unit(batch["action"]))
            metrics = critic_loss(logged, target, batch)
            repeated = tf.reshape(tf.tile(features, (1, drawn.shape[1])), (-1, features.shape[-1]))
            others = self.critic.q_values(repeated, tf.reshape(drawn, (-1, drawn.shape[-1])))
            gaps = [
                conservative_gap(tf.reshape(values, log_density.shape) - log_density, q, batch.get("weight", 1.0))
                for values, q in zip(others, logged, strict=True)
            ]
            loss.add(metrics["critic_loss"] + self.config.conservatism * tf.add_n(gaps), features)
        with step.minimizing(self.actor_optimizer, self.actor) as loss:
            action = tf.tanh(self.actor(batch["obs"]))
            loss.add(-tf.reduce_mean(for_inference(self.critic.policy_value, batch["obs"], action)))
        soft_update(self.critic_target, self.critic, self.config.tau)
        return metrics | {"gap": gaps[0]}

    def held_out_losses(self, batch: pm.Batch) -> pm.Metrics:
        return {"critic_loss": self._critic_loss_on(self._as_transitions(batch))}

    @pm.compiled(jit=False)
    def _critic_loss_on(self, batch: pm.Batch) -> tf.Tensor:
        batch = self._with_histories(batch)
        if self._is_discrete:
            return q_loss(self.actor(batch["obs"]), self._discrete_target(batch), batch)["loss"]
        q_values = self.critic(batch["obs"], self.scale.to_unit(batch["action"]))
        return critic_loss(q_values, td_target(self.actor, self.critic_target, batch, 0.0), batch)["critic_loss"]

    def action_values(self, obs: pm.Nest, action: tf.Tensor) -> tf.Tensor:
        return self.critic.policy_value(obs, self.scale.to_unit(action))

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        if self._is_discrete:
            return super().estimates(obs, mask) | q_estimates(self.actor(obs), mask)
        return {"values": self.critic.policy_value(obs, tf.tanh(self.actor(obs)))}

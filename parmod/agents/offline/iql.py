"""Implicit Q-learning (Kostrikov et al., 2022), which never asks its critics about an action outside the data.

A value network learns an upper expectile of the critics' values, the critics learn from that network's next value, and
the actor clones the recorded actions, weighted by their advantage. The actor is deterministic for a Box, and its
learning rate is the critics'. All three losses use the networks from before the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.discrete_sac import DiscreteCritic
from parmod.agents.sac import critic_loss, step_critics, tau_setting
from parmod.graphs.compiled import compiled
from parmod.modules.base import Batch, Episode, Metrics
from parmod.modules.distributions import ActionScale
from parmod.modules.extra_loss import with_extra_terms
from parmod.modules.networks import MLP, Actor, TwinCritic, soft_update
from parmod.modules.offline_agent import OfflineAgent, OfflineConfig
from parmod.modules.training import TrainingPass
from parmod.utils.nest import Nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


def expectile_loss(advantage: tf.Tensor, expectile: Any) -> tf.Tensor:
    return tf.reduce_mean(tf.where(advantage < 0, 1 - expectile, expectile) * tf.square(advantage))


def cloning_weights(advantage: tf.Tensor, sharpness: Any, limit: Any) -> tf.Tensor:
    return tf.minimum(tf.exp(sharpness * tf.stop_gradient(advantage)), limit)


class IQL(OfflineAgent):
    """Implicit Q-learning, for Box actions with finite bounds and for Discrete ones."""

    @dataclass(frozen=True)
    class Config(OfflineConfig):
        expectile: float = setting(
            0.7, "which value is learned: 0.5 is the data's mean, and 1 its best", above=0, high=1
        )
        sharpness: float = setting(3.0, "an action's weight is exp(this times its advantage); 0 only clones", low=0)
        max_weight: float = setting(100.0, "limit of that weight", above=0)
        scale_rewards: bool = setting(True, "multiply rewards by the longest episode's steps over the range of returns")
        tau: float = tau_setting()

    transient = ("_extremes",)
    _main_optimizer = "critic_optimizer"

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        makers = self._makers("make_critic")
        if getattr(spec.action, "kind", None) == "discrete":
            self.critic, self.critic_target = (DiscreteCritic(self.policy.size, makers) for _ in range(2))
        else:
            self.scale = ActionScale(self._bounded_actions("Discrete actions, or a Box with finite bounds"))
            self.critic, self.critic_target = (TwinCritic(spec, self.config, makers) for _ in range(2))
        soft_update(self.critic_target, self.critic)
        self.value = Actor(spec, self.config, 1, makers)
        self.critic_optimizer = self._new_adam(self.critic)
        self.actor_optimizer = self._new_adam(self.actor, self.value)
        self.reward_scale = tf.Variable(1.0, trainable=False)
        self._extremes = np.inf, -np.inf, 0

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic, as in SAC, or the value network, from the encoder's features to one number."""
        return MLP(inputs, self.config.hidden, outputs)

    def _measure(self, episodes: Sequence[Episode]) -> None:
        worst, best, longest = self._extremes
        for own in episodes:
            worst, best, longest = min(worst, own.total_reward), max(best, own.total_reward), max(longest, own.length)
        self._extremes = worst, best, longest
        if self.config.scale_rewards and not self.config.clip_reward:
            differ = best - worst > 1e-4 * max(abs(best), abs(worst))
            self.reward_scale.assign(longest / (best - worst) if differ else 1.0)

    def _estimates_for(self, obs: Nest, mask: Any) -> dict[str, tf.Tensor]:
        return super()._estimates_for(obs, mask) | {"values": self.value(obs)[:, 0] / self.reward_scale}

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        return self._step(batches, lr)

    def _targets(self, batch: Batch, obs: Nest) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The actions as the critics take them, what the value network learns from, and what the critics do."""
        action = self.scale.to_unit(batch["action"]) if hasattr(self, "scale") else batch["action"]
        next_value = self.value(self.normalizer(batch["next_obs"]))[:, 0]
        target = self.reward_scale * batch["reward"] + batch["discount"] * next_value
        return action, tf.minimum(*self.critic_target(obs, action)), target

    def _actor_loss(self, batch: Batch, obs: Nest, advantage: tf.Tensor) -> tf.Tensor:
        weights = cloning_weights(advantage, self.config.sharpness, self.config.max_weight) * batch.get("weight", 1.0)
        return tf.reduce_mean(weights * self.policy.error(self.actor(obs), batch["action"], batch.get("mask")))

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        obs = self.normalizer(batch["obs"])
        action, q, target = self._targets(batch, obs)
        metrics = step_critics(
            self, lambda: critic_loss(self.critic(obs, action), target, batch), batch, lr, self.actor, self.value
        )
        with tf.GradientTape() as tape, TrainingPass(self.value, self.actor) as training:
            advantage = q - self.value(obs)[:, 0]
            metrics["value_loss"] = expectile_loss(advantage, self.config.expectile)
            metrics["actor_loss"] = self._actor_loss(batch, obs, advantage)
            # The two share no variable, so a step on their sum is a step on each.
            loss = with_extra_terms(training.regularised(metrics["value_loss"] + metrics["actor_loss"]), batch)
        self.actor_optimizer.minimize(tape, loss, lr)
        soft_update(self.critic_target, self.critic, self.config.tau)
        return metrics

    def held_out_losses(self, batch: Batch) -> Metrics:
        return self._losses_on(self._as_transitions(batch))

    @compiled(jit=False)
    def _losses_on(self, batch: Batch) -> dict[str, tf.Tensor]:
        obs = self.normalizer(batch["obs"])
        action, q, target = self._targets(batch, obs)
        advantage = q - self.value(obs)[:, 0]
        return {
            "critic_loss": critic_loss(self.critic(obs, action), target, batch)["critic_loss"],
            "value_loss": expectile_loss(advantage, self.config.expectile),
            "actor_loss": self._actor_loss(batch, obs, advantage),
        }

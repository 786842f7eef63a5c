"""TD3+BC (Fujimoto and Gu, 2021): TD3, whose actor is also held close to the recorded actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from parmod.agents.sac import critic_loss, step_critics
from parmod.agents.td3 import smoothed, twin_target, with_target_noise
from parmod.graphs.compiled import compiled
from parmod.modules.base import Batch, Metrics
from parmod.modules.distributions import ActionScale
from parmod.modules.extra_loss import with_extra_terms
from parmod.modules.networks import MLP, Actor, TwinCritic, soft_update
from parmod.modules.offline_agent import OfflineAgent, OfflineConfig
from parmod.modules.training import TrainingPass
from parmod.utils.nest import Nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


def actor_loss(values: Sequence[tf.Tensor], errors: tf.Tensor, alpha: Any) -> tf.Tensor:
    """The first critic's values are divided by their mean size, so that `alpha` suits any scale of reward."""
    size = tf.stop_gradient(tf.reduce_mean(tf.abs(values[0]))) + 1e-8
    return tf.reduce_mean(errors) - alpha * tf.reduce_mean(values[0]) / size


class TD3BC(OfflineAgent):
    """TD3 with a cloning term, for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(OfflineConfig):
        alpha: float = setting(2.5, "weight of the critic against cloning; 0 only clones", low=0)
        tau: float = setting(0.005, "how far the target networks move at an actor update", above=0, high=1)
        policy_delay: int = setting(2, "critic updates for each actor update", low=1)
        target_noise: float = setting(0.2, "standard deviation of the noise that smooths the target", low=0)
        target_noise_clip: float = setting(0.5, "limit of that noise", low=0)

    _main_optimizer = "critic_optimizer"

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.scale = ActionScale(self._bounded_actions("a Box of actions with finite bounds"))
        self.actor_target = Actor(spec, self.config, spec.action.size, self._makers("make_actor"))
        critics = self._makers("make_critic")
        self.critic, self.critic_target = (TwinCritic(spec, self.config, critics) for _ in range(2))
        soft_update([self.actor_target, self.critic_target], [self.actor, self.critic])
        self.actor_optimizer, self.critic_optimizer = self._new_adam(self.actor), self._new_adam(self.critic)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic, from the encoder's features and the action to its value."""
        return MLP(inputs, self.config.hidden, outputs)

    def _estimates_for(self, obs: Nest, mask: Any) -> dict[str, tf.Tensor]:
        return {"values": tf.minimum(*self.critic(obs, tf.tanh(self.actor(obs))))}

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        return self._step(with_target_noise(batches, self.rng, self.config, self.spec.action.size), lr)

    def _target(self, batch: Batch) -> tf.Tensor:
        next_obs = self.normalizer(batch["next_obs"])
        next_action = smoothed(tf.tanh(self.actor_target(next_obs)), batch.get("noise", 0.0))
        return twin_target(self.critic_target(next_obs, next_action), batch)

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        obs, target = self.normalizer(batch["obs"]), self._target(batch)
        taken = self.scale.to_unit(batch["action"])
        metrics = step_critics(self, lambda: critic_loss(self.critic(obs, taken), target, batch), batch, lr, self.actor)

        def update_actor() -> None:
            with tf.GradientTape() as tape:
                with TrainingPass(self.actor) as training:
                    outputs = self.actor(obs)
                errors = self.policy.error(outputs, batch["action"])
                loss = actor_loss(self.critic(obs, tf.tanh(outputs)), errors, self.config.alpha)
                loss = with_extra_terms(training.regularised(loss), batch)
            self.actor_optimizer.minimize(tape, loss, lr)
            soft_update([self.actor_target, self.critic_target], [self.actor, self.critic], self.config.tau)

        tf.cond(tf.equal(self.critic_optimizer.iterations % self.config.policy_delay, 0), update_actor, lambda: None)
        return metrics

    def held_out_losses(self, batch: Batch) -> Metrics:
        return {"critic_loss": self._critic_loss_on(self._as_transitions(batch))}

    @compiled(jit=False)
    def _critic_loss_on(self, batch: Batch) -> tf.Tensor:
        values = self.critic(self.normalizer(batch["obs"]), self.scale.to_unit(batch["action"]))
        return critic_loss(values, self._target(batch), batch)["critic_loss"]

"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.presets import BLIND_PENDULUM, CONTINUOUS
from parmod.agents.sac import critic_loss, step_critics
from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.agent import Context
from parmod.modules.base import Batch
from parmod.modules.distributions import ActionScale
from parmod.modules.extra_loss import with_extra_terms
from parmod.modules.memory_agent import remembering
from parmod.modules.networks import MLP, Actor, TwinCritic, features_from, soft_update
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.open_agent import OpenConfig
from parmod.modules.sequence_replay import MemoryReplayAgent, ReplayMemoryConfig
from parmod.modules.training import TrainingPass
from parmod.utils.nest import Nest, leaves
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


def with_target_noise(batches: Batch, rng: np.random.Generator, config: Any, size: int) -> Batch:
    noise = config.target_noise * rng.standard_normal((*batches["reward"].shape, size))
    return batches | {"noise": noise.clip(-config.target_noise_clip, config.target_noise_clip)}


def smoothed(action: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(action + noise, -1, 1)


def twin_target(next_values: Sequence[tf.Tensor], batch: Batch) -> tf.Tensor:
    return batch["reward"] + batch["discount"] * tf.minimum(*next_values)


def actor_loss(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """The actor follows the first critic alone."""
    return -tf.reduce_mean(values[0])


class TD3(MemoryReplayAgent):
    """Twin delayed DDPG, for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(ReplayMemoryConfig, OpenConfig, OffPolicyAgent.Config):
        tau: float = setting(0.005, "how far the target networks move at an actor update", above=0, high=1)
        policy_delay: int = setting(2, "critic updates for each actor update", low=1)
        action_noise: float = setting(0.1, "standard deviation of the exploration noise, in radii of the box", low=0)
        target_noise: float = setting(0.2, "standard deviation of the noise that smooths the target", low=0)
        target_noise_clip: float = setting(0.5, "limit of that noise", low=0)

    presets = CONTINUOUS | BLIND_PENDULUM
    replica_scopes = ("actor",)
    _main_optimizer = "critic_optimizer"

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.scale = ActionScale(spec.bounded_actions("td3"))
        actors, critics = self._makers("make_actor"), self._makers("make_critic")
        self.actor, self.actor_target = (Actor(spec, self.config, spec.action.size, actors) for _ in range(2))
        self.critic, self.critic_target = (TwinCritic(spec, self.config, critics) for _ in range(2))
        soft_update([self.actor_target, self.critic_target], [self.actor, self.critic])
        self.actor_optimizer, self.critic_optimizer = self._new_adam(self.actor), self._new_adam(self.critic)

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the action before its tanh."""
        return MLP(inputs, self.config.hidden, outputs)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """One critic, from the encoder's features and the action to its value."""
        return MLP(inputs, self.config.hidden, outputs)

    def features_of(self, obs: Nest) -> tf.Tensor:
        return features_from(self.critic, obs)

    @remembering
    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        shape = len(leaves(obs)[0]), self.spec.action.size
        if ctx.env_steps < self.config.warmup_steps and not ctx.greedy:
            return {"action": self.scale.to_box(ctx.rng.uniform(-1, 1, shape).astype(np.float32))}
        deviation = 0.0 if ctx.greedy else self.config.action_noise
        noise = deviation * ctx.rng.standard_normal(shape, np.float32)
        return {"action": self._with_carry("_sample", obs, ctx, noise)}

    @fast
    def _sample(self, obs: Nest, noise: Any) -> tf.Tensor:
        return self.scale.to_box(tf.clip_by_value(tf.tanh(self.actor(obs)) + noise, -1, 1))

    def greedy_action(self, obs: Nest, mask: Any = None) -> tf.Tensor:
        return self.scale.to_box(tf.tanh(self.actor(obs)))

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        return {"values": self._with_carry("_greedy_value", obs, ctx)}

    @fast
    def _greedy_value(self, obs: Nest) -> tf.Tensor:
        return tf.minimum(*self.critic(obs, tf.tanh(self.actor(obs))))

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        return self._step(with_target_noise(batches, self.rng, self.config, self.spec.action.size), lr)

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = self._with_replayed_past(batch)
        next_action = smoothed(tf.tanh(self.actor_target(batch["next_obs"])), batch["noise"])
        target = twin_target(self.critic_target(batch["next_obs"], next_action), batch)
        obs, taken = batch["obs"], self.scale.to_unit(batch["action"])
        metrics = step_critics(self, lambda: critic_loss(self.critic(obs, taken), target, batch), batch, lr, self.actor)

        def update_actor() -> None:
            with tf.GradientTape() as tape:
                with TrainingPass(self.actor) as training:
                    action = tf.tanh(self.actor(batch["obs"]))
                loss = with_extra_terms(training.regularised(actor_loss(self.critic(batch["obs"], action))), batch)
            self.actor_optimizer.minimize(tape, loss, lr)
            soft_update([self.actor_target, self.critic_target], [self.actor, self.critic], self.config.tau)

        tf.cond(tf.equal(self.critic_optimizer.iterations % self.config.policy_delay, 0), update_actor, lambda: None)
        return metrics

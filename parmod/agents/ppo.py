"""Proximal policy optimisation (Schulman et al., 2017) with generalised advantage estimation.

The actor and the critic share an encoder. With the setting `memory`, each has its own RNN after it.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import RolloutConfig, StateEncoder
from parmod.modules.distributions import ActionDistribution
from parmod.modules.memory import MemoryConfig
from parmod.modules.networks import MLP
from parmod.modules.returns import annealed_lr, explained_variance, gae
from parmod.modules.torso import Makers, observation_of
from parmod.modules.training import encode


def ppo_loss(
    log_prob: tf.Tensor, entropy: tf.Tensor, value: tf.Tensor, batch: pm.Batch, config: Any
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The loss and its metrics. `batch` has the acting policy's `log_prob`, the `advantage` and the value `target`.

    Clipping only stops a push, and the KL penalty also pulls back. Without it, a rare bad step can wreck a good policy.
    """
    mean, variance = tf.nn.moments(batch["advantage"], [0])
    advantage = (batch["advantage"] - mean) * tf.math.rsqrt(variance + 1e-12)
    log_ratio = log_prob - batch["log_prob"]
    ratio = tf.exp(log_ratio)
    clipped = tf.clip_by_value(ratio, 1 - config.clip, 1 + config.clip)
    policy_loss = -tf.reduce_mean(tf.minimum(ratio * advantage, clipped * advantage))
    value_loss = 0.5 * tf.reduce_mean(tf.square(value - batch["target"]))
    entropy = tf.reduce_mean(entropy)
    kl = tf.reduce_mean(ratio - 1 - log_ratio)
    loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy + config.kl_weight * kl
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}


class PPO(pm.OnPolicyAgent):
    """Proximal policy optimisation, for any action space."""

    @dataclass(frozen=True)
    class Config(MemoryConfig, RolloutConfig):
        lr: float = pm.setting(1e-3, "Adam's learning rate", above=0)
        epochs: int = pm.setting(8, "passes over each round's batch", low=1, high=10_000)
        gae_lambda: float = pm.setting(0.9, "lambda of GAE", low=0, high=1)
        clip: float = pm.setting(0.2, "clip range of the probability ratio", above=0)
        entropy_weight: float = pm.setting(0.02, "weight of the entropy bonus", low=0)
        kl_weight: float = pm.setting(0.5, "weight of the KL divergence from the acting policy", low=0)
        value_weight: float = pm.setting(0.5, "weight of the value loss", low=0)
        activation: Literal["tanh", "relu", "gelu", "silu"] = pm.setting("tanh", "activation of the hidden layers")
        log_std: float = pm.setting(0.0, "initial log standard deviation of Box actions, in half action ranges")
        central_critic: bool = pm.setting(False, "multi-agent: the critic also sees the env's state (MAPPO)")

    presets = presets.PPO
    replica_scopes = ("encoder", "actor", "distribution")
    initial_only = ("log_std",)
    noise_is_per_row = learns_from_tensors = True
    estimates_without_mask = ("values",)

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        config = self.config
        actor_makers, critic_makers = Makers(self, self.make_actor), Makers(self, self.make_critic)
        self.encoder, encoded = actor_makers.encoder()
        self.actor_memory, features = actor_makers.memory(self._encode, encoded)  # an RNN, or the identity
        self.critic_memory, _ = critic_makers.memory(self._encode, encoded)
        self.distribution = ActionDistribution(spec.action, config.log_std)
        self.actor = actor_makers.head(features, self.distribution.size)
        self._state_reader = StateEncoder(spec, enabled=config.central_critic, normalize=config.normalize_obs)
        self.critic = critic_makers.head(features + self._state_reader.size, 1)
        networks = self.encoder, self.actor, self.distribution, self.critic, self.actor_memory, self.critic_memory
        self.optimizer = self.new_optimizer(*networks, self._state_reader, clipped=True, epsilon=1e-5)

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the actions' logits or means."""
        return MLP(inputs, self.config.hidden, outputs, self.config.activation, output_gain=0.01)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the value."""
        return MLP(inputs, self.config.hidden, outputs, self.config.activation, output_gain=1.0)

    def _encode(self, obs: pm.Nest) -> tf.Tensor:
        return encode(self.encoder, self.normalizer(observation_of(obs)))

    def _actor_outputs(self, obs: pm.Nest) -> tf.Tensor:
        return encode(self.actor, self.actor_memory(obs, self._encode(obs)))

    def _value(self, critic_features: tf.Tensor, state: pm.Nest) -> tf.Tensor:
        return encode(self.critic, self._state_reader(critic_features, state))[:, 0]

    def state_value(self, obs: pm.Nest, state: pm.Nest) -> tf.Tensor:
        return self._value(self.critic_memory(obs, self._encode(obs)), state)

    def policy(self, obs: pm.Nest, noise: Any, mask: Any) -> dict[str, Any]:
        action, log_prob = self.distribution.sample(self._actor_outputs(obs), noise, mask)
        return {"action": action, "log_prob": log_prob}

    def policy_noise(self, count: int, ctx: pm.Context) -> np.ndarray:
        noise = self.distribution.noise(ctx.rng, count)
        return noise * 0 if ctx.greedy else noise

    def round_lr(self, info: pm.RoundInfo, new_steps: int) -> float:
        """At the rollout's first step, so that the first update has the full rate."""
        return annealed_lr(self.config, info.env_steps - new_steps)

    def learn_from_rollout(self, rollout: pm.Batch, lr: float) -> pm.Metrics:
        config, ends = self.config, (rollout["terminated"], rollout["truncated"])
        value, next_value = map(self.value_scale.to_env, self.rollout_values(rollout))
        advantage, target = gae(
            self.rollout_rewards(rollout), value, next_value, *ends, config.gamma, config.gae_lambda
        )
        target = self.value_scale(target)
        advantage = self.value_scale.standard_difference(advantage)
        metrics = self.run_epochs(rollout, lr, advantage=advantage, target=target)
        self._state_reader.update_statistics(rollout)
        return {**metrics, "explained_variance": explained_variance(advantage, target), "lr": lr}

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        obs = batch["obs"]
        with step.minimizing(self.optimizer, self.encoder, self.actor, self.critic) as loss:
            encoded = self._encode(obs)
            actor_features, critic_features = self.actor_memory(obs, encoded), self.critic_memory(obs, encoded)
            outputs = encode(self.actor, actor_features)
            log_prob, entropy = self.distribution.log_prob_and_entropy(outputs, batch["action"], batch.get("mask"))
            value = self._value(critic_features, batch.get("state"))
            total, metrics = ppo_loss(log_prob, entropy, value, batch, self.config)
            loss.add(total, actor_features)
        return metrics

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        found = {} if self.config.central_critic else {"values": self.state_value(obs, None)}
        probabilities = self.distribution.probabilities(self._actor_outputs(obs), mask)
        return found if probabilities is None else found | {"probabilities": probabilities}

    def features_of(self, obs: pm.Nest) -> tf.Tensor:
        return self.actor_memory(obs, self._encode(obs))

    def acting_columns(self, batch: pm.Batch) -> dict[str, tf.Tensor]:
        outputs = self._actor_outputs(batch["obs"])
        return {"log_prob": self.distribution.log_prob_and_entropy(outputs, batch["action"], batch.get("mask"))[0]}

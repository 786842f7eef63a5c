"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose critics learn the return's quantiles.

The target pools both critics' atoms and drops the highest, which curbs overestimation more finely than a minimum.
"""

from dataclasses import dataclass

import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import TwinCritic, layer_norm_setting, quantile_loss
from parmod.agents.sac import SAC, GaussianActions, SoftConfig
from parmod.modules.memory import ReplayMemoryConfig
from parmod.modules.networks import soft_update
from parmod.modules.torso import Makers
from parmod.modules.training import encode
from parmod.utils import limits


class QuantileCritics(TwinCritic):
    def q_values(self, features: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        """Each critic's `[batch, atoms]`."""
        inputs = tf.concat([features, action], -1)
        return [encode(head, inputs) for head in self.heads]

    def policy_value(self, obs: pm.Nest, action: tf.Tensor) -> tf.Tensor:
        """The actor follows the mean of all atoms, none dropped."""
        return tf.reduce_mean(tf.concat(self(obs, action), -1), -1)


def truncated_target(next_atoms: list[tf.Tensor], entropy_bonus: tf.Tensor, dropped: int, batch: pm.Batch) -> tf.Tensor:
    pooled = tf.sort(tf.concat(next_atoms, -1))
    kept = pooled[:, : pooled.shape[-1] - dropped * len(next_atoms)]
    return batch["reward"][:, None] + batch["discount"][:, None] * (kept + entropy_bonus[:, None])


def quantile_critic_loss(atoms: list[tf.Tensor], target: tf.Tensor, batch: pm.Batch) -> dict[str, tf.Tensor]:
    errors = tf.reduce_mean([quantile_loss(of_critic, target) for of_critic in atoms], 0)
    loss = tf.reduce_mean(batch.get("weight", 1.0) * errors)
    return {"critic_loss": loss, "q": tf.reduce_mean(atoms[0]), "errors": errors}


class TQC(SAC):
    """SAC with truncated quantile critics, for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(ReplayMemoryConfig, SoftConfig):
        tau: float = pm.setting(0.02, "Polyak averaging rate of the target critics", above=0, high=1)
        layer_norm: bool = layer_norm_setting()
        atoms: int = pm.setting(25, "quantiles that each critic learns", low=1, high=limits.ATOMS)
        dropped_atoms: int = pm.setting(2, "top quantiles dropped from the target, per critic", low=0)

        def __post_init__(self) -> None:
            if self.dropped_atoms >= self.atoms:
                raise ValueError(f"dropped_atoms must be below atoms, {self.atoms}, not {self.dropped_atoms}.")

    presets = presets.TQC

    def _new_distribution(self) -> GaussianActions:
        return self._new_gaussian()

    def _build_critics(self, makers: Makers) -> None:
        action_size, atoms = self.spec.action.size, self.config.atoms
        self.critic, self.critic_target = (QuantileCritics(makers, action_size, atoms) for _ in range(2))
        soft_update(self.critic_target, self.critic)

    def _update_critics(self, batch: pm.Batch, step: pm.GradientStep, temperature: tf.Tensor) -> dict[str, tf.Tensor]:
        next_action, next_log_prob = self._sample_next_action(batch)
        next_atoms = self.critic_target(batch["next_obs"], next_action)
        target = truncated_target(next_atoms, -temperature * next_log_prob, self.config.dropped_atoms, batch)
        with step.minimizing(self.critic_optimizer, self.critic) as loss:
            features = self.critic.features(batch["obs"])
            atoms = self.critic.q_values(features, self.distribution.for_critic(batch["action"]))
            metrics = quantile_critic_loss(atoms, target, batch)
            loss.add(metrics["critic_loss"], features)
        return metrics

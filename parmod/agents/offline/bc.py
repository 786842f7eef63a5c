"""Behaviour cloning (Pomerleau, 1988): supervised learning of the recorded actions."""

from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

import parmod as pm
from parmod.agents.offline.base import OfflineAgent


class BC(OfflineAgent):
    """Behaviour cloning, for any action space: squared error for a Box, and cross-entropy for discrete actions."""

    @dataclass(frozen=True)
    class Config(OfflineAgent.Config):
        activation: Literal["tanh", "relu", "gelu", "silu"] = pm.setting("relu", "activation of the hidden layers")
        normalize_reward: bool = pm.setting(False, "not used, since cloning ignores rewards")
        squash: bool = pm.setting(
            True, "pass a bounded Box's actions through a tanh, as SAC and TD3 do and PPO does not"
        )

    ignored_settings = ("gamma", "n_step", "clip_reward", "normalize_reward")
    maximises_return = False

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.optimizer = self.new_optimizer(self.actor)

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        with step.minimizing(self.optimizer, self.actor) as loss:
            features = self.actor.features(batch["obs"])
            errors = self.distribution.error(self.actor.from_features(features), batch["action"], batch.get("mask"))
            cloning_loss = tf.reduce_mean(batch.get("weight", 1.0) * errors)
            loss.add(cloning_loss, features)
        return {"loss": cloning_loss, "errors": errors}

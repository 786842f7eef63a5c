"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from dataclasses import dataclass

import tensorflow as tf

from parmod.modules import presets
from parmod.modules.base import Batch
from parmod.modules.continuous import TwinCritic, critic_loss
from parmod.modules.networks import learnable, soft_update
from parmod.modules.soft import SoftAgent, soft_target
from parmod.modules.training import TrainingPass
from parmod.utils.adam import Adam
from parmod.utils.compiled import compiled
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


class SAC(SoftAgent):
    @dataclass(frozen=True)
    class Config(SoftAgent.Config):
        tau: float = setting(0.005, "how far the target critics move in a gradient step", above=0, high=1)

    presets = presets.SAC

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.critic, self.critic_target = TwinCritic(spec, self.config), TwinCritic(spec, self.config)
        soft_update(self.critic_target, self.critic)
        self.critic_optimizer = Adam(learnable(self.critic))

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        temperature = tf.exp(self.log_temperature)
        next_action, next_log_prob = self._policy(batch["next_obs"], batch["next_noise"])
        target = soft_target(self.critic_target(batch["next_obs"], next_action), next_log_prob, temperature, batch)
        with tf.GradientTape() as tape, TrainingPass(self.critic) as training:
            metrics = critic_loss(self.critic(batch["obs"], self.scale.to_unit(batch["action"])), target, batch)
            loss = training.regularised(metrics["critic_loss"])
        self.critic_optimizer.minimize(tape, loss, lr)
        soft_update(self.critic_target, self.critic, self.config.tau)
        return metrics | self._improve_policy(batch, temperature, lr) | {"temperature": temperature}

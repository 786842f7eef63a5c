"""Random network distillation (Burda et al., 2019): a bonus for the states that a predictor has not learned yet."""

from dataclasses import dataclass

import tensorflow as tf

import parmod as pm
from parmod.agents import PPO
from parmod.modules.networks import MLP, Encoder


class CuriousPPO(PPO):
    @dataclass(frozen=True)
    class Config(PPO.Config):
        bonus: float = pm.setting(1.0, "the reward for a unit of surprise", low=0)

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.flatten = Encoder(spec.obs)
        self.target, self.predictor = (MLP(self.flatten(spec.zero_obs()).shape[1], [64], 32) for _ in range(2))
        self.target.trainable = False

    @pm.fast
    def surprise(self, obs):
        return tf.reduce_sum(tf.square(self.predictor(self.flatten(obs)) - self.target(self.flatten(obs))), -1)

    def annotate(self, batch):
        return {"reward": batch["reward"] + [self.config.bonus * self.surprise(obs) for obs in batch["next_obs"]]}

    def extra_loss(self, batch, features):
        return {"distillation_loss": self.surprise(batch["next_obs"])}


job = pm.Job("Lock", {"agent": CuriousPPO}, steps=100_000)

if __name__ == "__main__":
    job.main()

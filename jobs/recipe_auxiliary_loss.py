"""An auxiliary loss: PPO's encoder also learns to predict how an action changes the observation."""

from dataclasses import dataclass

import tensorflow as tf

import parmod as pm
from parmod.agents import PPO
from parmod.modules.networks import MLP

pm.register("model", "dense", lambda obs, width=64: MLP(obs.size, [width], width, "tanh"))


class PredictivePPO(PPO):
    @dataclass(frozen=True)
    class Config(PPO.Config):
        prediction_weight: float = pm.setting(1.0, "weight of the prediction's error", low=0)

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.actions = spec.discrete_actions("PredictivePPO")
        self.predictor = MLP(self.feature_size + self.actions, [64], spec.obs.size)

    def extra_loss(self, batch, features):
        guess = self.predictor(tf.concat([features, tf.one_hot(batch["action"], self.actions)], -1))
        errors = tf.square(guess - (batch["next_obs"] - batch["obs"]))
        return {"prediction_loss": self.config.prediction_weight * errors}


agent = pm.module(PredictivePPO, model="dense", schedules={"prediction_weight": "linear:0"})
job = pm.Job("Acrobot-v1", {"agent": agent}, steps=200_000)

if __name__ == "__main__":
    job.main()

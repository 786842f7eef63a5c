"""Networks of your own: an encoder with arguments, and critics with dropout and layer norm (Hiraoka et al., 2022)."""

import keras

import parmod as pm
from parmod.agents import SAC


def dense_encoder(obs, width=32, activation="tanh"):
    return keras.layers.Dense(width, activation)


pm.register("model", "dense", dense_encoder)


class DropoutSAC(SAC):
    def make_critic(self, inputs, outputs):
        critic = keras.Sequential()
        for size in self.config.hidden:
            critic.add(keras.layers.Dense(size))
            critic.add(keras.layers.Dropout(0.01))
            critic.add(keras.layers.LayerNormalization())
            critic.add(keras.layers.ReLU())
        critic.add(keras.layers.Dense(outputs))
        return critic


job = pm.Job("Pendulum-v1", {"agent": pm.module(DropoutSAC, model="dense", model_kwargs={"width": 64})})

if __name__ == "__main__":
    job.main()

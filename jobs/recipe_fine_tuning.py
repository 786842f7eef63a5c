"""Fine-tuning: an encoder that learned on Pendulum stays frozen, while new heads learn to choose among three torques.

parmod train ppo Pendulum-v1 --import jobs/recipe_fine_tuning.py --set model=dense --jobdir runs/source
python jobs/recipe_fine_tuning.py --init-from runs/source:agent/encoder
"""

import gymnasium as gym
import numpy as np

import parmod as pm
from parmod.modules.networks import MLP

TORQUES = np.float32([[-2], [0], [2]])

pm.register("model", "dense", lambda obs: MLP(obs.size, [64], 32, "tanh"))


def three_torques():
    return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda index: TORQUES[index], gym.spaces.Discrete(3))


agent = pm.module("ppo", model="dense", freeze="encoder", lr=1e-3, epochs=10, gamma=0.98, gae_lambda=0.9)
job = pm.Job(three_torques, {"agent": agent}, steps=100_000)

if __name__ == "__main__":
    job.main()

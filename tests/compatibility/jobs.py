"""The jobs whose folders are kept. They use only what the first release offered, so do not edit them."""

import gymnasium as gym
import keras
import numpy as np
from gymnasium import spaces

import parmod as pm
from parmod.agents import PPO

KEPT_AT, RESUMED_TO = 120, 160


class Codes(gym.Env):
    """Small bytes, a counter and a stack of colour frames, with an `action_masks` method."""

    action_space = spaces.Discrete(3)

    def __init__(self):
        frames = spaces.Box(0, 255, (2, 3, 3, 3), np.uint8)
        self.observation_space = spaces.Dict(
            cells=spaces.Box(0, 3, (4,), np.uint8), count=spaces.Box(0, 9, (1,), np.int64), frames=frames
        )

    def observe(self):
        boxes = self.observation_space.items()
        return {key: self.np_random.integers(box.high.astype(int) + 1).astype(box.dtype) for key, box in boxes}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), self.np_random.random() < 0.2, False, {}

    def action_masks(self):
        return np.array([True, False, False])


def doubled_codes():
    return gym.wrappers.TransformReward(Codes(), lambda reward: 2 * reward)


def normed(obs):
    layers = keras.layers
    return keras.Sequential([layers.Dense(4, trainable=False), layers.BatchNormalization(), layers.Dropout(0.5)])


class Normed(PPO):
    def __init__(self, scope, spec, config):
        pm.register("model", "normed", normed)
        super().__init__(scope, spec, config)


_SMALL = {"steps": KEPT_AT, "envs_per_worker": 2, "rollout_steps": 10, "threads": 1, "hidden": [8], "batch_size": 8}
_SMALL |= {"eval_every": KEPT_AT, "eval_episodes": 2, "log_every": 20, "keep_checkpoints": 1, "tensorboard": False}
_REPLAY = _SMALL | {"warmup_steps": 40, "buffer_size": 200}
_HELPERS = {
    "model": pm.module("forward_model", bonus=0.1, hidden=[8], buffer_size=200),
    "tasks": pm.module("task_selector", tasks=3),
}


def _job(env, agent, others=None, **settings):
    return pm.Job(env, {"agent": agent} | (others or {}), **settings)


# These go on as they would have.
UNCHANGED = {
    "ppo": _job("Pendulum-v1", "ppo", **_SMALL),
    "dqn": _job("CartPole-v1", "dqn", prioritized=True, **_REPLAY),
    "sac": _job("Pendulum-v1", "sac", **_REPLAY),
    "td3": _job("Pendulum-v1", "td3", **_REPLAY),
    "crossq": _job("Pendulum-v1", "crossq", critic_hidden=[8], **_REPLAY),
    "muzero": _job("CartPole-v1", "muzero", latent_size=4, unroll=2, **_REPLAY),
    "several": _job("Lock", "ppo", _HELPERS, env_kwargs={"length": 3}, workers=2, **_SMALL),
    "codes": _job(doubled_codes, "dqn", **_REPLAY),
}
# These say that they do not.
CHANGED = {
    "vector": _job("CartPole-v1", "ppo", vector=True, **_SMALL),
    "normed": _job("Pendulum-v1", Normed, model="normed", **_SMALL),
    "hindsight": _job("BitFlip", "dqn", env_kwargs={"bits": 3}, clip_reward=True, **_REPLAY),
}
SEARCH = """agent = "dqn"
env = "CartPole-v1"
steps = 120
rollout_steps = 20
hidden = [8]
warmup_steps = 40
buffer_size = 200
eval_every = 0
tensorboard = false
report_every = 60
parallel = 1
[space]
lr = [0.001, 0.002, 0.003]
"""

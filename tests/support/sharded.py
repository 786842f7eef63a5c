"""Jobs with four shards, which any number of learners must run to the same bits."""

from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.buffers import ReplayBuffer
from parmod.modules.networks import MLP, soft_update, trainable
from tests.support.envs import images
from tests.support.jobs import small_job
from tests.support.placements import JOBS, REPLAY, SHAPE


class NormalisedQ(pm.Agent):
    """A user's agent on neither base, with batch norm and dropout, whose Python changes a variable between updates."""

    @dataclass(frozen=True)
    class Config(pm.Agent.Config):
        batch_size: int = pm.setting(16, "rows")
        anneal_steps: int = pm.setting(0, "unused")

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.encoder = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)])
        self.encoder(spec.zero_obs())
        self.q, self.q_target = (MLP(spec.obs.size, [8], 2) for _ in range(2))
        self.optimizer = pm.Adam(trainable(self.encoder, self.q))
        self.bonus = tf.Variable(0.0, trainable=False)
        self._buffer = ReplayBuffer(1000, seed=self.rng.integers(2**63))

    @pm.fast
    def action_values(self, obs):
        return self.q(self.encoder(obs))

    def act(self, obs, ctx):
        return {"action": np.argmax(self.action_values(obs) + ctx.rng.gumbel(size=(len(obs), 2)), -1)}

    def store_transitions(self, batch, info):
        self._buffer.add(batch)
        self.bonus.assign(self.rng.random())
        soft_update(self.q_target, self.q, 0.5)

    def train(self):
        return {"loss": self.update(self._buffer.sample(self.config.batch_size, 2)).mean()}

    @pm.compiled(loop=True)
    def update(self, batch):
        next_value = tf.reduce_max(self.q_target(self.encoder(batch["next_obs"])), -1)
        target = batch["reward"] + self.bonus + batch["discount"] * next_value
        with tf.GradientTape() as tape:
            q = self.q(self.encoder(batch["obs"], training=True))
            loss = tf.reduce_sum(tf.square(tf.reduce_sum(q * tf.one_hot(batch["action"], 2), -1) - target))
        self.optimizer.minimize(tape, loss, 1e-2)
        return loss


_NAMES = "ppo", "dqn", "sac", "ppo with memory", "td3 with memory", "tdmpc2", "muzero", "mbpo"
_UNSHARDED = {name: JOBS[name] for name in _NAMES} | {
    "self-play": JOBS["self-play"].with_settings(batch_size=12),
    "pqn": small_job("CartPole-v1", "pqn", explore_steps=50, **SHAPE),
    "qr-dqn": small_job("CartPole-v1", "dqn", atoms=5, explore_steps=50, **REPLAY),
    "discrete sac": small_job("CartPole-v1", "sac", **REPLAY),
    "td3": small_job("Pendulum-v1", "td3", **REPLAY),
    "tqc": small_job("Pendulum-v1", "tqc", atoms=5, **REPLAY),
    "crossq": small_job("Pendulum-v1", "crossq", prioritized=True, critic_hidden=[8], renorm_after=4, **REPLAY),
    "a user's agent": small_job("CartPole-v1", NormalisedQ, **SHAPE),
    "a TensorEnv": small_job("parmod/TensorCartPole", "ppo", **SHAPE | {"workers": 1}),
    "images": small_job(lambda: images((84, 84, 4)), "ppo", epochs=1, **SHAPE | {"batch_size": 40}),
}
SHARDED = {name: job.with_settings(shards=4, threads=1) for name, job in _UNSHARDED.items()}

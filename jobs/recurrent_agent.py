"""An actor-critic with a GRU, for a CartPole that hides its velocities."""

import keras
import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.modules.distributions import ActionDistribution
from parmod.modules.networks import MLP, trainable

SIZE = 32


class RecurrentActorCritic(pm.Agent):
    transient = ("batch",)

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.cell = keras.layers.GRUCell(SIZE)
        self.cell(spec.zero_obs(), [tf.zeros((1, SIZE))])
        self.distribution = ActionDistribution(spec.action)
        self.actor, self.critic = MLP(SIZE, [32], self.distribution.size), MLP(SIZE, [32], 1)
        self.optimizer = pm.Adam(trainable(self.cell, self.distribution, self.actor, self.critic), max_grad_norm=1)

    def initial_carry(self):
        return np.zeros(SIZE, np.float32)

    def remember(self, obs, carry):
        return self.cell(obs * 10, [carry])[0]  # the pole's angle is small

    @pm.fast
    def sample(self, obs, carry, noise):
        carry = self.remember(obs, carry)
        return *self.distribution.sample(self.actor(carry), noise), carry

    def act(self, obs, ctx):
        noise = self.distribution.noise(ctx.rng, len(obs)) * (not ctx.greedy)
        action, log_prob, ctx.carry = self.sample(obs, ctx.carry, noise)
        return {"action": action, "log_prob": log_prob}

    def greedy_step(self, obs, carry, mask=None, reward=None):
        action, _, carry = self.sample(obs, carry, 0.0)
        return action, carry

    @pm.compiled
    def replay(self, batch):
        """The carry after each step as `[time * envs, SIZE]`, and each action's log-probability."""

        def step(carry, now):
            return self.remember(now["obs"], tf.where(now["first"][:, None], self.initial_carry(), carry))

        carries = tf.reshape(tf.scan(step, batch, batch["carry"][0]), (-1, SIZE))
        log_prob, _ = self.distribution.log_prob_and_entropy(self.actor(carries), tf.reshape(batch["action"], [-1]))
        return carries, tf.reshape(log_prob, batch["reward"].shape)

    def recompute_columns(self, batch):
        return {"log_prob": self.replay(batch)[1]}

    def store_transitions(self, batch, info):
        self.batch = batch

    def train(self):
        return {"loss": self.update(self.batch)}

    @pm.compiled
    def update(self, batch):
        shape, goes_on = batch["reward"].shape, tf.cast(~(batch["terminated"] | batch["truncated"]), tf.float32)
        with tf.GradientTape() as tape:
            carries, log_prob = self.replay(batch)
            next_carries = self.remember(tf.reshape(batch["next_obs"], (-1, *self.spec.obs.shape)), carries)
            value, next_value = (tf.reshape(self.critic(own), shape) for own in (carries, next_carries))
            error = 0.05 * batch["reward"] + 0.95 * tf.where(batch["terminated"], 0.0, next_value) - value
            advantage = tf.scan(
                lambda later, now: now[0] + 0.9 * now[1] * later, (error, goes_on), 0 * error[0], reverse=True
            )
            loss = -tf.reduce_mean(tf.stop_gradient(advantage) * (log_prob + value))
        self.optimizer.minimize(tape, loss, 3e-3)
        return loss


job = pm.Job(
    "parmod/CartPoleNoVelocity", {"agent": RecurrentActorCritic}, envs_per_worker=16, rollout_steps=16, steps=300_000
)

if __name__ == "__main__":
    job.main()

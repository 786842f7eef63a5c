"""Modules of the kinds that users write."""

import contextlib
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.buffers import ReplayBuffer
from tests.support.envs import Walk


class Linear(pm.Agent):
    """NumPy only, so it starts at once. Every transition that it sees changes its state, and so its actions."""

    @dataclass(frozen=True)
    class Config:
        lr: float = pm.setting(0.1, "step size", above=0)

    presets = {"*": {"rollout_steps": 5, "steps": 100, "eval_every": 0, "log_every": 10}}

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.weights = self.rng.normal(size=(spec.obs.size, 1))
        self.lr = config.lr

    def act(self, obs, ctx):
        score = np.sin(obs.reshape(len(obs), -1) @ self.weights) + (
            0 if ctx.greedy else ctx.rng.normal(size=(len(obs), 1))
        )
        space = self.spec.action
        if space.kind == "box":
            return {"action": np.repeat(score, space.size, 1)}
        return {"action": (np.abs(score[:, 0] * 100) % space.sizes).astype(int)}

    def store_transitions(self, batch, info):
        seen = batch["next_obs"].reshape(batch["reward"].size, -1).mean(0)[:, None] + batch["reward"].mean()
        self.weights += self.lr * np.sin(seen + batch["action"].mean())

    def train(self):
        return {"loss": float(self.weights.sum()), "lr": self.lr, "weights": self.weights}


class Recorder(pm.ParallelModule):
    """Keeps what it is given in `seen`, outside the job's state."""

    transient = ("seen",)
    replica_scopes = ()

    def __init__(self, scope, seen):
        super().__init__(scope)
        self.seen = seen

    def store_transitions(self, batch, info):
        self.seen.append((batch, info))

    def train(self):
        return {}


def recorder(seen):
    return pm.module(lambda scope: Recorder(scope, seen))


class Recurrent(pm.Agent):
    presets = Linear.presets

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.cell = keras.layers.GRUCell(4)
        self.cell.build((None, spec.obs.size))
        self.total = np.zeros(4)

    def initial_carry(self):
        return np.zeros(4, np.float32)

    @pm.fast
    def advance(self, obs, carry):
        return self.cell(obs, [carry])[0]

    def act(self, obs, ctx):
        assert not ctx.carry[ctx.first].any() and ctx.carry[~ctx.first].all()
        ctx.carry = self.advance(obs, ctx.carry)
        return {"action": (ctx.carry.sum(1) * 1000).astype(int) % 2, "memory": ctx.carry}

    def store_transitions(self, batch, info):
        self.total += batch["memory"].sum((0, 1))

    def train(self):
        self.cell.kernel.assign_add(np.full(self.cell.kernel.shape, 0.001, np.float32))


class ListBuffer:
    def __init__(self):
        self.items = []

    def save(self, stem):
        np.save(stem + ".npy", np.array(self.items, np.float32))

    def restore(self, stem):
        self.items = np.load(stem + ".npy").tolist()


class Messy(Linear):
    """A counter, a growing list, two buffers, dropout, a Keras optimizer and the global RNG."""

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        self.net = keras.Sequential([keras.Input((1,)), *layers])
        self.optimizer = keras.optimizers.Adam(config.lr)
        self.updates = 0
        self.losses = []
        self._buffer = {"rewards": ListBuffer(), "actions": ListBuffer()}

    def act(self, obs, ctx):
        return super().act(obs + np.random.rand(), ctx)

    def store_transitions(self, batch, info):
        super().store_transitions(batch, info)
        self._buffer["rewards"].items += batch["reward"].ravel().tolist()
        self._buffer["actions"].items += batch["action"].ravel().astype(float).tolist()

    @pm.compiled
    def update(self, inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.net(inputs, training=True) - targets))
        self.optimizer.apply(tape.gradient(loss, self.net.trainable_variables), self.net.trainable_variables)
        return loss

    def train(self):
        inputs, targets = (np.random.choice(buffer.items, (4, 1)) for buffer in self._buffer.values())
        self.updates += 1
        self.losses.append(float(self.update(inputs, targets)))
        self.last_loss = self.losses[-1]  # an attribute that __init__ never made
        return {"loss": self.last_loss, "updates": self.updates, "lr": self.optimizer.learning_rate.numpy()}


class Replaying(Linear):
    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self._buffer = ReplayBuffer(500, alpha=0.5, n_step=2, seed=self.rng.integers(100))

    def store_transitions(self, batch, info):
        self._buffer.add(batch)

    def train(self):
        sample = self._buffer.sample(4)
        self._buffer.update_priorities(sample["index"], self.rng.random(4))
        self.weights += self.lr * np.sin(sample["next_obs"].sum() + sample["reward"].sum())
        return {"stored": len(self._buffer), "lr": self.lr}


def die_once(who):
    """Kills this process, if a test has asked for that and no other has died for it yet."""
    if Path(f"kill-{who}").exists():
        with contextlib.suppress(FileExistsError):
            Path("killed").mkdir()
            os.kill(os.getpid(), signal.SIGKILL)


class MortalEnv(Walk):
    def step(self, action):
        die_once("worker")
        return super().step(action)


class Mortal(Replaying):
    def train(self):
        die_once("module")
        return super().train()

"""Deep Q-learning (Mnih et al., 2015), with double Q-learning and a dueling head."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.presets import ATARI, GOALS, Presets, lasting
from parmod.graphs.adam import Adam
from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.agent import Context
from parmod.modules.base import Batch
from parmod.modules.distributions import masked
from parmod.modules.networks import MLP, encoder, learnable, soft_update
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.returns import linear_schedule
from parmod.modules.training import TrainingPass, encode
from parmod.utils import limits
from parmod.utils.nest import Nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

PRESETS: Presets = {
    "*": {"rollout_steps": 64, "updates_per_step": 0.25, "buffer_size": 200_000},
    "CartPole-v*": {
        "steps": 50_000,
        "eval_every": 2_500,
        "updates_per_step": 0.5,
        "beta_steps": 50_000,
        "lr": 1e-3,
        "hidden": [128, 128],
        "n_step": 3,
        "target_every": 256,
        "explore_steps": 8_000,
        "anneal_steps": 50_000,
    },
    "Acrobot-v*": {
        "eval_every": 5_000,
        "lr": 6e-4,
        "hidden": [128, 128],
        "batch_size": 128,
        "n_step": 3,
        "target_every": 256,
        "explore_steps": 12_000,
        "anneal_steps": 100_000,
    },
    "LunarLander-v*": lasting(200_000) | {"updates_per_step": 0.5, "lr": 6e-4, "batch_size": 128, "n_step": 3},
    "BitFlip": GOALS
    | {
        "envs_per_worker": 16,
        "rollout_steps": 15,
        "updates_per_step": 1 / 6,
        "hidden": [256],
        "batch_size": 128,
        "target_every": 480,
        "final_epsilon": 0.1,
        "explore_steps": 10_000,
    },
    "ALE/*": ATARI
    | {
        "rollout_steps": 4,
        "beta_steps": 10_000_000,
        "log_every": 10_000,
        "lr": 1e-4,
        "batch_size": 32,
        "buffer_size": 1_000_000,
        "warmup_steps": 20_000,
        "frame_stack": 4,
        "n_step": 3,
        "target_every": 8_000,
        "final_epsilon": 0.01,
        "eval_epsilon": 0.001,
        "explore_steps": 250_000,
    },
}


class QNetwork(tf.Module):
    transient = ("dueling",)

    def __init__(self, spec: Spec, config: Any) -> None:
        super().__init__()
        self.dueling = config.dueling
        self.encoder, features = encoder(spec, config.model)
        self.head = MLP(features, config.hidden, spec.discrete_actions("dqn") + config.dueling)

    def __call__(self, obs: Nest) -> tf.Tensor:
        outputs = self.head(encode(self.encoder, obs))
        if not self.dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - tf.reduce_mean(advantages, -1, keepdims=True)


def q_target(next_q: tf.Tensor, chooser: tf.Tensor, batch: Batch) -> tf.Tensor:
    """`chooser` picks the next action among those allowed, and the target network's `next_q` values it."""
    next_action = tf.argmax(masked(chooser, batch.get("next_mask")), -1, tf.int32)
    return batch["reward"] + batch["discount"] * tf.reduce_sum(next_q * tf.one_hot(next_action, next_q.shape[-1]), -1)


def q_loss(q: tf.Tensor, target: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
    """Huber's loss on the actions taken, weighted where the batch was drawn by priority."""
    taken = tf.reduce_sum(q * tf.one_hot(batch["action"], q.shape[-1]), -1)
    errors = taken - target
    huber = tf.where(tf.abs(errors) < 1, 0.5 * tf.square(errors), tf.abs(errors) - 0.5)
    return {"loss": tf.reduce_mean(batch.get("weight", 1.0) * huber), "q": tf.reduce_mean(taken), "errors": errors}


class DQN(OffPolicyAgent):
    """Double, dueling deep Q-learning, for Discrete actions."""

    @dataclass(frozen=True)
    class Config(OffPolicyAgent.Config):
        batch_size: int = setting(64, "transitions in a gradient step", low=1, high=limits.BATCH)
        double: bool = setting(True, "the online network picks the action that the target network values")
        dueling: bool = setting(True, "split the head into a value and advantages")
        target_every: int = setting(500, "env steps between copies to the target network", low=1)
        final_epsilon: float = setting(0.05, "the share of random actions, once it has fallen from 1", low=0, high=1)
        explore_steps: int = setting(20_000, "env steps over which that share falls", low=1)
        max_grad_norm: float = setting(10.0, "gradient norm limit; 0 is none", low=0)
        eval_epsilon: float = setting(0.0, "the share of random actions in evaluation", low=0, high=1, was=0.0)

    presets = PRESETS
    replica_scopes = ("q",)

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.q, self.q_target = QNetwork(spec, self.config), QNetwork(spec, self.config)
        soft_update(self.q_target, self.q)
        self.optimizer = Adam(learnable(self.q), max_grad_norm=self.config.max_grad_norm)
        self.copied_at = 0

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        config, action = self.config, self.greedy_action(obs, ctx.mask)
        if ctx.greedy and not config.eval_epsilon:
            return {"action": action}
        explores = ctx.rng.random(len(action)) < (config.eval_epsilon if ctx.greedy else self._epsilon(ctx.env_steps))
        if np.count_nonzero(explores):
            scores = ctx.rng.random((len(explores), self.spec.action.sizes))
            action[explores] = (scores if ctx.mask is None else scores + ctx.mask).argmax(-1)[explores]
        return {"action": action}

    def _epsilon(self, env_steps: int) -> float:
        if env_steps < self.config.warmup_steps:
            return 1.0
        return linear_schedule(1.0, self.config.final_epsilon, self.config.explore_steps, env_steps)

    @fast
    def greedy_action(self, obs: Nest, mask: Any = None) -> tf.Tensor:
        return tf.argmax(masked(self.q(obs), mask), -1, tf.int32)

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        q_values = np.where(True if ctx.mask is None else ctx.mask, self._q_values(obs), -np.inf)
        return {"values": q_values.max(-1), "q_values": q_values}

    @fast
    def _q_values(self, obs: Nest) -> tf.Tensor:
        return self.q(obs)

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        if self.env_steps // self.config.target_every > self.copied_at // self.config.target_every:
            self._copy_to_target()
            self.copied_at = self.env_steps
        return self._step(batches, lr)

    @compiled(jit=False)
    def _copy_to_target(self) -> None:
        soft_update(self.q_target, self.q)

    @compiled(loop=True)
    def _step(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        next_q = self.q_target(batch["next_obs"])
        target = q_target(next_q, self.q(batch["next_obs"]) if self.config.double else next_q, batch)
        with tf.GradientTape() as tape, TrainingPass(self.q) as training:
            metrics = q_loss(self.q(batch["obs"]), target, batch)
            loss = training.regularised(metrics["loss"])
        self.optimizer.minimize(tape, loss, lr)
        return metrics

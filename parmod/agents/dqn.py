"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, a dueling head and quantile regression."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from parmod.agents.presets import ATARI, GOALS, MINATAR, Presets, lasting
from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.agent import Context
from parmod.modules.base import Batch
from parmod.modules.distributions import masked
from parmod.modules.exploration import epsilon_greedy, q_estimates, value_of
from parmod.modules.extra_loss import MainPass
from parmod.modules.layer_norm import NormalisedMLP
from parmod.modules.memory_agent import remembering
from parmod.modules.networks import MLP, Body, Makers, features_from, soft_update
from parmod.modules.off_policy import OffPolicyAgent
from parmod.modules.open_agent import OpenConfig
from parmod.modules.quantiles import huber, quantile_loss
from parmod.modules.returns import linear_schedule
from parmod.modules.sequence_replay import MemoryReplayAgent, ReplayMemoryConfig
from parmod.modules.subclasses import later_setting
from parmod.modules.training import encode
from parmod.utils import findings, limits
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
    "parmod/CartPoleNoVelocity": lasting(100_000)
    | {"envs_per_worker": 4, "rollout_steps": 16, "updates_per_step": 0.125, "batch_size": 256, "hidden": [64, 64]}
    | {"lr": 2e-3, "anneal_steps": 100_000, "gamma": 0.98, "n_step": 5, "target_every": 256, "explore_steps": 8_000},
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
    "MinAtar/*": MINATAR
    | lasting(1_000_000)
    | {"envs_per_worker": 32, "rollout_steps": 8, "updates_per_step": 1 / 64, "batch_size": 128, "buffer_size": 50_000}
    | {"lr": 1e-3, "anneal_steps": 1_000_000, "layer_norm": True, "double": False, "n_step": 3, "target_every": 1_000}
    | {"warmup_steps": 5_000, "explore_steps": 100_000, "final_epsilon": 0.03},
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


class QNetwork(Body):
    """With `atoms`, each action has that many quantiles of its return, and their mean is its Q-value."""

    transient = ("dueling", "actions", "atoms")

    def __init__(self, spec: Spec, config: Any, makers: Makers | None = None, atoms: int = 0) -> None:
        super().__init__()
        makers = makers or Makers.plain(spec, config.model, config.hidden)
        self.dueling, self.actions, self.atoms = config.dueling, spec.discrete_actions("dqn"), atoms
        features = self._build_body(makers)
        self.head = makers.head(features, (self.actions + self.dueling) * max(atoms, 1))

    def __call__(self, obs: Nest) -> tf.Tensor:
        return tf.reduce_mean(self.outputs(obs), 1) if self.atoms else self.outputs(obs)

    def outputs(self, obs: Nest) -> tf.Tensor:
        """`[batch, actions]`, or `[batch, atoms, actions]`."""
        outputs = encode(self.head, features_from(self, obs))
        if self.atoms:
            outputs = tf.reshape(outputs, (-1, self.atoms, self.actions + self.dueling))
        if not self.dueling:
            return outputs
        value, advantages = (outputs[:, :, :1], outputs[:, :, 1:]) if self.atoms else (outputs[:, :1], outputs[:, 1:])
        return value + advantages - tf.reduce_mean(advantages, -1, keepdims=True)


def q_target(next_q: tf.Tensor, chooser: tf.Tensor, batch: Batch) -> tf.Tensor:
    """`chooser` picks the next action among those allowed, and the target network's `next_q` values it."""
    next_action = tf.argmax(masked(chooser, batch.get("next_mask")), -1, tf.int32)
    return batch["reward"] + batch["discount"] * value_of(next_action, next_q)


def q_loss(q: tf.Tensor, target: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
    """Huber's loss on the actions taken, weighted where the batch was drawn by priority."""
    taken = value_of(batch["action"], q)
    errors = taken - target
    loss = huber(errors)
    return {"loss": tf.reduce_mean(batch.get("weight", 1.0) * loss), "q": tf.reduce_mean(taken), "errors": errors}


def atoms_target(next_atoms: tf.Tensor, chooser: tf.Tensor, batch: Batch) -> tf.Tensor:
    """As `q_target`, for each of `[batch, atoms, actions]`. The choice goes by the means."""
    next_action = tf.argmax(masked(tf.reduce_mean(chooser, 1), batch.get("next_mask")), -1, tf.int32)
    return batch["reward"][:, None] + batch["discount"][:, None] * value_of(next_action[:, None], next_atoms)


def atoms_loss(atoms: tf.Tensor, target: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
    taken = value_of(batch["action"][:, None], atoms)
    errors = quantile_loss(taken, target)
    return {"loss": tf.reduce_mean(batch.get("weight", 1.0) * errors), "q": tf.reduce_mean(taken), "errors": errors}


class DQN(MemoryReplayAgent):
    """Double, dueling deep Q-learning, for Discrete actions."""

    @dataclass(frozen=True)
    class Config(ReplayMemoryConfig, OpenConfig, OffPolicyAgent.Config):
        batch_size: int = setting(64, "transitions in a gradient step", low=1, high=limits.BATCH)
        double: bool = setting(True, "the online network picks the action that the target network values")
        dueling: bool = setting(True, "split the head into a value and advantages")
        target_every: int = setting(500, "env steps between copies to the target network", low=1)
        epsilon: float = setting(1.0, "the first share of random actions", low=0, high=1, was=1.0)
        final_epsilon: float = setting(0.05, "that share, once it has fallen", low=0, high=1)
        explore_steps: int = setting(20_000, "env steps over which that share falls", low=1)
        max_grad_norm: float = setting(10.0, "gradient norm limit; 0 is none", low=0)
        eval_epsilon: float = setting(0.0, "the share of random actions in evaluation", low=0, high=1, was=0.0)
        atoms: int = setting(0, "quantiles of each action's return; 0 learns its mean", low=0, high=limits.ATOMS, was=0)
        layer_norm: bool = setting(False, "normalise each hidden layer over its units, before its ReLU", was=False)

    presets = PRESETS
    replica_scopes = ("q",)
    _memories, _memory_paths = 1, ()

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        makers, atoms = self._makers("make_q"), later_setting(self, "atoms")
        self.q, self.q_target = (QNetwork(spec, self.config, makers, atoms) for _ in range(2))
        soft_update(self.q_target, self.q)
        self.optimizer = self._new_adam(self.q, max_grad_norm=self.config.max_grad_norm)
        self.copied_at = 0

    def make_q(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the Q-values, or to what `dueling` and `atoms` make them from."""
        network = NormalisedMLP if later_setting(self, "layer_norm") else MLP
        if network is NormalisedMLP and not self.config.hidden:
            findings.refuse_setting("layer_norm", "layer_norm does nothing while hidden is empty. Give a layer size.")
        return network(inputs, self.config.hidden, outputs)

    def features_of(self, obs: Nest) -> tf.Tensor:
        return features_from(self.q, obs)

    def _remembered_features(self, obs: Nest) -> list[tf.Tensor]:
        return [features_from(self.q, obs)]

    @remembering
    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        config, action = self.config, self._with_carry("greedy_action", obs, ctx, ctx.mask)
        if ctx.greedy and (ctx._is_query or not config.eval_epsilon):
            return {"action": action}
        epsilon = config.eval_epsilon if ctx.greedy else self._epsilon(ctx.env_steps)
        return {"action": epsilon_greedy(action, epsilon, self.spec.action.sizes, ctx)}

    def _epsilon(self, env_steps: int) -> float:
        config = self.config
        if env_steps < config.warmup_steps:
            return 1.0
        return linear_schedule(later_setting(self, "epsilon"), config.final_epsilon, config.explore_steps, env_steps)

    @fast
    def greedy_action(self, obs: Nest, mask: Any = None) -> tf.Tensor:
        return tf.argmax(masked(self.q(obs), mask), -1, tf.int32)

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        return q_estimates(self._with_carry("_q_values", obs, ctx), ctx.mask)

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
        batch, has_atoms = self._with_replayed_past(batch), later_setting(self, "atoms")
        online, lagging = (own.outputs if has_atoms else own for own in (self.q, self.q_target))
        target_of, loss_of = (atoms_target, atoms_loss) if has_atoms else (q_target, q_loss)
        next_q = lagging(batch["next_obs"])
        target = target_of(next_q, online(batch["next_obs"]) if self.config.double else next_q, batch)
        with MainPass(self, self.q) as main:
            metrics = loss_of(online(batch["obs"]), target, batch)
            loss = main.total(metrics["loss"], batch)
        self.optimizer.minimize(main.tape, loss, lr)
        return metrics | main.terms

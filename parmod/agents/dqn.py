"""Deep Q-learning (Mnih et al., 2015), with double Q-learning, a dueling head and quantile regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import (
    ReplayConfig,
    epsilon_at,
    epsilon_greedy,
    epsilon_ranks,
    explore_steps_setting,
    huber,
    layer_norm_setting,
    q_estimates,
    q_head,
    quantile_loss,
    value_of,
)
from parmod.modules.distributions import masked
from parmod.modules.memory import ReplayMemoryConfig
from parmod.modules.networks import soft_update
from parmod.modules.torso import Makers, Network
from parmod.utils import limits


def q_target(next_q: tf.Tensor, selector: tf.Tensor, batch: pm.Batch) -> tf.Tensor:
    """The Q-values of `selector` pick the next action among those allowed, and the target network's value it."""
    next_action = tf.argmax(masked(selector, batch.get("next_mask")), -1, tf.int32)
    return batch["reward"] + batch["discount"] * value_of(next_action, next_q)


def q_loss(q_values: tf.Tensor, target: tf.Tensor, batch: pm.Batch, *, is_huber: bool = False) -> dict[str, tf.Tensor]:
    """On the actions taken, with the importance weights of prioritized replay.

    Huber's loss, which the paper has, underrates rare large rewards. It suits rewards that are clipped anyway.
    """
    q = value_of(batch["action"], q_values)
    errors = q - target
    losses = huber(errors) if is_huber else 0.5 * tf.square(errors)
    return {"loss": tf.reduce_mean(batch.get("weight", 1.0) * losses), "q": tf.reduce_mean(q), "errors": errors}


class QNetwork(Network):
    """A Q-value for each action. A dueling head has one more output, the state's value (Wang et al., 2016)."""

    transient: tuple[str, ...] = ("dueling", "is_huber")
    target = staticmethod(q_target)

    def __init__(self, makers: Makers, actions: int, config: Any, atoms: int = 1) -> None:
        super().__init__(makers, (actions + config.dueling) * atoms)
        self.dueling, self.is_huber = config.dueling, config.huber or config.clip_reward

    def from_features(self, features: tf.Tensor) -> tf.Tensor:
        outputs = super().from_features(features)
        return _duel(outputs[:, :1], outputs[:, 1:]) if self.dueling else outputs

    def outputs(self, obs: pm.Nest) -> tf.Tensor:
        """What `target` and `loss` take."""
        return self.from_features(self.features(obs))

    def loss(self, q_values: tf.Tensor, target: tf.Tensor, batch: pm.Batch) -> dict[str, tf.Tensor]:
        return q_loss(q_values, target, batch, is_huber=self.is_huber)


class QuantileNetwork(QNetwork):
    """QR-DQN (Dabney et al., 2018): `[batch, atoms, actions]` quantiles of the return, whose means are the Q-values."""

    transient = ("atoms", "width")

    def __init__(self, makers: Makers, actions: int, config: Any) -> None:
        super().__init__(makers, actions, config, config.atoms)
        self.atoms, self.width = config.atoms, actions + config.dueling

    def __call__(self, obs: pm.Nest) -> tf.Tensor:
        return tf.reduce_mean(self.outputs(obs), 1)

    def from_features(self, features: tf.Tensor) -> tf.Tensor:
        outputs = tf.reshape(Network.from_features(self, features), (-1, self.atoms, self.width))
        return _duel(outputs[:, :, :1], outputs[:, :, 1:]) if self.dueling else outputs

    @staticmethod
    def target(next_atoms: tf.Tensor, selector: tf.Tensor, batch: pm.Batch) -> tf.Tensor:
        next_action = tf.argmax(masked(tf.reduce_mean(selector, 1), batch.get("next_mask")), -1, tf.int32)
        return batch["reward"][:, None] + batch["discount"][:, None] * value_of(next_action[:, None], next_atoms)

    def loss(self, atoms: tf.Tensor, target: tf.Tensor, batch: pm.Batch) -> dict[str, tf.Tensor]:
        taken = value_of(batch["action"][:, None], atoms)
        errors = quantile_loss(taken, target)
        return {"loss": tf.reduce_mean(batch.get("weight", 1.0) * errors), "q": tf.reduce_mean(taken), "errors": errors}


def _duel(value: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    return value + advantages - tf.reduce_mean(advantages, -1, keepdims=True)


class DQN(pm.OffPolicyAgent):
    """Double, dueling deep Q-learning, for Discrete actions."""

    @dataclass(frozen=True)
    class Config(ReplayMemoryConfig, ReplayConfig):
        batch_size: int = pm.setting(64, "transitions in a minibatch", low=1, high=limits.BATCH)
        double: bool = pm.setting(True, "use double Q-learning")
        dueling: bool = pm.setting(True, "use a dueling head")
        huber: bool = pm.setting(False, "use Huber's loss, as clip_reward and atoms do; it underrates rare rewards")
        target_every: int = pm.setting(128, "env steps between copies to the target network", low=1)
        epsilon: float = pm.setting(1.0, "initial epsilon of epsilon-greedy exploration", low=0, high=1)
        final_epsilon: float = pm.setting(0.05, "epsilon after explore_steps", low=0, high=1)
        explore_steps: int | None = explore_steps_setting()
        max_grad_norm: float = pm.setting(10.0, "limit of the gradient's global norm; 0 is none", low=0)
        eval_epsilon: float = pm.setting(0.0, "epsilon in evaluation", low=0, high=1)
        atoms: int = pm.setting(
            0, "quantiles of each action's return (QR-DQN); 0 is its mean", low=0, high=limits.ATOMS
        )
        layer_norm: bool = layer_norm_setting()

    presets = presets.DQN
    replica_scopes = ("q",)

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        network, makers = QuantileNetwork if self.config.atoms else QNetwork, Makers(self, self.make_q)
        self.q, self.q_target = (network(makers, spec.discrete_actions("dqn"), self.config) for _ in range(2))
        soft_update(self.q_target, self.q)
        self.optimizer = self.new_optimizer(self.q, clipped=True)
        self.copied_at = 0

    def make_q(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the Q-values, or to what `dueling` and `atoms` make them from."""
        return q_head(inputs, outputs, self.config)

    def policy(self, obs: pm.Nest, noise: Any, mask: Any) -> dict[str, tf.Tensor]:
        return {"action": epsilon_greedy(self.q(obs), noise, mask)}

    def policy_noise(self, count: int, ctx: pm.Context) -> np.ndarray | None:
        greedy_epsilon = 0.0 if ctx.predicting else self.config.eval_epsilon
        epsilon = greedy_epsilon if ctx.greedy else epsilon_at(self.config, ctx.env_steps)
        return epsilon_ranks(epsilon, count, self.spec.action.sizes, ctx)

    def random_action(self, count: int, ctx: pm.Context) -> np.ndarray:
        ranks: Any = epsilon_ranks(1.0, count, self.spec.action.sizes, ctx)
        return (ranks if ctx.mask is None else ranks + ctx.mask * ranks.shape[1]).argmax(-1).astype(np.int32)

    def update(self, batches: pm.Batch, lr: float) -> dict[str, Any]:
        if self.env_steps // self.config.target_every > self.copied_at // self.config.target_every:
            self._copy_to_target()
            self.copied_at = self.env_steps
        return super().update(batches, lr)

    @pm.compiled(jit=False)
    def _copy_to_target(self) -> None:
        soft_update(self.q_target, self.q)

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        next_q = self.q_target.outputs(batch["next_obs"])
        target = self.q.target(next_q, self.q.outputs(batch["next_obs"]) if self.config.double else next_q, batch)
        with step.minimizing(self.optimizer, self.q) as loss:
            features = self.q.features(batch["obs"])
            metrics = self.q.loss(self.q.from_features(features), target, batch)
            loss.add(metrics["loss"], features)
        return metrics

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        return q_estimates(self.q(obs), mask)

    def features_of(self, obs: pm.Nest) -> tf.Tensor:
        return self.q.features(obs)

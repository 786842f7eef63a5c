"""Parallelised Q-learning (Gallici et al., 2025): Q(λ) on fresh rollouts, with no buffer and no target network.

Layer normalisation keeps it stable. The paper's optimizer is RAdam; this is Adam. Advantage learning (Bellemare et al.,
2016) widens the gaps between actions, which the network's errors would otherwise drown.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import (
    NormalisedMLP,
    RolloutConfig,
    epsilon_at,
    epsilon_greedy,
    epsilon_ranks,
    explore_steps_setting,
    q_estimates,
    value_of,
)
from parmod.modules.arrays import array_module, as_float64
from parmod.modules.distributions import masked
from parmod.modules.memory import MemoryConfig
from parmod.modules.returns import discounted_sums
from parmod.modules.torso import Makers, Network
from parmod.utils import limits


def lambda_returns(rollout: pm.Batch, next_value: np.ndarray, gamma: float, q_lambda: float) -> np.ndarray:
    """Peng's Q(λ) for `[time, envs]`. Where an episode or the rollout ends, `next_value` takes the whole weight."""
    is_not_last = np.arange(next_value.shape[0])[::-1, None] > 0
    goes_on = ~(rollout["terminated"] | rollout["truncated"]) & is_not_last
    reward, next_value, is_alive, goes_on, gamma, q_lambda = as_float64(
        rollout["reward"], next_value, ~rollout["terminated"], goes_on, gamma, q_lambda
    )
    onward = q_lambda * goes_on
    returns = discounted_sums(reward + gamma * is_alive * (1 - onward) * next_value, gamma * onward)
    return array_module(returns).asarray(returns, np.float32)


def with_true_gaps(outputs: tf.Tensor, mask: Any, gap_weight: float) -> tf.Tensor:
    """The Q-values of a network that has learned each action's gap to the best, over `1 - gap_weight`."""
    if not gap_weight:
        return outputs
    gaps = tf.reduce_max(masked(outputs, mask), -1, keepdims=True) - outputs
    return outputs + gap_weight * tf.stop_gradient(gaps)


def pqn_loss(outputs: tf.Tensor, batch: pm.Batch, gap_weight: float) -> dict[str, tf.Tensor]:
    q = value_of(batch["action"], with_true_gaps(outputs, batch.get("mask"), gap_weight))
    return {"loss": 0.5 * tf.reduce_mean(tf.square(q - batch["target"])), "q": tf.reduce_mean(q)}


class PQN(pm.OnPolicyAgent):
    """Parallelised Q-learning, for Discrete actions."""

    @dataclass(frozen=True)
    class Config(MemoryConfig, RolloutConfig):
        lr: float = pm.setting(1e-3, "Adam's learning rate", above=0)
        # With a shorter memory, Adam magnifies the noise of a solved task until the network forgets it.
        beta2: float = pm.setting(0.9999, "Adam's decay of the squared gradient", low=0, high=0.99999)
        batch_size: int = pm.setting(128, "transitions in a minibatch", low=1)
        max_grad_norm: float = pm.setting(10.0, "limit of the gradient's global norm; 0 is none", low=0)
        hidden: tuple[int, ...] = pm.setting((128, 128), "layer sizes", low=1, high=limits.WIDTH)
        q_lambda: float = pm.setting(0.8, "lambda of the Q(lambda) return", low=0, high=1)
        gap_weight: float = pm.setting(0.8, "alpha of advantage learning; 0 is none", low=0, high=0.99)
        epsilon: float = pm.setting(1.0, "initial epsilon of epsilon-greedy exploration", low=0, high=1)
        final_epsilon: float = pm.setting(0.2, "epsilon after explore_steps", low=0, high=1)
        explore_steps: int | None = explore_steps_setting()

    presets = presets.PQN
    replica_scopes = ("q",)
    initial_only = ("gap_weight",)
    learns_from_tensors = True
    penalty_gain = pm.Agent.penalty_gain  # it is no policy gradient
    transient = ("estimates_without_mask",)

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.q = Network(Makers(self, self.make_q), spec.discrete_actions("pqn"))
        self.optimizer = self.new_optimizer(self.q, clipped=True)
        if self.config.gap_weight:  # gaps are measured from the best allowed action
            self.estimates_without_mask = ()

    def make_q(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the Q-values. It should normalise its layers."""
        return NormalisedMLP(inputs, self.config.hidden, outputs)

    def policy(self, obs: pm.Nest, noise: Any, mask: Any) -> dict[str, tf.Tensor]:
        return {"action": epsilon_greedy(self.q(obs), noise, mask)}

    def policy_noise(self, count: int, ctx: pm.Context) -> np.ndarray | None:
        if ctx.greedy:
            return None
        actions = self.spec.action.sizes
        ranks = epsilon_ranks(epsilon_at(self.config, ctx.env_steps), count, actions, ctx)
        return np.zeros((count, actions), np.float32) if ranks is None else ranks  # alike at all steps of a rollout

    def learn_from_rollout(self, rollout: pm.Batch, lr: float) -> pm.Metrics:
        config, next_value = self.config, self.next_values(rollout)
        steps = rollout | {"reward": self.rollout_rewards(rollout)}
        target = lambda_returns(steps, self.value_scale.to_env(next_value), config.gamma, config.q_lambda)
        return self.run_epochs(steps, lr, target=self.value_scale(target))

    def next_value(self, obs: pm.Nest, mask: Any) -> tf.Tensor:
        return tf.reduce_max(masked(self.q(obs), mask), -1)

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        with step.minimizing(self.optimizer, self.q) as loss:
            features = self.q.features(batch["obs"])
            metrics = pqn_loss(self.q.from_features(features), batch, self.config.gap_weight)
            loss.add(metrics["loss"], features)
        return metrics

    def estimates(self, obs: pm.Nest, mask: Any) -> dict[str, tf.Tensor]:
        return q_estimates(with_true_gaps(self.q(obs), mask, self.config.gap_weight), mask)

    def features_of(self, obs: pm.Nest) -> tf.Tensor:
        return self.q.features(obs)

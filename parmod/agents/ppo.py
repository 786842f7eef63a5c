"""Proximal policy optimisation (Schulman et al., 2017) with generalised advantage estimation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from parmod.agents.ppo_presets import PRESETS
from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.agent import Context
from parmod.modules.base import Batch, Metrics, RoundInfo
from parmod.modules.central_critic import StateReader
from parmod.modules.distributions import ActionDistribution
from parmod.modules.extra_loss import MainPass, with_all_columns, with_terms_named
from parmod.modules.memory import with_past
from parmod.modules.memory_agent import MemoryAgent, MemoryConfig, remembering
from parmod.modules.minibatches import as_rows, as_sequences, shuffled, shuffled_order, values_before_and_after
from parmod.modules.networks import MLP
from parmod.modules.normalizer import Normalizer, RunningMoments
from parmod.modules.open_agent import OpenConfig
from parmod.modules.returns import gae, linear_schedule, running_returns
from parmod.modules.subclasses import later_setting
from parmod.modules.training import encode
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


def ppo_loss(
    log_prob: tf.Tensor, entropy: tf.Tensor, value: tf.Tensor, batch: Batch, config: Any
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The loss and its metrics. `batch` has the acting policy's `log_prob`, the `advantage` and the value `target`."""
    mean, variance = tf.nn.moments(batch["advantage"], [0])
    advantage = (batch["advantage"] - mean) * tf.math.rsqrt(variance + 1e-12)
    log_ratio = log_prob - batch["log_prob"]
    ratio = tf.exp(log_ratio)
    clipped = tf.clip_by_value(ratio, 1 - config.clip, 1 + config.clip)
    policy_loss = -tf.reduce_mean(tf.minimum(ratio * advantage, clipped * advantage))
    value_loss = 0.5 * tf.reduce_mean(tf.square(value - batch["target"]))
    entropy = tf.reduce_mean(entropy)
    loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
    kl = tf.reduce_mean(ratio - 1 - log_ratio)
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}


class PPO(MemoryAgent):
    """Proximal policy optimisation, for any action space."""

    @dataclass(frozen=True)
    class Config(MemoryConfig, OpenConfig):
        lr: float = setting(3e-4, "Adam's learning rate", above=0)
        anneal_steps: int = setting(0, "env steps over which lr falls to a fiftieth; 0 keeps it level", low=0)
        gamma: float = setting(0.99, "discount", low=0, high=1)
        gae_lambda: float = setting(0.95, "GAE's trade of bias for variance", low=0, high=1)
        epochs: int = setting(4, "passes over each round's batch", low=1, high=limits.EPOCHS)
        batch_size: int = setting(256, "transitions in a gradient step", low=1)
        clip: float = setting(0.2, "how far the probability ratio may move from 1", above=0)
        entropy_weight: float = setting(0.0, "weight of the entropy bonus", low=0)
        value_weight: float = setting(0.5, "weight of the value loss", low=0)
        max_grad_norm: float = setting(0.5, "gradient norm limit; 0 is none", low=0)
        hidden: tuple[int, ...] = setting(
            (64, 64), "layer sizes of the actor, and of the critic", low=1, high=limits.WIDTH
        )
        activation: Literal["tanh", "relu", "gelu", "silu"] = setting("tanh", "activation of those layers")
        model: str = setting("auto", "registered encoder, which the actor and critic share")
        log_std: float = setting(0.0, "first log standard deviation of Box actions, in units of the box's radius")
        normalize_obs: bool = setting(True, "standardise float observations")
        normalize_reward: bool = setting(True, "divide rewards by the standard deviation of the discounted return")
        clip_reward: bool = setting(False, "learn from the sign of the reward")
        central_critic: bool = setting(False, "several agents: the critic also sees the env's state (MAPPO)", was=False)

    presets = PRESETS
    replica_scopes = ("normalizer", "encoder", "actor", "distribution")
    _memory_paths = ("actor_memory", "critic_memory")
    transient = ("_batch", "_lr")  # set by store_transitions, and used up by train
    _state_reader: StateReader | None = None
    _mask_free_estimates = ("values",)

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        config = self.config
        self.normalizer = Normalizer(spec.obs, config.normalize_obs)
        self.encoder, features = self._new_encoder()
        memories = [self._new_memory(features, position) for position in range(2)] if self._has_memory else []
        if memories:
            self.actor_memory, self.critic_memory = memories
            features = self._encoded_size
        self.distribution = ActionDistribution(spec.action, config.log_std)
        self.actor = self._new_head("make_actor", features, self.distribution.size)
        if later_setting(self, "central_critic"):
            self._state_reader = StateReader(spec, config.normalize_obs)
        readers = [self._state_reader] if self._state_reader else []
        self.critic = self._new_head("make_critic", features + sum(own.size for own in readers), 1)
        trained = self.encoder, self.actor, self.distribution, self.critic, *memories, *readers
        self.optimizer = self._new_adam(*trained, epsilon=1e-5, max_grad_norm=config.max_grad_norm)
        self.return_moments = RunningMoments()
        self.carried_returns: list[float] = []
        self._batch: Batch | None = None

    def make_actor(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the actions' logits or means."""
        return MLP(inputs, self.config.hidden, outputs, self.config.activation, output_gain=0.01)

    def make_critic(self, inputs: int, outputs: int) -> Any:
        """The network from the encoder's features to the value."""
        return MLP(inputs, self.config.hidden, outputs, self.config.activation, output_gain=1.0)

    def features_of(self, obs: Nest) -> tf.Tensor:
        return self._recalled("actor_memory", obs, self._features(obs))

    def _features(self, obs: Nest) -> tf.Tensor:
        return encode(self.encoder, self.normalizer(obs))

    def _recalled(self, memory: str, obs: Nest, features: tf.Tensor) -> tf.Tensor:
        return getattr(self, memory).recall(obs, features, self._features) if self._has_memory else features

    def _remembered_features(self, obs: Nest) -> list[tf.Tensor]:
        """For the actor, and for the critic."""
        features = self._features(obs)
        return [self._recalled(memory, obs, features) for memory in self._memory_paths]

    def _actor_outputs_of(self, obs: Nest) -> tf.Tensor:
        return encode(self.actor, self._recalled("actor_memory", obs, self._features(obs)))

    def _critic_value_of(self, obs: Nest, state: Nest = None) -> tf.Tensor:
        return self._judged(self._recalled("critic_memory", obs, self._features(obs)), state)

    def _judged(self, features: tf.Tensor, state: Nest) -> tf.Tensor:
        return encode(
            self.critic, tf.concat([features, self._state_reader(state)], 1) if self._state_reader else features
        )

    @remembering
    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        noise = self.distribution.noise(ctx.rng, len(leaves(obs)[0]))
        action, log_prob = self._with_carry("_sample", obs, ctx, noise * 0 if ctx.greedy else noise, ctx.mask)
        return {"action": action, "log_prob": log_prob}

    @fast
    def _sample(self, obs: Nest, noise: tf.Tensor, mask: tf.Tensor | None) -> tuple[Nest, tf.Tensor]:
        return self.distribution.sample(self._actor_outputs_of(obs), noise, mask)

    def greedy_action(self, obs: Nest, mask: Any = None) -> Nest:
        outputs = self._actor_outputs_of(obs)
        return self.distribution.sample(outputs, tf.zeros_like(outputs), mask)[0]

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        estimates = self._with_carry("_estimate", obs, ctx, ctx.mask)
        scale = self._reward_scale() if self.config.normalize_reward else 1
        values = estimates.pop("values") * scale
        return estimates if self._state_reader else {"values": values} | estimates

    def _estimated(self, name: str, *arguments: Any, **step: Any) -> Any:
        if name == "values" and self._state_reader:
            raise UsageError("With central_critic, PPO has no values for an observation alone.")
        return super()._estimated(name, *arguments, **step)

    @fast
    def _estimate(self, obs: Nest, mask: tf.Tensor | None) -> dict[str, tf.Tensor]:
        features, judged = self._remembered_features(obs)
        shares = self.distribution.probabilities(encode(self.actor, features), mask)
        values = tf.zeros_like(judged) if self._state_reader else encode(self.critic, judged)
        return {"values": values[:, 0]} | ({} if shares is None else {"probabilities": shares})

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        self._begin_round(info)
        self._batch = batch
        steps_before = info.env_steps - batch["reward"].size
        self._lr = linear_schedule(self.config.lr, self.config.lr / 50, self.config.anneal_steps, steps_before)

    def train(self) -> Metrics:
        config, batch, self._batch = self.config, self._batch, None
        if batch is None:
            return {}
        rows = as_rows(batch)
        value, next_value = self._values_around(batch)
        ends = batch["terminated"], batch["truncated"]
        advantage, target = gae(self._rewards(batch), value, next_value, *ends, config.gamma, config.gae_lambda)
        used: Batch = {name: rows[name] for name in ("obs", "action", "log_prob", "mask") if name in rows}
        used |= {"state": rows["state"]} if self._state_reader else {}
        used = with_all_columns(self, used | {"advantage": advantage.ravel(), "target": target.ravel()}, rows)

        metrics = self._update(self._cut_into_minibatches(used, batch), self._lr)
        self.normalizer.update(batch["obs"])  # only now, or the stored log-probabilities would not match
        if self._state_reader:
            self._state_reader.normalizer.update(batch["state"])
        explained = 1 - advantage.var() / (target.var() + 1e-8)
        means = {name: v.mean() for name, v in metrics.items()}
        return with_terms_named(self, means | {"explained_variance": explained, "lr": self._lr})

    def _cut_into_minibatches(self, rows: Batch, batch: Batch) -> Batch:
        """With a memory, each holds the whole rollouts of some envs."""
        config, (time, envs) = self.config, batch["reward"].shape
        if self._carry_layout is None:
            return shuffled(rows, self.rng, config.epochs, config.batch_size)
        order = shuffled_order(envs, self.rng, config.epochs, max(config.batch_size // time, 1))
        return as_sequences(rows, batch, order, self._carry_layout.action_width)

    def _rewards(self, batch: Batch) -> np.ndarray:
        reward = np.sign(batch["reward"]) if self.config.clip_reward else batch["reward"]
        if not self.config.normalize_reward:
            return reward
        carried = np.resize(self.carried_returns or [0.0], reward.shape[1])
        returns, carried = running_returns(reward, batch["terminated"] | batch["truncated"], self.config.gamma, carried)
        self.carried_returns = carried.tolist()
        self.return_moments.update(returns)
        return np.clip(reward / self._reward_scale(), -10, 10)

    def _reward_scale(self) -> np.ndarray:
        return np.sqrt(self.return_moments.variance.numpy() + 1e-8)

    def _values_around(self, batch: Batch) -> Sequence[np.ndarray]:
        if not (self._has_memory or self._state_reader):
            return values_before_and_after(self._values, batch)
        names = ["obs", "next_obs", *("action", "carry") * self._has_memory]
        names += ("previous_reward", "env_reward") * self._wants_env_reward + ("state", "next_state") * bool(
            self._state_reader
        )
        return [own.reshape(batch["reward"].shape) for own in self._values_of_rows(as_rows(batch, names))]

    @compiled(jit=False)
    def _values_of_rows(self, rows: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """`next_obs` meets the carry after the step, also where the next step has a new episode's."""
        obs, next_obs = rows["obs"], rows["next_obs"]
        if self._carry_layout:
            step = self._carry_layout.step_from(rows["carry"], rows.get("previous_reward"))
            following = self._carry_layout.step_after(step, rows["action"], rows.get("env_reward"))
            obs, next_obs = with_past(obs, step), with_past(next_obs, following)
        return self._critic_value_of(obs, rows.get("state")), self._critic_value_of(next_obs, rows.get("next_state"))

    @compiled(jit=False)  # two forward passes do not repay XLA's compile time
    def _values(self, *observations: Nest) -> list[tf.Tensor]:
        return [self._critic_value_of(obs) for obs in observations]

    @compiled(loop=True)
    def _update(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = self._in_sequences(batch)
        with MainPass(self, self.encoder, self.actor, self.critic) as main:
            loss, metrics = ppo_loss(*self._policy_and_value_on(batch), batch, self.config)
            loss = main.total(loss, batch)
        self.optimizer.minimize(main.tape, loss, lr)
        return metrics | main.terms

    def _policy_and_value_on(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The log-probabilities of the actions taken, the entropies and the values."""
        features, judged = self._remembered_features(batch["obs"])
        outputs = encode(self.actor, features)
        log_prob, entropy = self.distribution.log_prob_and_entropy(outputs, batch["action"], batch.get("mask"))
        return log_prob, entropy, self._judged(judged, batch.get("state"))[:, 0]

    def _acting_columns(self, rows: Batch) -> dict[str, tf.Tensor]:
        outputs = self._actor_outputs_of(rows["obs"])
        return {"log_prob": self.distribution.log_prob_and_entropy(outputs, rows["action"], rows.get("mask"))[0]}

"""TD-MPC2 (Hansen et al., 2024): plans each action in a latent world model that is trained by TD learning.

A gradient step moves the world model, then the policy, then the target critics. The policy does not act. It proposes
the sequence from which planning starts, and picks the actions at which the critics bootstrap.

Departures from the paper, which make a small planner do: it starts from the policy's sequence, not from the last
plan, so acting needs no hidden state; and it acts with the elites' mean, not with one of them.
"""

import zlib
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import tensorflow as tf

import parmod as pm
from parmod.agents import presets
from parmod.agents.common import NormalisedMLP, ReplayConfig
from parmod.agents.tdmpc2 import losses
from parmod.agents.tdmpc2.model import SIMPLEX, Critics, WorldModel, expectation
from parmod.agents.tdmpc2.planner import Planner
from parmod.modules.distributions import ActionScale, squashed_sample
from parmod.modules.networks import soft_update
from parmod.modules.torso import Makers

_MOST_ITERATIONS, _MOST_HORIZON = 16, 32  # both are unrolled into one graph
_RANGE_RATE = 0.01
_SEQUENCES = ("action", "reward", "discount", "terminated", "next_obs")


class TDMPC2(pm.OffPolicyAgent):
    """TD-MPC2, for Box actions with finite bounds."""

    @dataclass(frozen=True)
    class Config(ReplayConfig):
        batch_size: int = pm.setting(128, "sequences in a minibatch", low=1, high=65_536)
        latent_size: int = pm.setting(
            64, f"size of the latent state, a multiple of {SIMPLEX}", low=SIMPLEX, high=65_536
        )
        bins: int = pm.setting(51, "bins of the two-hot rewards and values", low=2, high=1_001)
        horizon: int = pm.setting(3, "model steps that are planned, and trained", low=1, high=_MOST_HORIZON)
        rho: float = pm.setting(0.5, "weight of each model step's loss, relative to the step before", above=0, high=1)
        consistency_weight: float = pm.setting(20.0, "weight of the loss of the next latent state", low=0)
        reward_weight: float = pm.setting(0.1, "weight of the reward's loss", low=0)
        value_weight: float = pm.setting(0.1, "weight of the critics' loss", low=0)
        entropy_weight: float = pm.setting(1e-4, "weight of the policy's entropy, for each action dimension", low=0)
        max_grad_norm: float = pm.setting(20.0, "limit of the gradients' global norm; 0 is none", low=0)
        tau: float = pm.setting(0.02, "Polyak averaging rate of the target critics", above=0, high=1)
        samples: int = pm.setting(64, "action sequences that the planner tries at once", low=2, high=65_536)
        elites: int = pm.setting(8, "best of those, to which it refits its Gaussian", low=1)
        iterations: int = pm.setting(3, "times that it does so for each action", low=1, high=_MOST_ITERATIONS)
        temperature: float = pm.setting(0.5, "an elite's weight grows as exp(temperature * its return)", above=0)
        initial_std: float = pm.setting(1.0, "first deviation, as a share of half the action range", above=0)
        min_std: float = pm.setting(0.05, "least deviation, and so the least exploration noise", above=0)
        eval_planning: bool = pm.setting(True, "evaluate with the planner; false uses the policy alone")

        def __post_init__(self) -> None:
            if self.latent_size % SIMPLEX:
                raise ValueError(f"latent_size must be a multiple of {SIMPLEX}, not {self.latent_size}.")
            if self.elites >= self.samples:
                raise ValueError(f"elites must be fewer than the {self.samples} samples, not {self.elites}.")

    presets = presets.TDMPC2
    replica_scopes = ("world", "actor")
    target_networks = ("critics_target",)
    ignored_settings = ("n_step",)
    transient = ("feature_size",)

    def __init__(self, scope: str, spec: pm.Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        config = self.config
        self.scale = ActionScale(spec.bounded_actions("tdmpc2"))
        action_size = self.scale.space.size
        self.world = WorldModel(Makers(self, self.make_encoder_head), action_size, config)
        self.critics_target = Critics(config.latent_size + action_size, config)
        soft_update(self.critics_target, self.world.critics)
        self.actor = NormalisedMLP(config.latent_size, config.hidden, 2 * action_size)
        self.q_range = tf.Variable(1.0, trainable=False)
        self.optimizer = self.new_optimizer(self.world, clipped=True)
        self.actor_optimizer = self.new_optimizer(self.actor, clipped=True, epsilon=1e-5)
        self.feature_size = config.latent_size

    def make_encoder_head(self, inputs: int, outputs: int) -> Any:
        """The network from the observation's features to the latent state, before its normalisation."""
        return NormalisedMLP(inputs, self.config.hidden[:1], outputs)

    def features_of(self, obs: pm.Nest) -> tf.Tensor:
        return self.world.encode(obs)

    # Acting

    def act(self, obs: pm.Nest, ctx: pm.Context) -> dict[str, Any]:
        config = self.config
        if not (config.eval_planning if ctx.greedy else ctx.env_steps >= config.warmup_steps):
            return super().act(obs, ctx)  # the policy alone, or the warm-up
        # Planning for one env at a time compiles once for batches of any size.
        rows = (tf.nest.map_structure(itemgetter([row]), obs) for row in range(len(tf.nest.flatten(obs)[0])))
        return {"action": np.concatenate([self.plan(row, self._planning_noise(row, ctx)) for row in rows])}

    def _planning_noise(self, obs: pm.Nest, ctx: pm.Context) -> dict[str, np.ndarray]:
        """The observation seeds a greedy plan, so it has one action. With fixed noise, episodes get stuck."""
        seed = [zlib.crc32(part.tobytes()) for part in tf.nest.flatten(obs)]
        config, size, rng = self.config, self.scale.space.size, np.random.default_rng(seed) if ctx.greedy else ctx.rng
        of_samples = rng.standard_normal((config.iterations, config.samples, config.horizon, size), np.float32)
        of_samples[:, 0] = 0  # the mean itself is always tried
        return {"samples": of_samples, "action": rng.standard_normal((1, size), np.float32) * (not ctx.greedy)}

    @pm.compiled
    def plan(self, obs: pm.Nest, noise: dict[str, tf.Tensor]) -> tf.Tensor:
        """The action for a batch of one observation. It explores by the plan's own deviation."""
        config, latent = self.config, self.world.encode(obs)
        proposal, imagined = [self._policy_mode(latent)], latent
        for _ in range(config.horizon - 1):
            imagined = self.world.next_latent(imagined, proposal[-1])
            proposal.append(self._policy_mode(imagined))
        options = {name: getattr(config, name) for name in ("gamma", "elites", "temperature", "initial_std", "min_std")}
        planner = Planner(self.world.step, self._value, **options)
        mean, std = planner.plan(latent, tf.concat(proposal, 0), tf.unstack(noise["samples"]))
        return self.scale.to_box(tf.clip_by_value(mean[:1] + std[:1] * noise["action"], -1.0, 1.0))

    def policy(self, obs: pm.Nest, noise: None, mask: None) -> dict[str, tf.Tensor]:
        return {"action": self.scale.to_box(self._policy_mode(self.world.encode(obs)))}

    def greedy_action(self, obs: pm.Nest, mask: None = None) -> tf.Tensor:
        if self.config.eval_planning:
            raise pm.UsageError(
                "An export of TD-MPC2 holds only its policy network, without the planner, and may score less. To get "
                "that, add --set eval_planning=false, with which `parmod eval` also scores it."
            )
        return super().greedy_action(obs, mask)

    def _policy_mode(self, latent: tf.Tensor) -> tf.Tensor:
        return tf.tanh(tf.split(self.actor(latent), 2, -1)[0])

    def _policy_sample(self, latent: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A reparameterised action, and its log-probability."""
        mean, raw_std = tf.split(self.actor(latent), 2, -1)
        return squashed_sample(mean, 6 * tf.tanh(raw_std) - 4, noise)  # the log deviation is from -10 to 2

    def _value(self, latent: tf.Tensor) -> tf.Tensor:
        return self.world.critics.mean_value(latent, self._policy_mode(latent))

    def estimates(self, obs: pm.Nest, mask: None) -> dict[str, tf.Tensor]:
        return {"values": self._value(self.world.encode(obs))}

    def action_values(self, obs: pm.Nest, action: tf.Tensor) -> tf.Tensor:
        return self.world.critics.mean_value(self.world.encode(obs), self.scale.to_unit(action))

    # Learning

    def draw_from_replay(self, updates: int, beta: float) -> pm.Batch:
        """Sequences as `[updates, batch_size, horizon, ...]`, but for `obs`, which is their first."""
        config = self.config
        batches = self._buffer.sample_sequences(config.batch_size, config.horizon, updates, beta=beta)
        shape = 2, updates, config.horizon * config.batch_size, self.scale.space.size
        noise, next_noise = self.rng.standard_normal(shape, np.float32)
        first_obs = tf.nest.map_structure(lambda obs: obs[:, :, 0], batches["obs"])
        discount = np.float32(config.gamma) * ~batches["terminated"]
        return batches | {"obs": first_obs, "discount": discount, "noise": noise, "next_noise": next_noise}

    def gradient_step(self, batch: pm.Batch, step: pm.GradientStep) -> dict[str, tf.Tensor]:
        weights = losses.step_weights(tf.transpose(batch["valid"]), batch.get("weight", 1.0), self.config.rho)
        latents, metrics = self._update_world(batch, step, weights)
        metrics |= self._update_actor(latents, batch["noise"], step, weights)
        soft_update(self.critics_target, self.world.critics, self.config.tau)
        return metrics

    def _update_world(self, batch: pm.Batch, step: pm.GradientStep, weights: tf.Tensor) -> tuple[tf.Tensor, dict]:
        """Returns the unrolled latent states, and metrics."""
        config, world = self.config, self.world
        rows = {name: tf.nest.map_structure(_as_rows, batch[name]) for name in _SEQUENCES}
        action, encoded = self.scale.to_unit(rows["action"]), world.encode(rows["next_obs"])
        next_q = self.critics_target.lower_value(encoded, self._policy_sample(encoded, batch["next_noise"])[0])
        target = rows["reward"] + rows["discount"] * next_q
        with step.minimizing(self.optimizer, world) as loss:
            unrolled = [world.encode(batch["obs"])]
            for taken in tf.split(action, config.horizon):
                unrolled.append(world.next_latent(unrolled[-1], taken))
            latents, predicted = tf.concat(unrolled[:-1], 0), tf.concat(unrolled[1:], 0)
            (reward, termination), q_logits = world.outcome_logits(latents, action), world.critics(latents, action)
            terms = {
                "consistency_loss": losses.consistency_loss(predicted, encoded, weights),
                "reward_loss": losses.two_hot_loss(reward, rows["reward"], weights),
                "critic_loss": sum(losses.two_hot_loss(logits, target, weights) for logits in q_logits) / 2,
                "termination_loss": losses.termination_loss(termination, rows["terminated"], weights),
            }
            factors = config.consistency_weight, config.reward_weight, config.value_weight, 1.0
            loss.add(sum(factor * term for factor, term in zip(factors, terms.values(), strict=True)), unrolled[0])
        first_q = expectation(q_logits[0][: config.batch_size])
        return latents, terms | {"q": tf.reduce_mean(first_q), "errors": first_q - target[: config.batch_size]}

    def _update_actor(self, latents: tf.Tensor, noise: tf.Tensor, step: pm.GradientStep, weights: tf.Tensor) -> dict:
        config = self.config
        with step.minimizing(self.actor_optimizer, self.actor) as loss:
            action, log_prob = self._policy_sample(latents, noise)
            q = self.world.critics.mean_value(latents, action)
            q_range = self.q_range + _RANGE_RATE * (losses.central_range(q[: config.batch_size]) - self.q_range)
            entropy_weight = config.entropy_weight * action.shape[-1]
            actor_loss = losses.policy_loss(q, log_prob, tf.stop_gradient(q_range), entropy_weight, weights)
            loss.add(actor_loss)
        self.q_range.assign(q_range)
        return {"actor_loss": actor_loss, "entropy": -tf.reduce_mean(log_prob)}


def _as_rows(sequences: tf.Tensor) -> tf.Tensor:
    """`[batch, horizon, ...]` to `[horizon * batch, ...]`."""
    return tf.concat(tf.unstack(sequences, axis=1), 0)

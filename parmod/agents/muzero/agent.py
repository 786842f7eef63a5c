"""MuZero (Schrittwieser et al., 2020) with Gumbel search, reanalyse, and EfficientZero's two losses as settings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents import presets
from parmod.agents.muzero.losses import consistency_loss, prediction_loss
from parmod.agents.muzero.model import Model, expectation
from parmod.agents.muzero.search import Node, Result, gumbel_search
from parmod.agents.muzero.targets import horizons
from parmod.buffers import ReplayBuffer
from parmod.buffers.replay import require_room_for_samples
from parmod.graphs.adam import Adam
from parmod.graphs.compiled import compiled
from parmod.graphs.weights import held_still
from parmod.modules import extra_loss
from parmod.modules.agent import Agent
from parmod.modules.base import Batch, Metrics, RoundInfo
from parmod.modules.context import Context
from parmod.modules.distributions import masked
from parmod.modules.gradient_step import GradientStep
from parmod.modules.networks import soft_update
from parmod.modules.normalizer import NormalizationConfig
from parmod.modules.returns import annealed_lr, gae, linear_schedule, running_returns
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec
from parmod.utils.update_rate import per_step_setting, updates_due

_STORED = ("obs", "action", "next_obs", "terminated", "truncated", "mask", "policy", "value")


class MuZero(Agent):
    """Gumbel MuZero, for Discrete actions."""

    @dataclass(frozen=True)
    class Config(NormalizationConfig, Agent.Config):
        lr: float = setting(1e-3, "Adam's learning rate", above=0)
        anneal_steps: int = setting(0, "env steps over which lr decays linearly to 2%; 0 keeps it constant", low=0)
        gamma: float = setting(0.997, "discount factor", low=0, high=1)
        hidden: tuple[int, ...] = setting((128,), "layer sizes of each network", low=1, high=limits.WIDTH)
        latent_size: int = setting(64, "size of the learned state", low=2, high=limits.WIDTH)
        support: int = setting(
            20, "bins each side of 0 for squashed values and rewards; 20 reaches ±420", low=1, high=limits.WIDTH
        )
        simulations: int = setting(16, "model steps in a search", low=1, high=limits.SIMULATIONS)
        considered: int = setting(8, "root actions that sequential halving starts with", low=1)
        q_scale: float = setting(0.1, "weight of normalised Q-values against logits: the paper's c_scale", above=0)
        final_temperature: float = setting(1.0, "scale of the Gumbel noise, once it has moved there from 1", low=0)
        explore_steps: int = setting(
            100_000, "env steps over which the noise's scale moves to final_temperature", low=1
        )
        eval_search: bool = setting(True, "evaluate with search; false uses the policy network alone")
        unroll: int = setting(5, "model steps that are trained from each sampled state", low=1, high=limits.HORIZON)
        n_step: int = setting(10, "length of n-step returns", low=1, high=limits.HORIZON)
        batch_size: int = setting(128, "sequences in a gradient step", low=1, high=limits.BATCH)
        updates_per_round: int = setting(16, "gradient steps in a round", low=1, high=limits.UPDATES)
        updates_per_step: float | None = per_step_setting()
        warmup_steps: int = setting(1_000, "env steps before learning starts", low=0)
        buffer_size: int = setting(100_000, "steps that the buffer holds", low=1)
        prioritized: bool = setting(True, "draw sequences in proportion to the error of their first value")
        priority_alpha: float = setting(0.6, "exponent of the priorities", above=0)
        priority_beta: float = setting(0.4, "initial exponent of the importance weights", low=0, high=1)
        beta_steps: int = setting(100_000, "env steps over which that rises to 1; 0 keeps it constant", low=0)
        priority_floor: float = setting(1e-3, "added to each error, so that every step can be drawn", above=0)
        reanalyse: bool = setting(True, "bootstrap value targets from the target model, not from stored values")
        reanalyse_share: float = setting(0.25, "share of policy targets that are then searched again", low=0, high=1)
        acting_every: int = setting(16, "gradient steps between copies to the acting model", low=1)
        target_every: int = setting(100, "gradient steps between copies to the target model", low=1)
        value_weight: float = setting(0.25, "weight of the value loss", low=0)
        consistency_weight: float = setting(0.0, "weight of EfficientZero's consistency loss", low=0)
        value_prefix: bool = setting(False, "predict EfficientZero's sums of rewards, not single ones")
        frame_stack: int = setting(1, "frames on an observation's first axis, each stored once", low=1)
        clip_reward: bool = setting(False, "clip rewards to their sign")

    presets = presets.MUZERO
    replica_scopes = ("acting",)
    target_scopes = ("normalizer", "target")
    target_networks = ("acting", "target")
    initial_only = ("priority_alpha", "consistency_weight")
    transient = ("feature_size", "_ready", "_acting_metrics", "_updates_due")  # those three last only a round

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        config = self.config
        self.online, self.acting, self.target = (Model(spec, config, self.normalizer) for _ in range(3))
        soft_update(self.acting, self.online)
        soft_update(self.target, self.online)
        self.optimizer = self.new_optimizer(self.online, kind=Adam, max_grad_norm=5.0)
        self.feature_size = config.latent_size
        self.env_steps = self.updates = 0
        self.clipped_returns: list[float] = []
        self._ready: list[Batch] = []
        self._acting_metrics: dict[str, Any] = {}
        self._updates_due = config.updates_per_round
        self._buffer = ReplayBuffer(
            config.buffer_size,
            alpha=config.priority_alpha if config.prioritized else 0.0,
            frame_stack=config.frame_stack,
            seed=self.rng.integers(2**63),
            example_obs=spec.zero_obs(),
        )
        length = config.unroll + config.n_step + 1
        require_room_for_samples(config.updates_per_round * config.batch_size * length, spec.zero_obs())

    def _search(self, model: Model, obs: Nest, mask: Any, gumbel: np.ndarray) -> Result:
        state, logits, value = model.root(obs)
        options = {name: getattr(self.config, name) for name in ("simulations", "considered", "gamma", "q_scale")}
        with held_still():
            return gumbel_search(Node(state, logits, value, value * 0), model.child, gumbel, mask, **options)

    def _temperature(self, env_steps: int) -> float:
        return linear_schedule(1.0, self.config.final_temperature, self.config.explore_steps, env_steps)

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        if ctx.greedy and not self.config.eval_search:
            logits = self.acting.root(obs)[1]
            return {"action": (logits if ctx.mask is None else np.where(ctx.mask, logits, -np.inf)).argmax(-1)}
        gumbel = ctx.rng.gumbel(size=(len(leaves(obs)[0]), self.acting.actions))
        result = self._search(
            self.acting, obs, ctx.mask, gumbel * (0 if ctx.greedy else self._temperature(ctx.env_steps))
        )
        shares = result.visits / self.config.simulations
        entropy = -(shares * np.log(np.maximum(shares, 1e-9))).sum(-1)
        return {"action": result.action, "policy": result.policy, "value": result.value, "visit_entropy": entropy}

    def greedy_action(self, obs: Nest, mask: Any = None) -> tf.Tensor:
        if self.config.eval_search:
            raise UsageError(
                "MuZero acts by a search, which no export can hold. For its policy network alone, add --set "
                "eval_search=false, with which `parmod eval` also scores it."
            )
        return tf.argmax(masked(self.acting.root(obs)[1], mask), -1, tf.int32)

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        if self.config.eval_search:
            result = self._search(self.acting, obs, ctx.mask, np.zeros((len(leaves(obs)[0]), self.acting.actions)))
            return {"values": np.asarray(self.value_scale.to_env(result.value)), "probabilities": result.policy}
        _, logits, value = self.acting.root(obs)
        probabilities = tf.nn.softmax(masked(logits, ctx.mask)).numpy()
        return {"values": np.asarray(self.value_scale.to_env(value)), "probabilities": probabilities}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        self._follow_schedules_outside_a_job(info)
        config, value, ends = self.config, batch["value"], (batch["terminated"], batch["truncated"])
        reward = np.sign(batch["reward"]) if config.clip_reward else batch["reward"]
        next_value = np.where(batch["truncated"], value, np.concatenate([value[1:], value[-1:]]))
        self._measure_inputs(batch)
        self.value_scale.update(reward, self._discounts(batch))
        errors = gae(
            self._standard_rewards(batch | {"reward": reward}),
            value,
            next_value,
            *ends,
            config.gamma,
            1 - 1 / config.n_step,
        )[0]
        priority = np.abs(errors) + config.priority_floor
        stored = {name: batch[name] for name in _STORED if name in batch} | {"reward": reward}
        self._buffer.add(stored, priority if config.prioritized else None)
        self._updates_due = updates_due(config, info.env_steps, reward.size)
        ended, carried = ends[0] | ends[1], np.resize(self.clipped_returns or [0.0], reward.shape[1])
        clipped, carried = running_returns(np.sign(reward), ended, 1.0, carried)
        self.env_steps, self.clipped_returns = info.env_steps, carried.tolist()
        self._acting_metrics = {"temperature": self._temperature(info.env_steps), "self_play_priority": priority.mean()}
        self._acting_metrics |= {"visit_entropy": batch["visit_entropy"].mean()}
        self._acting_metrics |= {"clipped_return": clipped[ended].mean()} if ended.any() else {}

    def _discounts(self, steps: Batch) -> np.ndarray:
        return np.float32(self.config.gamma) * ~steps["terminated"]

    def _standard_rewards(self, steps: Batch) -> np.ndarray:
        """The model and the search work in standard units, and the buffer holds the env's rewards."""
        return np.asarray(self.value_scale.standard_reward(steps["reward"], self._discounts(steps)))

    def side_tasks(self) -> list[Batch]:
        """One task: a round's sequences, to be turned into its training batches."""
        config = self.config
        if self.env_steps < config.warmup_steps or not self._updates_due:
            return []
        length = config.unroll + config.n_step + 1
        beta = linear_schedule(config.priority_beta, 1.0, config.beta_steps, self.env_steps)
        task = self._buffer.sample_sequences(config.batch_size, length, self._updates_due, beta=beta)
        task |= {"reward": self._standard_rewards(task) * task["valid"]}
        return [{"weight": np.ones(task["index"].shape, np.float32)} | task | {"seed": self.rng.integers(2**63)}]

    def run_side_task(self, task: Batch) -> Batch:
        config, unroll, rng = self.config, self.config.unroll, np.random.default_rng(task["seed"])
        runs = map_nest(_merge_axes, {name: column for name, column in task.items() if name != "seed"})
        options = {"unroll": unroll, "n_step": config.n_step, "gamma": config.gamma}
        ahead = horizons(
            runs["reward"], runs["terminated"], runs["valid"], values_last_state=config.reanalyse, **options
        )
        rows, acted = np.arange(len(ahead.ends))[:, None], runs["valid"][:, : unroll + 1]
        policy = runs["policy"][:, : unroll + 1].copy()
        if config.reanalyse:
            last_obs = map_nest(lambda obs: _merge_axes(obs[rows, ahead.ends - 1]), runs["next_obs"])
            bootstrap = self.target.root(last_obs)[2].reshape(ahead.ends.shape)
            again = np.nonzero(acted & (rng.random(acted.shape) < config.reanalyse_share))
            if len(again[0]):
                obs, mask = (
                    map_nest(lambda obs: obs[again], runs["obs"]),
                    runs["mask"][again] if "mask" in runs else None,
                )
                policy[again] = self._search(self.target, obs, mask, rng.gumbel(size=policy[again].shape)).policy
        else:
            bootstrap = runs["value"][rows, np.minimum(ahead.ends, runs["value"].shape[1] - 1)]
        stepped = acted[:, :-1]
        batch = {
            "obs": map_nest(lambda obs: obs[:, 0], runs["obs"]),
            # Past termination the model learns that any action leads nowhere and pays nothing.
            "action": np.where(
                stepped, runs["action"][:, :unroll], rng.integers(self.target.actions, size=stepped.shape)
            ),
            "reward": runs["reward"][:, :unroll] * stepped,
            "value": (ahead.rewards + ahead.discounts * bootstrap).astype(np.float32),
            "policy": policy,
            "acted": acted.astype(np.float32),
            "known": ahead.known.astype(np.float32),
            "reward_known": (stepped | runs["terminated"].any(-1, keepdims=True)).astype(np.float32),
            "weight": runs["weight"],
            "index": runs["index"],
        }
        batch |= (
            {"next_obs": map_nest(lambda obs: obs[:, :unroll], runs["next_obs"])} if config.consistency_weight else {}
        )
        return map_nest(lambda column: column.reshape(*task["index"].shape, *column.shape[1:]), batch)

    def finish_side_task(self, result: Batch) -> None:
        self._ready.append(result)

    def train(self) -> Metrics:
        config, metrics, before = self.config, self._acting_metrics, self.updates
        while self._ready:
            batches = dict(self._ready.pop(0))
            index = batches.pop("index")
            losses = self._gradient_steps(batches, annealed_lr(config, self.env_steps))
            errors = losses.pop("errors")
            if config.prioritized and np.isfinite(errors).all():  # otherwise the job reports the loss
                self._buffer.update_priorities(index, errors + config.priority_floor)
            self.updates += len(index)
            metrics = metrics | {name: values.mean() for name, values in losses.items()}
        for name, interval in (("acting", config.acting_every), ("target", config.target_every)):
            if self.updates // interval > before // interval:
                self._copy_to(name)
        return extra_loss.with_terms_named(self, metrics)

    @compiled(jit=False)
    def _copy_to(self, name: str) -> None:
        soft_update(getattr(self, name), self.online)

    @compiled(loop=True)
    def _gradient_steps(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        config, model, unroll = self.config, self.online, self.config.unroll
        step = GradientStep(self, batch, lr)
        with step.minimizing(self.optimizer, model) as loss:
            latents, rewards = [model.represent(batch["obs"])], []
            memory = tf.zeros_like(latents[0])
            for action in tf.unstack(batch["action"], axis=1):
                halved = 0.5 * (latents[-1] + tf.stop_gradient(latents[-1]))  # the same value, half the gradient
                latent, memory, reward = model.advance(halved, memory, action)
                latents.append(latent)
                rewards.append(reward)
            flat = _merge_axes(tf.stack(latents, 1))
            shape = batch["weight"].shape[0], unroll + 1, -1
            policy, value = (tf.reshape(out, shape) for out in model.predict(flat))
            total, losses = prediction_loss(policy, value, tf.stack(rewards, 1), batch, config)
            loss.add(total, latents[0])
            if config.consistency_weight:
                seen = model.projector(model.represent(map_nest(_merge_axes, batch["next_obs"])))
                imagined = model.predictor(model.projector(_merge_axes(tf.stack(latents[1:], 1))))
                losses["consistency_loss"] = consistency_loss(imagined, seen, batch)
                loss.add(config.consistency_weight * losses["consistency_loss"])
        errors = tf.abs(expectation(value[:, 0]) - batch["value"][:, 0])
        return losses | {"errors": errors} | extra_loss.as_metrics(step.terms)

    def features_of(self, obs: Nest) -> tf.Tensor:
        return self.online.represent(obs)


def _merge_axes(array: Any) -> Any:
    return (np.reshape if isinstance(array, np.ndarray) else tf.reshape)(array, (-1, *array.shape[2:]))

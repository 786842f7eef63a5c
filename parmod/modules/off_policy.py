"""OffPolicyAgent: keeps its steps in a replay buffer, and learns from samples of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import tensorflow as tf

from parmod.buffers import Hindsight, ReplayBuffer
from parmod.buffers.replay import require_room_for_samples
from parmod.envs.random_actions import uniform_actions
from parmod.graphs.compiled import compiled
from parmod.modules import extra_loss, sequence_replay
from parmod.modules.agent import Agent
from parmod.modules.base import Batch, Metrics, RoundInfo
from parmod.modules.context import Context
from parmod.modules.gradient_step import GradientStep
from parmod.modules.minibatches import STEPS
from parmod.modules.returns import anneal_steps_setting, annealed_lr, linear_schedule
from parmod.utils import context, findings, limits
from parmod.utils.errors import NonFiniteError, UsageError, unknown
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.penalty import COSTS
from parmod.utils.seeding import preserved_globals
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec
from parmod.utils.update_rate import per_step_setting, updates_due

_STORED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "next_mask", COSTS)
_LEARNED_FROM = ("obs", "action", "reward", "next_obs", "discount", "next_mask", "weight", STEPS)


class OffPolicyAgent(Agent):
    """An agent with a replay buffer. A subclass writes `policy` and `gradient_step`, or else `act` and `update`."""

    @dataclass(frozen=True)
    class Config(Agent.Config):
        lr: float = setting(3e-4, "Adam's learning rate", above=0)
        anneal_steps: int | None = anneal_steps_setting(0)
        gamma: float = setting(0.99, "discount factor", low=0, high=1)
        hidden: tuple[int, ...] = setting((256, 256), "layer sizes of each network", low=1, high=limits.WIDTH)
        batch_size: int = setting(256, "transitions in a minibatch", low=1, high=limits.BATCH)
        updates_per_round: int = setting(1, "gradient steps in a round", low=1, high=limits.UPDATES)
        updates_per_step: float | None = per_step_setting()
        warmup_steps: int = setting(1_000, "env steps of random actions before learning starts", low=0)
        buffer_size: int = setting(1_000_000, "steps that the buffer holds", low=1)
        n_step: int = setting(1, "length of n-step returns", low=1, high=limits.HORIZON)
        prioritized: bool = setting(False, "use prioritized experience replay")
        priority_alpha: float = setting(0.6, "exponent of the priorities", above=0, needs="prioritized")
        priority_beta: float = setting(
            0.5, "initial exponent of the importance weights", low=0, high=1, needs="prioritized"
        )
        beta_steps: int = setting(
            100_000, "env steps over which that rises to 1; 0 keeps it constant", low=0, needs="prioritized"
        )
        hindsight: Literal["off", "future", "final", "episode"] = setting(
            "off", "goal strategy of hindsight replay (HER)"
        )
        hindsight_share: float = setting(
            0.8, "share of samples that get a relabelled goal", low=0, high=1, needs="hindsight"
        )
        frame_stack: int = setting(1, "frames on an observation's first axis, each stored once", low=1)
        clip_reward: bool = setting(False, "clip rewards to their sign")
        prefill: str | None = setting(None, "a dataset that the buffer holds before the first step")

    replayed_columns: ClassVar[tuple[str, ...]] = ()
    """Further columns of the batch to store and to hand to `update`, such as `carry` or one that `act` returns."""
    replays_mask: ClassVar[bool] = False
    """Whether the batches also have `mask` wherever they have `next_mask`."""
    maximises_return = applies_penalty = True
    initial_only: ClassVar[tuple[str, ...]] = ("priority_alpha", "hindsight_share")
    transient: ClassVar[tuple[str, ...]] = ("_updates_due", "_goal_env", "_has_checked_rewards", "_has_updated")

    def __init__(self, scope: str, spec: Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        self._require_config(OffPolicyAgent)
        config = self.config
        if config.buffer_size < spec.num_envs:
            raise UsageError(f"buffer_size must be at least the number of envs, {spec.num_envs}.")
        if isinstance(self.replayed_columns, str):
            raise UsageError(f"replayed_columns must be a tuple of names: write ({self.replayed_columns!r},).")
        require_room_for_samples(config.updates_per_round * config.batch_size, spec.zero_obs())
        if self._agent_memory:
            sequence_replay.check_settings(config, spec, self._agent_memory)
        self.env_steps = 0
        self._updates_due = config.updates_per_round
        self._goal_env: Any = None
        self._has_checked_rewards = self._has_updated = False
        self._buffer = ReplayBuffer(
            config.buffer_size,
            gamma=self._parsed_schedules["gamma"].at(0) if "gamma" in self._parsed_schedules else config.gamma,
            n_step=config.n_step,
            alpha=config.priority_alpha if config.prioritized else 0.0,
            hindsight=None if context.is_replica() else self._hindsight(),
            frame_stack=config.frame_stack,
            seed=self.rng.integers(2**63),
            example_obs=spec.zero_obs(),
        )

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        if ctx.env_steps < self.config.warmup_steps and not ctx.greedy:
            return self._act_and_remember(self._warm_up, obs, ctx)
        return super().act(obs, ctx)

    def _warm_up(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        return {"action": self.random_action(len(leaves(obs)[0]), ctx)}

    def random_action(self, count: int, ctx: Context) -> Nest:
        """The actions of `count` envs during the first `warmup_steps`."""
        if any(space.kind == "box" and not space.is_bounded_box for space in leaves(self.spec.action)):
            raise UsageError(
                "A Box without bounds has no uniform actions. Set warmup_steps=0, or define random_action."
            )
        return uniform_actions(self.spec.action, ctx.rng, count, ctx.mask)

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        self._follow_schedules_outside_a_job(info)
        stored = self._to_store(batch)
        stored |= {"reward": np.sign(batch["reward"])} if self.config.clip_reward else {}
        if self.config.hindsight != "off" and not self._has_checked_rewards:
            self._check_goal_rewards(stored)
        self._buffer.add(stored)
        self._buffer.penalty = info.penalty
        if lacking := set(self.replayed_columns).difference(self._buffer._ring.layout):
            raise UsageError(f"replayed_columns names {min(lacking)!r}, which the restored buffer lacks. Start afresh.")
        if self._is_normalized and self._takes_statistics(info):
            self._measure_inputs(batch)
        self.env_steps = info.env_steps
        self._updates_due = updates_due(self.config, info.env_steps, batch["reward"].size)

    def _measure_inputs(self, batch: Batch) -> None:
        """Hindsight turns achieved goals into desired ones, so the two share their statistics."""
        if self.config.hindsight != "off":
            obs = batch["obs"]
            swapped = {**obs, "achieved_goal": obs["desired_goal"], "desired_goal": obs["achieved_goal"]}
            batch = batch | {"obs": map_nest(lambda *both: np.concatenate(both), obs, swapped)}
        super()._measure_inputs(batch)

    def _takes_statistics(self, info: RoundInfo) -> bool:
        return True

    def train(self) -> Metrics:
        config = self.config
        steps_needed = sequence_replay.steps_needed(config, self.spec) if self._agent_memory else 1
        if self.env_steps < config.warmup_steps or len(self._buffer) < steps_needed or not self._updates_due:
            return {}
        beta = linear_schedule(config.priority_beta, 1.0, config.beta_steps, self.env_steps)
        sample = self.draw_from_replay(self._updates_due, beta)
        is_custom = self._overrides("draw_from_replay", OffPolicyAgent)  # then it may hold anything
        metrics = self.update(sample if is_custom else self._to_learn_from(sample), annealed_lr(config, self.env_steps))
        if not isinstance(metrics, Mapping):
            raise UsageError(f"{type(self).__name__}.update must return metrics by name, not {metrics!r}.")
        if not self._has_updated:
            self._check_first_update()
        metrics = dict(metrics)
        errors = metrics.pop("errors", None)
        if config.prioritized:
            self._update_priorities(sample["index"], errors)
        means = {name: value[0] if np.shape(value) == (1,) else np.mean(value) for name, value in metrics.items()}
        return extra_loss.with_terms_named(self, means) if self._has_extra_loss else means

    def _check_first_update(self) -> None:
        self._has_updated = True
        if self._is_normalized and self.config.normalize_reward and not self.value_scale.is_used:
            advice = "Begin each of its steps with `batch = self.value_scale(batch)`, or set normalize_reward=false."
            findings.refuse_setting("normalize_reward", f"{type(self).__name__}.update learns raw rewards. {advice}")

    def draw_from_replay(self, updates: int, beta: float) -> Batch:
        """A round's `[updates, batch_size, ...]` samples of `self._buffer`. Priorities need their `index`."""
        if self._agent_memory:
            return sequence_replay.sample(self._buffer, self.config, self._agent_memory, updates, beta)
        return self._buffer.sample(self.config.batch_size, updates, beta=beta)

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        """Take a `gradient_step` on each of `[updates, batch_size, ...]` batches, and return the stacked metrics.

        For prioritized replay, the batches have a `weight`, and the result must hold each transition's `errors`.
        """
        return self._gradient_steps(batches, lr)

    @compiled(loop=True)
    def _gradient_steps(self, batch: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = self._agent_memory.with_histories(batch, self.config.burn_in) if self._agent_memory else batch
        step = GradientStep(self, batch, lr)
        metrics = self.gradient_step(self.value_scale(batch) if self._is_normalized else batch, step)
        return self._with_q_in_env_units(metrics) | extra_loss.as_metrics(step.terms)

    def gradient_step(self, batch: Batch, step: GradientStep) -> dict[str, tf.Tensor]:
        """Learn from one minibatch, and return metrics. This is TensorFlow code, which is compiled.

        With the setting `memory`, the batch's `obs` and `next_obs` are histories.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update(batches, lr), or gradient_step.")

    def _to_store(self, batch: Batch) -> Batch:
        for name in self.replayed_columns:
            if name not in batch:
                hint = " The first warmup_steps have no columns of `policy`." * self._overrides("policy", Agent)
                raise UsageError(unknown(f"column in {type(self).__name__}.replayed_columns:", name, batch) + hint)
        stored = {name: batch[name] for name in (*_STORED, *self.replayed_columns) if name in batch}
        if self._has_extra_loss:
            stored |= extra_loss.for_hook({name: column for name, column in batch.items() if name not in stored})
        names = sequence_replay.stored_columns(self._agent_memory) if self._agent_memory else ()
        return stored | {name: batch[name] for name in (*names, *self._mask_column(batch))}

    def _to_learn_from(self, sample: Batch) -> Batch:
        names = [*_LEARNED_FROM, *self.replayed_columns, *self._mask_column(sample)]
        if self._has_extra_loss:
            names += ["terminated", "truncated", *filter(extra_loss.is_for_hook, sample)]
        return {name: sample[name] for name in names if name in sample}

    def _mask_column(self, batch: Batch) -> tuple[str, ...]:
        return ("mask",) if self.replays_mask and "next_mask" in batch else ()

    def _update_priorities(self, index: np.ndarray, errors: Any) -> None:
        if errors is None or np.shape(errors) != index.shape:
            found = "none" if errors is None else f"the shape {np.shape(errors)}"
            raise UsageError(
                f"prioritized needs {type(self).__name__}.update to return each transition's `errors`, in the "
                f"shape {index.shape}, and it returns {found}."
            )
        if not np.isfinite(errors).all():
            raise NonFiniteError(f"{self._scope}: the loss is NaN or infinite at step {self.env_steps}.")
        self._buffer.update_priorities(index, np.abs(errors) + 1e-6)

    def _reach_step(self, env_steps: int) -> None:
        super()._reach_step(env_steps)
        if "gamma" in self._parsed_schedules:
            self._buffer.gamma = self.config.gamma

    def _hindsight(self) -> Hindsight | None:
        if self.config.hindsight == "off":
            return None
        if self.spec.make_env is None:
            raise UsageError(
                "Hindsight needs the env's compute_reward: name the job's env, or give the Spec a make_env."
            )
        self._goal_env = self.spec.make_env()
        try:
            hindsight = Hindsight.from_env(self._goal_env, self.config.hindsight, self.config.hindsight_share)
        except UsageError:
            self._close()
            raise
        return hindsight.followed_by(np.sign) if self.config.clip_reward else hindsight

    def _check_goal_rewards(self, batch: Batch) -> None:
        self._has_checked_rewards = True
        hindsight = self._buffer.hindsight = self._buffer.hindsight or self._hindsight()  # a loaded agent has none yet
        with preserved_globals():  # a resumed job checks again
            if hindsight and not hindsight.explains(batch):
                findings.refuse(
                    "hook",
                    f"The rewards that {self._scope} gets differ from the env's compute_reward, by which hindsight "
                    "pays the steps that it relabels. Put any shaping or bonus in compute_reward or a RewardWrapper, "
                    "or set hindsight=off.",
                )

    def _close(self) -> None:
        env, self._goal_env = self._goal_env, None
        if env is not None:
            env.close()

"""The replay settings and bookkeeping that off-policy agents share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from parmod.buffers import Hindsight, ReplayBuffer
from parmod.buffers.replay import require_room_for_samples
from parmod.modules.agent import Agent
from parmod.modules.base import Batch, Metrics, RoundInfo
from parmod.modules.returns import linear_schedule
from parmod.modules.subclasses import is_overridden
from parmod.utils import context, findings, limits
from parmod.utils.errors import NonFiniteError, UsageError, unknown
from parmod.utils.seeding import preserved_globals
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec
from parmod.utils.update_rate import per_step_setting, updates_due

_STORED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "next_mask")
_LEARNED_FROM = ("obs", "action", "reward", "next_obs", "discount", "next_mask", "weight")


class OffPolicyAgent(Agent):
    """An agent with a replay buffer and its settings. A subclass writes `act` and `update`."""

    @dataclass(frozen=True)
    class Config:
        lr: float = setting(3e-4, "Adam's learning rate", above=0)
        anneal_steps: int = setting(0, "env steps over which lr falls to a fiftieth; 0 keeps it level", low=0)
        gamma: float = setting(0.99, "discount", low=0, high=1)
        hidden: tuple[int, ...] = setting((256, 256), "layer sizes of each network", low=1, high=limits.WIDTH)
        model: str = setting("auto", "registered encoder for the observations")
        batch_size: int = setting(256, "transitions in a gradient step", low=1, high=limits.BATCH)
        updates_per_round: int = setting(1, "gradient steps in a round", low=1, high=limits.UPDATES)
        updates_per_step: float | None = per_step_setting()
        warmup_steps: int = setting(1_000, "env steps of random actions before learning starts", low=0)
        buffer_size: int = setting(1_000_000, "steps that the buffer holds", low=1)
        n_step: int = setting(1, "rewards summed before bootstrapping", low=1, high=limits.HORIZON)
        prioritized: bool = setting(False, "draw transitions in proportion to their error")
        priority_alpha: float = setting(0.6, "exponent of the priorities", above=0, needs="prioritized")
        priority_beta: float = setting(
            0.5, "first exponent of the importance weights", low=0, high=1, needs="prioritized"
        )
        beta_steps: int = setting(
            100_000, "env steps over which that rises to 1; 0 keeps it level", low=0, was=0, needs="prioritized"
        )
        hindsight: Literal["off", "future", "final", "episode"] = setting("off", "where relabelled goals come from")
        hindsight_share: float = setting(
            0.8, "share of samples that get a relabelled goal", low=0, high=1, needs="hindsight"
        )
        frame_stack: int = setting(1, "frames on an observation's first axis, each stored once", low=1)
        clip_reward: bool = setting(False, "learn from the sign of the reward")
        prefill: str | None = setting(None, "a dataset that the buffer holds before the first step", was=None)

    replayed_columns: ClassVar[tuple[str, ...]] = ()
    """Further columns of the batch to store and to hand to `update`, such as `carry` or one that `act` returns."""
    transient: ClassVar[tuple[str, ...]] = ("_updates_due", "_goal_env", "_has_checked_rewards")

    def __init__(self, scope: str, spec: Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        config = self.config
        if config.buffer_size < spec.num_envs:
            raise UsageError(f"buffer_size must be at least the number of envs, {spec.num_envs}.")
        if isinstance(self.replayed_columns, str):
            raise UsageError(f"replayed_columns must be a tuple of names: write ({self.replayed_columns!r},).")
        require_room_for_samples(config.updates_per_round * config.batch_size, spec.zero_obs())
        self.env_steps = 0
        self._updates_due = config.updates_per_round
        self._goal_env: Any = None
        self._has_checked_rewards = False
        self._buffer = ReplayBuffer(
            config.buffer_size,
            gamma=config.gamma,
            n_step=config.n_step,
            alpha=config.priority_alpha if config.prioritized else 0.0,
            hindsight=None if context.is_replica() else self._hindsight(),
            frame_stack=config.frame_stack,
            seed=self.rng.integers(2**63),
            example_obs=spec.zero_obs(),
        )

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

    def _close(self) -> None:
        env, self._goal_env = self._goal_env, None
        if env is not None:
            env.close()

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        stored = self._to_store(batch)
        stored |= {"reward": np.sign(batch["reward"])} if self.config.clip_reward else {}
        if self.config.hindsight != "off" and not self._has_checked_rewards:
            self._check_goal_rewards(stored)
        self._buffer.add(stored)
        for name in (name for name in self.replayed_columns if name not in self._buffer._ring.layout):
            raise UsageError(f"replayed_columns names {name!r}, which the restored buffer lacks. Start afresh.")
        self.env_steps = info.env_steps
        self._updates_due = updates_due(self.config, info.env_steps, batch["reward"].size)

    def _to_store(self, batch: Batch) -> Batch:
        for name in (name for name in self.replayed_columns if name not in batch):
            raise UsageError(unknown(f"column in {type(self).__name__}.replayed_columns:", name, batch))
        return {name: batch[name] for name in (*_STORED, *self.replayed_columns) if name in batch}

    def _to_learn_from(self, sample: Batch) -> Batch:
        return {name: sample[name] for name in (*_LEARNED_FROM, *self.replayed_columns) if name in sample}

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

    def train(self) -> Metrics:
        config = self.config
        if self.env_steps < config.warmup_steps or not (len(self._buffer) and self._updates_due):
            return {}
        beta = linear_schedule(config.priority_beta, 1.0, config.beta_steps, self.env_steps)
        sample = self.draw_from_replay(self._updates_due, beta)
        lr = linear_schedule(config.lr, config.lr / 50, config.anneal_steps, self.env_steps)
        is_own = is_overridden(type(self), "draw_from_replay")  # then it may hold anything
        metrics = self.update(sample if is_own else self._to_learn_from(sample), lr)
        if not isinstance(metrics, Mapping):
            raise UsageError(f"{type(self).__name__}.update must return metrics by name, not {metrics!r}.")
        metrics = dict(metrics)
        errors = metrics.pop("errors", None)
        if config.prioritized:
            if errors is None or np.shape(errors) != sample["index"].shape:
                found = "none" if errors is None else f"the shape {np.shape(errors)}"
                raise UsageError(
                    f"prioritized needs {type(self).__name__}.update to return each transition's `errors`, in the "
                    f"shape {sample['index'].shape}, and it returns {found}."
                )
            if not np.isfinite(errors).all():
                raise NonFiniteError(f"{self._scope}: the loss is NaN or infinite at step {self.env_steps}.")
            self._buffer.update_priorities(sample["index"], np.abs(errors) + 1e-6)
        return {name: value[0] if np.shape(value) == (1,) else np.mean(value) for name, value in metrics.items()}

    def draw_from_replay(self, updates: int, beta: float) -> Batch:
        """A round's `[updates, batch_size, ...]` samples of `self._buffer`. Priorities need their `index`."""
        return self._buffer.sample(self.config.batch_size, updates, beta=beta)

    def update(self, batches: Batch, lr: float) -> dict[str, Any]:
        """Take a gradient step on each of `[updates, batch_size, ...]` batches, and return metrics.

        For prioritized replay, the batches have a `weight`, and the result must hold each transition's `errors`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update(batches, lr).")

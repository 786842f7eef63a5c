"""The off-policy agents' memory: sequences from the buffer, each begun from the carry that was stored with it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from parmod.buffers.replay import require_room_for_samples
from parmod.modules.base import Batch, Metrics
from parmod.modules.memory_agent import MemoryAgent, MemoryConfig
from parmod.modules.minibatches import RUN
from parmod.modules.networks import features_from
from parmod.modules.open_agent import OpenReplayAgent
from parmod.modules.subclasses import later_setting
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

_FOR_MEMORY = ("carry", "previous_reward", "env_reward")


@dataclass(frozen=True)
class ReplayMemoryConfig(MemoryConfig):
    sequence_length: int = setting(
        16, "steps of each sequence that a memory learns on", low=1, high=limits.HORIZON, was=16, needs="memory"
    )
    burn_in: int = setting(
        4, "steps before those, which only refresh the stored carry", low=0, high=limits.HORIZON, was=4, needs="memory"
    )


class MemoryReplayAgent(MemoryAgent, OpenReplayAgent):
    """A minibatch is still `batch_size` transitions, which follow each other in sequences."""

    _memory_paths: ClassVar[tuple[str, ...]] = ("critic/encoder", "critic/memory")

    def __init__(self, scope: str, spec: Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        if not self._has_memory:
            return
        if self.config.hindsight != "off":
            raise UsageError("A stored carry remembers the goal that hindsight would replace. Set hindsight=off.")
        if self.config.buffer_size < (needed := self._steps_needed()):
            raise UsageError(f"buffer_size must hold burn_in + sequence_length steps of each env, {needed:,} in all.")
        steps = self._steps_needed() // spec.num_envs + self.config.n_step
        rows = self.config.updates_per_round * self._sequences_per_batch() * steps
        require_room_for_samples(rows, [spec.zero_obs(), self.initial_carry()])

    def _remembered_features(self, obs: Nest) -> list[Any]:
        return [features_from(getattr(self, name), obs) for name in ("actor", "critic")]

    def _sequences_per_batch(self) -> int:
        return max(self.config.batch_size // later_setting(self, "sequence_length"), 1)

    def _steps_needed(self) -> int:
        return (later_setting(self, "burn_in") + later_setting(self, "sequence_length")) * self.spec.num_envs

    def _to_store(self, batch: Batch) -> Batch:
        stored = super()._to_store(batch)
        return stored | {name: batch[name] for name in self._memory_columns()} if self._has_memory else stored

    def _memory_columns(self) -> tuple[str, ...]:
        return _FOR_MEMORY if self._wants_env_reward else _FOR_MEMORY[:1]

    def train(self) -> Metrics:
        return {} if self._has_memory and len(self._buffer) < self._steps_needed() else super().train()

    def draw_from_replay(self, updates: int, beta: float) -> Batch:
        if self._carry_layout is None:
            return super().draw_from_replay(updates, beta)
        length, burn_in = later_setting(self, "sequence_length"), later_setting(self, "burn_in")
        sample, runs = self._buffer._sample_runs(self._sequences_per_batch(), length, updates, burn_in, beta)
        carry = runs.read("carry")
        run = {"restart": runs.restart, "carry": carry, "action_part": carry[..., : self._carry_layout.action_width]}
        run |= {"obs": runs.read_outside("obs"), "last": runs.last, "last_action": runs.read_last("action")}
        if self._carry_layout.has_reward:
            run |= {"previous_reward": runs.read("previous_reward"), "last_reward": runs.read_last("env_reward")}
        return sample | {RUN: run}

    def _to_learn_from(self, sample: Batch) -> Batch:
        used = super()._to_learn_from(sample)
        names = (RUN, *self._memory_columns() * self._has_extra_loss) if self._has_memory else ()
        return used | {name: sample[name] for name in names}

    def _with_replayed_past(self, batch: Batch) -> Batch:
        return self._in_sequences(batch, later_setting(self, "burn_in")) if self._has_memory else batch

"""Replay for an agent with a memory: sequences from the buffer, each begun from the carry that was stored with it.

A minibatch is still `batch_size` transitions, which follow each other in sequences.
"""

import dataclasses
from typing import Any

from parmod.buffers import ReplayBuffer
from parmod.buffers.replay import require_room_for_samples
from parmod.modules.base import Batch
from parmod.modules.memory import Memory, ReplayMemoryConfig
from parmod.modules.minibatches import STEPS
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Spec


def stored_columns(memory: Memory) -> tuple[str, ...]:
    return ("carry", "previous_reward", "env_reward") if memory.has_reward else ("carry",)


def steps_needed(config: Any, spec: Spec) -> int:
    return (config.burn_in + config.sequence_length) * spec.num_envs


def _sequences_per_batch(config: Any) -> int:
    return max(config.batch_size // config.sequence_length, 1)


def check_settings(config: Any, spec: Spec, memory: Memory) -> None:
    if not issubclass(type(config), ReplayMemoryConfig):
        raise UsageError("To have a memory, an off-policy agent's Config must inherit ReplayMemoryConfig.")
    if config.buffer_size < (needed := steps_needed(config, spec)):
        raise UsageError(f"buffer_size must hold burn_in + sequence_length steps of each env, {needed:,} in all.")
    rows = config.updates_per_round * _sequences_per_batch(config) * (needed // spec.num_envs + config.n_step)
    require_room_for_samples(rows, [spec.zero_obs(), memory.initial_carry()])


def sample(buffer: ReplayBuffer, config: Any, memory: Memory, updates: int, beta: float) -> Batch:
    rows, sequences = buffer._sample_subsequences(
        _sequences_per_batch(config), config.sequence_length, updates, config.burn_in, beta
    )
    carry = sequences.read("carry")
    carry[sequences.is_relabelled, memory.action_width :] = 0  # the stored hidden state remembers the old goal
    steps = {"restart": sequences.restart, "carry": carry, "action_part": carry[..., : memory.action_width]}
    steps |= {
        "obs": sequences.outside_obs(),
        "last": sequences.last,
        "action_before_next_obs": sequences.read_last("action"),
    }
    if memory.has_reward:
        hindsight = buffer.hindsight
        if hindsight and config.clip_reward:  # the RNN gets the env's own reward
            hindsight = dataclasses.replace(hindsight, processing=hindsight.processing[:-1])
        steps["previous_reward"], steps["reward_before_next_obs"] = sequences.rewards(hindsight)
    return rows | {STEPS: steps}

"""The setting `memory`: an RNN between each network's encoder and its head, and the carry that holds their states."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from parmod.graphs.compiled import compiled
from parmod.modules.arrays import array_module
from parmod.modules.base import Batch
from parmod.modules.cells import Cell, state_size
from parmod.modules.context import Context
from parmod.modules.distributions import centre_and_radius
from parmod.modules.histories import History, Sequences, Step, Successor
from parmod.modules.minibatches import STEPS, as_rows, as_sequences
from parmod.state.walker import StateTree
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves
from parmod.utils.settings import setting
from parmod.utils.spaces import Space, leaves_like

__all__ = ["MemoryConfig", "ReplayMemoryConfig"]

logger = logging.getLogger(__name__)
Encode = Callable[[Nest], tf.Tensor]


@dataclass(frozen=True)
class MemoryConfig:
    """An on-policy agent whose Config inherits this one can be recurrent."""

    memory: Literal["none", "gru", "lstm"] = setting("none", "recurrent layer (RNN) after the encoder")
    memory_size: int = setting(64, "units of that layer", low=1, high=limits.WIDTH, needs="memory")
    previous_action: bool = setting(True, "the RNN also gets the action of the step before", needs="memory")
    previous_reward: bool = setting(False, "the RNN also gets the reward of the step before", needs="memory")


@dataclass(frozen=True)
class ReplayMemoryConfig(MemoryConfig):
    """An off-policy agent whose Config inherits this one can be recurrent. It replays sequences, as R2D2 does."""

    sequence_length: int = setting(
        16, "steps of each sequence that the RNN learns on", low=1, high=limits.HORIZON, needs="memory"
    )
    burn_in: int = setting(
        4, "steps before those, which only refresh the stored hidden state", low=0, high=limits.HORIZON, needs="memory"
    )


def has_memory(config: Any) -> bool:
    return isinstance(config, MemoryConfig) and config.memory != "none"


def warn_of_rounded_minibatches(config: Any, given: Collection[str], rollout_steps: int) -> None:
    if has_memory(config) and ("batch_size" in given or "sequence_length" in given):
        name = "sequence_length" if isinstance(config, ReplayMemoryConfig) else "rollout_steps"
        length = getattr(config, name, rollout_steps)
        if config.batch_size % length:
            rows = max(config.batch_size // length, 1) * length
            logger.warning("A memory learns on whole sequences (%s=%d), so batch_size acts as %d.", name, length, rows)


def memory_for(config: Any, actions: Nest) -> "Memory | None":
    if has_memory(config) and config.memory not in ("gru", "lstm"):
        raise UsageError(f"memory must be none, gru or lstm, not {config.memory!r}. Rename a setting of your own.")
    return Memory(config, actions) if has_memory(config) else None


class RNN(Cell):
    """A GRU or an LSTM on the features that `encode` gives. Its hidden state lies in the carry from `offset` on."""

    transient = (*Cell.transient, "offset", "width", "_memory")

    def __init__(self, memory: "Memory", encode: Encode, features: int, offset: int) -> None:
        super().__init__(memory.kind, features + memory.previous_size, memory.size)
        self._memory, self.encode = memory, encode
        self.offset, self.width = offset, state_size(memory.kind, memory.size)

    def __call__(self, obs: Nest | History, features: tf.Tensor) -> tf.Tensor:
        """The `features` of `obs`, with the RNN's output beside them."""
        states = self._memory.history_of(obs).hidden_states(self, features)
        return tf.concat([features, self.output(states)], -1)

    def state_in(self, carry: tf.Tensor) -> tf.Tensor:
        if carry.shape[-1] < self.offset + self.width:
            raise UsageError("An export carries only the first RNN's state. Build the policy's network before others.")
        return carry[..., self.offset : self.offset + self.width]

    def state_after(self, history: History) -> tf.Tensor:
        """Beside a call on the same history this costs nothing, since the runtimes merge equal ops."""
        return history.hidden_states(self, self.encode(history.obs))


class Memory:
    """An agent's RNNs, and its carry: one vector with the previous action, and then each RNN's hidden state.

    The action lies there as it was taken, behind a 1 that tells it from the zeros of an episode's start. Acting
    advances the critic's RNN as well as the policy's, so that every step has both states in the batch.
    """

    def __init__(self, config: MemoryConfig, actions: Nest) -> None:
        self.kind, self.size, self.has_reward = config.memory, config.memory_size, config.previous_reward
        self._actions, self._spaces = actions, leaves(actions) if config.previous_action else []
        self.action_width = sum(space.size for space in self._spaces) + config.previous_action
        sizes = [space.size if space.kind == "box" else int(space.sizes.sum()) for space in self._spaces]
        self.previous_size = sum(sizes) + self.has_reward
        self._rnns: list[RNN] = []  # those that advance the carry, the policy's first
        self._twins: list[RNN] = []
        self._lent: tuple[History, ...] = ()
        self.reward_moments: Callable[[Any], tf.Tensor] | None = None  # the agent's, which standardise the reward

    def new_rnn(self, encode: Encode, features: int, twin_of: RNN | None) -> RNN:
        """A twin, such as a target network's, starts from the other's hidden state."""
        rnn = RNN(self, encode, features, self._width(len(self._rnns)) if twin_of is None else twin_of.offset)
        (self._rnns if twin_of is None else self._twins).append(rnn)
        return rnn

    def refuse_trained_twins(self, agent: Any) -> None:
        optimizers = StateTree(agent).optimizers.values()
        trained = {id(variable) for optimizer in optimizers for variable in getattr(optimizer, "targets", ())}
        if any(id(rnn.kernel) in trained for rnn in self._twins):
            raise UsageError(
                f"{type(agent).__name__} trains two networks of one Makers, which share a hidden state as a network "
                "and its target do. Give each its own Makers, or name the target in target_networks."
            )

    def paths_in(self, agent: Any) -> list[str]:
        """The attribute paths that advancing the carry reads: each RNN's, and that of the encoder beside it."""
        found = {id(part): path for path, part in StateTree(agent).owners.items()}
        if not self._rnns or any(id(rnn) not in found for rnn in self._rnns):
            raise UsageError(
                f"{type(agent).__name__} has replaced a network that held a memory, or has none that Makers built. "
                "Return its head from a make_ hook, or register its encoder as a model."
            )
        paths = [found[id(rnn)] for rnn in self._rnns]
        return paths + [path[: path.rfind("/") + 1] + "encoder" for path in paths]

    def _width(self, rnns: int) -> int:
        return self.action_width + rnns * state_size(self.kind, self.size)

    # Acting

    def initial_carry(self) -> np.ndarray:
        return np.zeros(self._width(len(self._rnns)), np.float32)

    def initial_policy_carry(self) -> np.ndarray:
        """An export's, which leaves out the critic's state."""
        return np.zeros(self._width(1), np.float32)

    def inputs(self, obs: Nest, ctx: Context) -> tuple[np.ndarray, Any]:
        """The carry and the previous reward, for `history`."""
        if self.has_reward and ctx.reward is None:
            raise UsageError("This agent has previous_reward=true. Pass reward=, which the env's last step gave.")
        if ctx.carry is None:  # outside a job
            ctx.carry = np.tile(self.initial_carry(), (len(leaves(obs)[0]), 1))
        return ctx.carry, ctx.reward if self.has_reward else None

    def history(self, obs: Nest, carry: tf.Tensor, reward: Any) -> Step:
        return Step(obs, self._previous(carry, reward), carry)

    def next_carry(self, history: Step) -> tf.Tensor:
        """It still has the old action, until `record`."""
        return tf.concat([history.carry[:, : self.action_width], *(rnn.state_after(history) for rnn in self._rnns)], -1)

    def next_policy_carry(self, history: Step, action: Nest) -> tf.Tensor:
        """For `greedy_step`, whose carry is an export's or a whole one."""
        states = [rnn.state_after(history) for rnn in self._rnns if rnn.offset < history.carry.shape[-1]]
        return tf.concat([*self._action_part(action), *states], -1)

    def record(self, columns: dict[str, Any], carry: np.ndarray, ctx: Context) -> dict[str, Any]:
        """Writes the action into the next carry, and adds the columns that learning needs. `carry` is the old one."""
        self.write_action(ctx.carry, columns["action"])
        reward = {"previous_reward": np.asarray(ctx.reward, np.float32)} if self.has_reward else {}
        return columns | reward | {"first": ctx.first, "carry": carry}

    def write_action(self, carry: np.ndarray, action: Nest) -> None:
        start = 1
        for space, part in zip(self._spaces, leaves_like(self._actions, action), strict=False):
            carry[:, 0], carry[:, start : start + space.size] = 1, np.reshape(part, (-1, space.size))
            start += space.size

    # Learning

    def columns_for_recorded(self, first: np.ndarray, previous: Batch) -> Batch:
        """What `record` would have added to a dataset's steps. Their hidden states are unknown, and so are zeros."""
        carry = np.tile(self.initial_carry(), (*first.shape, 1))
        self.write_action(carry.reshape(first.size, -1), previous["action"])
        carry[first] = 0
        rewards = {"previous_reward": previous["reward"] * ~first, "env_reward": previous["env_reward"]}
        return {"carry": carry} | (rewards if self.has_reward else {})

    def as_histories(self, batch: Batch, names: Iterable[str]) -> Batch:
        """These columns of a `[time, envs, ...]` batch as one minibatch, for `with_histories`."""
        envs = array_module(batch["reward"]).arange(batch["reward"].shape[1])
        return as_sequences(as_rows(batch, [name for name in names if name in batch]), batch, envs, self.action_width)

    def successor(self, history: History, next_obs: Nest, action: Nest, reward: Any) -> Successor:
        action_part = tf.concat(self._action_part(action), -1) if self._spaces else None
        return Successor(next_obs, self._previous(action_part, reward), history)

    def with_histories(self, batch: Batch, burn_in: int = 0) -> Batch:
        """A minibatch of sequences and its `STEPS`, with histories for its `obs` and any `next_obs`."""
        batch = dict(batch)
        steps = batch.pop(STEPS)
        action_part = tf.reshape(steps["action_part"], (-1, self.action_width)) if self._spaces else None
        reward = tf.reshape(steps["previous_reward"], [-1]) if self.has_reward else None
        batch["obs"] = Sequences(batch["obs"], self._previous(action_part, reward), steps, burn_in)
        if "next_obs" in batch:
            last = steps["action_before_next_obs"], steps.get("reward_before_next_obs")
            batch["next_obs"] = self.successor(batch["obs"], batch["next_obs"], *last)
        return batch

    def recompute(self, batch: Batch, acting_columns: Callable[[Batch], Batch]) -> dict[str, np.ndarray]:
        """A rollout's `carry` and `acting_columns`, by unrolling it as the update does."""

        @compiled
        def unroll(rows: Batch) -> tuple[tf.Tensor, Batch]:
            rows = self.with_histories(rows)
            return tf.concat([rnn.state_after(rows["obs"]) for rnn in self._rnns], -1), acting_columns(rows)

        states, columns = unroll(self.as_histories(batch, ("obs", "action", "mask")))
        shape, carry = batch["reward"].shape, np.array(batch["carry"])
        np.copyto(
            carry[1:, :, self.action_width :], states.reshape(*shape, -1)[:-1], where=~batch["first"][1:, :, None]
        )
        return {"carry": carry} | {name: column.reshape(shape) for name, column in columns.items()}

    # A subclass's `extra_loss` and `greedy_action` get plain observations, and may pass them to the networks.

    @contextmanager
    def lending(self, *histories: History) -> Iterator[None]:
        """Meanwhile, the very tensors of these histories' observations stand for them."""
        self._lent = histories
        try:
            yield
        finally:
            self._lent = ()

    def history_of(self, obs: Nest | History) -> History:
        if isinstance(obs, History):
            return obs
        for history in self._lent:
            if set(map(id, leaves(obs))) == set(map(id, leaves(history.obs))):
                return history
        raise UsageError(
            "With the setting memory, a network needs the history of its observations, and these have none. Act "
            "through the built-in act() or greedy_step(), keep the built-in update, and in extra_loss pass "
            "batch['obs'] or batch['next_obs'] as they are."
        )

    def _action_part(self, action: Nest) -> list[tf.Tensor]:
        """What `record` writes, in pieces."""
        pairs = zip(self._spaces, leaves_like(self._actions, action), strict=False)
        parts = [tf.cast(tf.reshape(part, (-1, space.size)), tf.float32) for space, part in pairs]
        return [tf.ones_like(parts[0][:, :1]), *parts] if parts else []

    def _previous(self, carry: Any, reward: Any) -> list[tf.Tensor]:
        inputs, start = [], 1
        for space in self._spaces:
            inputs.append(carry[:, :1] * _as_input(space, carry[:, start : start + space.size]))
            start += space.size
        if self.has_reward:  # squashed, because it may be of any size
            reward = reward if self.reward_moments is None else self.reward_moments(reward)
            inputs.append((tf.sign(reward) * tf.math.log(1 + tf.abs(reward)))[:, None])
        return inputs


def _as_input(space: Space, action: tf.Tensor) -> tf.Tensor:
    """A box as the env got it, from -1 to 1, and choices one-hot."""
    if space.kind == "box":
        centre, radius = centre_and_radius(space)
        return (tf.minimum(tf.maximum(action, space.low.ravel()), space.high.ravel()) - centre) / radius
    sizes = np.ravel(space.sizes)
    choices = np.concatenate([np.arange(size, dtype=np.float32) for size in sizes])
    repeated = action if len(sizes) == 1 else tf.gather(action, np.repeat(np.arange(len(sizes)), sizes), axis=1)
    return tf.cast(tf.equal(repeated, choices), tf.float32)

"""The setting `memory` of the built-in agents: how they act with a carry, and learn on sequences."""

import functools
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, cast

import numpy as np
import tensorflow as tf

from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.agent import Context
from parmod.modules.base import Batch
from parmod.modules.carry import CarryLayout
from parmod.modules.extra_loss import hook_name
from parmod.modules.memory import Memory, past_of, with_past
from parmod.modules.minibatches import RUN, as_rows, as_sequences
from parmod.modules.networks import Makers
from parmod.modules.open_agent import OpenAgent
from parmod.modules.subclass_code import built_in_of, own_members
from parmod.modules.subclasses import MEMORY_SETTINGS, has_own_carry, is_overridden, later_setting, own_settings
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves
from parmod.utils.settings import fields_of, setting

logger = logging.getLogger(__name__)
Act = TypeVar("Act", bound=Callable[..., dict[str, Any]])


@dataclass(frozen=True)
class MemoryConfig:
    memory: Literal["none", "gru", "lstm"] = setting("none", "recurrent layer after the encoder", was="none")
    memory_size: int = setting(64, "units of that layer", low=1, high=limits.WIDTH, was=64, needs="memory")
    previous_action: bool = setting(
        True, "the memory also gets the action of the step before", was=True, needs="memory"
    )
    previous_reward: bool = setting(
        False, "the memory also gets the reward of the step before", was=False, needs="memory"
    )


def remembering(act: Act) -> Act:
    """For a built-in `act`, whose networks run through `_with_carry`."""

    @functools.wraps(act)
    def wrapper(agent: Any, obs: Nest, ctx: Context) -> dict[str, Any]:
        if (layout := agent._carry_layout) is None:
            return act(agent, obs, ctx)
        if ctx.carry is None:  # outside a job
            ctx.carry = agent._restarted_carry(None, np.ones(len(leaves(obs)[0]), bool))
        before = ctx.carry
        columns = act(agent, obs, ctx)
        if not (isinstance(columns, dict) and "action" in columns):
            return columns  # for the worker to refuse
        if ctx.carry is before:  # a random action, for which no network ran
            agent._with_carry(None, obs, ctx)
        layout.write_action(ctx.carry, columns["action"])
        if layout.has_reward:
            columns["previous_reward"] = np.asarray(ctx.reward, np.float32)
        return columns | {"first": ctx.first, "carry": before}  # whatever episode_columns and info_keys say

    return cast(Act, wrapper)


class MemoryAgent(OpenAgent):
    """The policy and the critic have a memory each. Acting advances both, so every step has its state in the batch."""

    transient: ClassVar[tuple[str, ...]] = ("_carry_layout", "_has_memory", "_wants_env_reward")
    _memory_paths: ClassVar[tuple[str, ...]] = ()  # what replicas need to advance the carry
    _memories: ClassVar[int] = 2
    _carry_layout: CarryLayout | None = None

    @classmethod
    def _report_unused_settings(cls, config: Any, given: Collection[str], rollout_steps: int) -> None:
        """Says how a minibatch is rounded."""
        ours = fields_of(built_in_of(cls).Config).keys() - own_settings(cls, type(config))
        if "memory" not in ours or not hasattr(config, "memory"):
            return
        if config.memory != "none" and ("batch_size" in given or "sequence_length" in given):
            name = "sequence_length" if "sequence_length" in ours else "rollout_steps"
            length = getattr(config, name, rollout_steps)
            if config.batch_size % length:
                rows = max(config.batch_size // length, 1) * length
                logger.warning(
                    "A memory learns on whole sequences (%s=%d), so batch_size acts as %d.", name, length, rows
                )

    def _prepare_hooks(self) -> None:
        super()._prepare_hooks()
        built_in = built_in_of(type(self))
        if not issubclass(built_in.Config, MemoryConfig):
            if isinstance(self.config, MemoryConfig) and self.config.memory in ("gru", "lstm"):
                raise UsageError(f"{built_in.__name__} cannot have a memory.")
        elif (kind := later_setting(self, "memory")) != "none":
            if has_own_carry(type(self)):
                raise UsageError(f"{type(self).__name__} has a carry of its own, so it cannot take memory={kind}.")
            size, action, reward = (later_setting(self, name) for name in MEMORY_SETTINGS[1:4])
            self._carry_layout = CarryLayout(kind, size, self.spec.action, has_action=action, has_reward=reward)
            self._has_memory, self._wants_env_reward = True, reward

    def _new_memory(self, features: int, position: int) -> Memory | None:
        if self._carry_layout is None:
            return None
        self._encoded_size = features + self._carry_layout.size
        return self._carry_layout.new_memory(features, position)

    def _makers(self, hook: str) -> Makers:
        position = int(hook == "make_critic")
        return super()._makers(hook)._replace(memory=functools.partial(self._new_memory, position=position))

    def _remembered_features(self, obs: Nest) -> list[tf.Tensor]:
        """What each memory gives its head, the policy's first."""
        raise NotImplementedError

    def _replicated(self) -> tuple[str, ...] | None:
        paths = super()._replicated()
        return paths if paths is None or self._carry_layout is None else (*paths, *self._memory_paths)

    def initial_carry(self) -> Nest:
        if self._carry_layout is None:
            return super().initial_carry()
        return np.zeros(self._carry_layout.width(self._memories), np.float32)

    def _act_in_full(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """The carry must hold the action that the env gets, also where a subclass changes the built-in's."""
        if self._has_memory and is_overridden(type(self), "act"):
            return remembering(type(self).act)(self, obs, ctx)
        return self.act(obs, ctx)

    def _with_carry(self, method: str | None, obs: Nest, ctx: Context, *arguments: Any) -> Any:
        """The result of the fast `method`. With a memory, the same call advances `ctx.carry`."""
        if (layout := self._carry_layout) is None:
            return getattr(self, method or "")(obs, *arguments)
        if layout.has_reward and ctx.reward is None:
            raise UsageError("This agent has previous_reward=true. Pass reward=, which the env's last step gave.")
        *result, ctx.carry = self._advance_memories(
            method, obs, ctx.carry, ctx.reward if layout.has_reward else None, arguments
        )
        return result[0] if result else None

    @fast
    def _advance_memories(
        self, method: str | None, obs: Nest, carry: tf.Tensor, reward: Any, arguments: tuple
    ) -> tuple:
        assert self._carry_layout
        step = self._carry_layout.step_from(carry, reward)
        obs = with_past(obs, step)
        result = [getattr(self, method)(obs, *arguments)] if method else []
        self._remembered_features(obs)  # ONNX Runtime merges what `method` has computed already
        if len(step.reached) != self._memories:
            raise UsageError(
                f"{type(self).__name__} has replaced a network that held a memory. Return its head from a make_ hook, "
                "or register its encoder as a model."
            )
        return *result, tf.concat([carry[:, : self._carry_layout.action_width], *step.all_reached()], -1)

    def greedy_step(self, obs: Nest, carry: Nest, mask: Any = None, reward: Any = None) -> tuple[Nest, Nest]:
        if (layout := self._carry_layout) is None:
            return super().greedy_step(obs, carry, mask, reward)
        step = layout.step_from(tf.convert_to_tensor(carry), reward)
        method = self.greedy_action
        action = getattr(method, "function", method)(with_past(obs, step), mask)
        states = [step.reached[layout.action_width], carry[:, layout.width(1) :]]  # a critic has no say in actions
        return action, tf.concat([*layout.action_part(action), *states], -1)

    def _exported_carry(self) -> Nest:
        if self._carry_layout is not None:
            return np.zeros(self._carry_layout.width(1), np.float32)
        return self._carry_at_start() if "greedy_step" in dict(own_members(type(self))) else None

    def _in_sequences(self, batch: Batch, burn_in: int = 0) -> Batch:
        """A minibatch as losses take it, whose observations bring their past."""
        if self._carry_layout is None:
            return batch
        batch = dict(batch)
        following = "next_obs" if "next_obs" in batch else hook_name("next_obs")
        obs, next_obs = self._carry_layout.in_sequences(batch["obs"], batch.get(following), batch.pop(RUN), burn_in)
        return batch | {"obs": obs} | ({} if next_obs is None else {following: next_obs})

    def recompute_columns(self, batch: Batch) -> dict[str, Any]:
        if self._carry_layout is None:
            return super().recompute_columns(batch)
        shape, width = batch["reward"].shape, self._carry_layout.action_width
        names = [name for name in ("obs", "action", "mask") if name in batch]
        rows = as_sequences(as_rows(batch, names), batch, np.arange(shape[1]), width)
        states, columns = self._recomputed(rows)
        given = np.array(batch["carry"])
        given[1:, :, width:] = states.reshape(*shape, -1)[:-1] * ~batch["first"][1:, :, None]
        return {"carry": given} | {name: column.reshape(shape) for name, column in columns.items()}

    @compiled
    def _recomputed(self, rows: Batch) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        rows = self._in_sequences(rows)
        self._remembered_features(rows["obs"])
        return tf.concat(past_of(rows["obs"]).all_reached(), -1), self._acting_columns(rows)

    def _acting_columns(self, rows: Batch) -> dict[str, tf.Tensor]:
        """Those that `act` returns beside the action, as the update computes them."""
        return {}

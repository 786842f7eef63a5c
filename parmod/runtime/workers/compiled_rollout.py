"""A worker's rollout on a TensorEnv as one compiled call, with the agent's `policy` inside."""

from types import MethodType
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.envs.tensor.group import TensorEnvGroup
from parmod.graphs import tracing
from parmod.graphs.compiled import PreferringXla
from parmod.graphs.fast import refuse_assignments
from parmod.modules.agent import Agent
from parmod.modules.base import Batch
from parmod.modules.context import Context
from parmod.modules.off_policy import OffPolicyAgent
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.replicas import Replicas
from parmod.utils import nest
from parmod.utils.errors import ParmodError
from parmod.utils.nest import Nest


class _NeedsEachStepError(Exception):
    """The reason that this rollout must be played step by step."""


class _ContextAhead:
    """What a `Context` knows of a step before the rollout has begun."""

    def __init__(self, ctx: Context, unused: dict[str, bool]) -> None:
        self.rng, self.greedy, self.env_steps = ctx.rng, ctx.greedy, ctx.env_steps
        self.modules, self.predicting = ctx.modules, ctx.predicting
        vars(self).update({name: None for name, is_unused in unused.items() if is_unused})

    def __getattr__(self, name: str) -> Any:
        raise _NeedsEachStepError(f"its policy_noise reads ctx.{name}")


class CompiledRollout:
    """Which way a round runs depends only on the job and its state, so a resume and any placement choose alike."""

    needs_replica = True

    def __init__(
        self,
        replicas: Replicas,
        envs: TensorEnvGroup,
        resolved: ResolvedJob,
        not_fused_because: str | None,
        agent: Any = None,
    ) -> None:
        """`agent` acts in place of its replica."""
        self._replicas, self._agent, self._envs = replicas, agent or replicas.agent, envs
        self._length, self._steps_between = resolved.config.rollout_steps, resolved.spec.num_envs
        self._not_fused_because = not_fused_because
        self._rounds = self._env_steps = 0  # the job's, before the rollout under way
        self._name = type(self._agent).__name__
        self._obstacle = _obstacle(replicas)
        noise_class = next(cls for cls in type(self._agent).__mro__ if "policy_noise" in vars(cls))
        self._draws_at_once = vars(noise_class).get("noise_is_per_row", False)
        dynamics = envs.dynamics

        def rollout(agent: Agent, start: dict[str, Any], noise: Nest, seeds: tf.Tensor) -> tuple[dict, dict]:
            return dynamics.unroll(agent._policy_step, start, noise, seeds)

        self._call = PreferringXla(MethodType(rollout, self._agent))  # as a method, so that schedules reach it
        self._checked_graph: Any = None

    @property
    def is_fused(self) -> bool:
        return not self._not_fused_because

    def run(self, ctx: Context, rounds: int, env_steps: int, steps: list[Batch]) -> Batch | None:
        """The batch, or None if the caller is to play it. `steps` shows how far a failed rollout got."""
        if isinstance(self._agent, OffPolicyAgent) and env_steps < self._agent.config.warmup_steps:
            return None
        self._rounds, self._env_steps, rng_state = rounds, env_steps, ctx.rng.bit_generator.state
        try:
            if self._obstacle:
                raise _NeedsEachStepError(self._obstacle)
            noise = self._draw_noise(ctx, env_steps)
        except _NeedsEachStepError as reason:
            ctx.rng.bit_generator.state = rng_state
            self._envs.reader.tell("is stepped from Python", f"{self._name} cannot be compiled with it, as {reason}.")
            return None
        columns, outcome, carry = self._envs.unroll(self._unroll, self._carry_of(ctx), noise, self._length)
        self._tell_the_way()
        if clashes := columns.keys() & outcome.keys():
            self._replicas.report_clash(self._envs, min(clashes))
        ctx.carry, ctx.reward = carry.get("carry"), outcome["reward"][-1].copy()
        batch = columns | outcome | {"reward": outcome["reward"].astype(np.float32)}
        batch["action"] = nest.map_nest(lambda _, column: column, self._agent.spec.action, batch["action"])
        self._check_actions(batch, ctx, env_steps, steps)
        return batch | ({"env_reward": batch["reward"]} if self._agent._wants_env_reward else {})

    def _unroll(self, *arguments: Any) -> tuple[dict, dict]:
        result = self._call(*arguments)
        if self._call.graph is not self._checked_graph:
            self._checked_graph = self._call.graph
            refuse_assignments(f"{self._name}.policy", set(tracing.operations(self._call.graph)))
        return result

    def _draw_noise(self, ctx: Context, env_steps: int) -> Nest:
        """`[time, envs, ...]`, as `act` would have drawn it."""
        unused = {"mask": not self._envs.dynamics.traced.has_masks, "carry": not self._agent._has_memory}
        ahead: Any = _ContextAhead(ctx, unused)
        if self._draws_at_once:
            rows = self._agent.policy_noise(self._length * self._envs.count, ahead)
            return nest.map_nest(lambda column: column.reshape(self._length, -1, *column.shape[1:]), rows)
        draws = []
        for time in range(self._length):
            ahead.env_steps = env_steps + time * self._steps_between
            draws.append(self._agent.policy_noise(self._envs.count, ahead))
        if all(draw is None for draw in draws):
            return None
        try:
            noise = nest.stack(draws)
        except (KeyError, TypeError, ValueError):
            noise = np.array(None)
        if any(column.dtype.kind not in "fiub" for column in nest.leaves(noise)):
            raise _NeedsEachStepError("its policy_noise gives no arrays of one shape for all steps")
        return noise

    def _carry_of(self, ctx: Context) -> dict[str, np.ndarray]:
        if not self._agent._has_memory:
            return {}
        count = self._envs.count
        carry = np.tile(self._agent.initial_carry(), (count, 1)) if ctx.carry is None else ctx.carry
        return {"carry": carry, "reward": np.zeros(count) if ctx.reward is None else ctx.reward}

    def _tell_the_way(self) -> None:
        tell, reason = self._envs.reader.tell, self._not_fused_because
        if not reason:
            tell("is compiled with the agent", "each round is one call.")
        elif self._call.refusal:
            tell("is traced with the policy", f"each rollout is one call, but without XLA, as {self._call.refusal}.")
        else:
            tell("is compiled with the policy", f"each rollout is one call. The update is apart, as {reason}.")

    def _check_actions(self, batch: Batch, ctx: Context, env_steps: int, steps: list[Batch]) -> None:
        """After the fact. The steps before a bad action tell whether the env's numbers went wrong first."""
        try:
            self._envs.check_actions(
                nest.map_nest(lambda column: column.reshape(-1, *column.shape[2:]), batch["action"])
            )
        except ParmodError:
            for time in range(self._length):
                step = nest.map_nest(lambda column, time=time: column[time], batch)
                ctx.env_steps = env_steps + time * self._steps_between
                self._envs.obs = step["obs"]
                self._envs.check_actions(step["action"])
                steps.append(step)
            raise


def _obstacle(replicas: Replicas) -> str | None:
    agent = replicas.agent
    if agent._overrides("act", OffPolicyAgent if isinstance(agent, OffPolicyAgent) else Agent):
        return "it has an act of its own"
    if not agent._has_memory and agent._carry_at_start() is not None:
        return "it has a carry of its own"
    return "a module has reset_options" if replicas.choosers else None

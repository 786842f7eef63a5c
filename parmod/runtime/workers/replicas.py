"""A copy of each of a job's modules, for acting and for the hooks."""

import time
from types import MappingProxyType
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.base import Batch
from parmod.modules.calls import Calls, take_step, widened
from parmod.modules.context import Context
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.module_view import View, annotated
from parmod.state.replica import ReplicaLink
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.seeding import GlobalStream, derive_seed, reseed

Weights = dict[str, Any]  # by scope, what its ReplicaLink read


def _copied_like(structure: nest.Nest, rows: nest.Nest) -> nest.Nest:
    return nest.map_nest(lambda _, column: np.array(column), structure, rows)


def _note_the_carry(error: Exception, agent: Any, ctx: Context) -> None:
    if isinstance(error, UsageError) and "ctx.call" in str(error):
        return
    if agent._carry_at_start() is None and ctx.carry is None and "NoneType" in str(error):
        error.add_note(f"ctx.carry is None, because {type(agent).__name__} has no initial_carry().")
    elif ctx.carry is not None and not agent._has_memory:
        shapes = nest.map_nest(np.shape, ctx.carry)
        error.add_note(f"ctx.carry has the shapes {shapes}: those of initial_carry(), behind an axis for the envs.")


class Replicas:
    def __init__(self, resolved: ResolvedJob, stream: GlobalStream, *, records_episodes: bool = False) -> None:
        """`stream` is the one that they will run in. Building reseeds it."""
        with tf.device("/CPU:0"), stream:
            built = resolved.build_replicas(resolved.modules)
        self.modules = {scope: built[scope] for scope in resolved.modules}
        self.agent = self.modules[resolved.acting_scope]
        self._actions = resolved.spec.action
        self._records_episodes = records_episodes and not self.agent._has_memory  # whose act returns both columns
        self._initial_carry = self.agent._carry_at_start() if self._records_episodes else None
        self._links = {scope: ReplicaLink(module, module._replicated()) for scope, module in self.modules.items()}
        self._others = MappingProxyType({s: m for s, m in self.modules.items() if m is not self.agent})
        self.choosers = [module for module in self.modules.values() if module._overrides("reset_options")]
        self.annotators = [
            (module, View.of_batches(resolved, scope))
            for scope, module in self.modules.items()
            if module._overrides("annotate") and not resolved.modules[scope].is_called
        ]
        self._called = tuple(scope for scope, module in resolved.modules.items() if module.is_called)
        self._own_steps: dict[str, int] = {}
        self._wants_env_reward = any(
            getattr(self.modules[scope], "_wants_env_reward", False) for scope in (resolved.acting_scope, *self._called)
        )
        self.first_env = 0  # the job's column of its first env
        self.env_seconds = 0.0

    def seed(self, *stream: Any) -> None:
        """`annotate` has no ctx, so it may draw from its replica's `rng`, which must differ between workers."""
        for name, rng in self.generators().items():
            reseed(rng, derive_seed(*stream, name))

    def generators(self) -> dict[str, np.random.Generator]:
        return {scope: module.rng for scope, module in self.modules.items()}

    def load(self, weights: Weights) -> None:
        for scope, state in weights.items():
            self._links[scope].write(state)
            if "own_steps" in state:
                self._own_steps[scope] = state["own_steps"]

    def new_context(self, rng: np.random.Generator, *, greedy: bool) -> Context:
        calls = Calls(self._called, self._own_steps) if self._others else None
        return Context(rng, greedy, modules=self._others, _calls=calls)

    def step(self, envs: Any, ctx: Context) -> dict[str, Any]:
        """Begin the episodes that are due, act, and step the envs. Returns the step's columns."""
        first = ctx.first = envs.ended
        if 1 in first.tobytes():  # many times faster than any()
            self._reset_ended(envs, ctx)
            self.agent._begin_episodes(ctx)
        ctx.mask = envs.mask
        # A copy, because act may write into it.
        carry = None if self._initial_carry is None else _copied_like(self._initial_carry, ctx.carry)
        try:
            columns = take_step(self.agent, nest.read_only(envs.obs), ctx)
        except Exception as error:
            _note_the_carry(error, self.agent, ctx)
            raise
        if not (isinstance(columns, dict) and "action" in columns):
            raise UsageError(f'{type(self.agent).__name__}.act must return a dict with "action", not {columns!r}.')
        step = {}  # of copies, because the agent may reuse its arrays
        for name, column in columns.items():
            step[name] = column.copy() if type(column) is np.ndarray else self._copied(name, column)
        outcome = self._step_envs(envs, step["action"])
        if not outcome.keys().isdisjoint(step):
            self.report_clash(envs, min(outcome.keys() & step))
        step.update(outcome)
        ctx.reward = outcome["reward"].copy()
        if self._wants_env_reward:
            step["env_reward"] = ctx.reward.astype(np.float32)
        if self._records_episodes:  # a column of the agent's or the env's keeps either name
            step.setdefault("first", first)
            if carry is not None:
                step.setdefault("carry", carry if 0 in first.tobytes() else nest.map_nest(widened, carry, ctx.carry))
        return step

    def _reset_ended(self, envs: Any, ctx: Context) -> None:
        began = time.perf_counter()
        envs.reset_ended(lambda row: self._reset_options(ctx, row, envs.first_row))
        self.env_seconds += time.perf_counter() - began

    def _step_envs(self, envs: Any, action: nest.Nest) -> dict[str, Any]:
        began = time.perf_counter()
        outcome = envs.step(action)
        self.env_seconds += time.perf_counter() - began
        return outcome

    def report_clash(self, envs: Any, name: str) -> None:
        agent = type(self.agent).__name__
        if name in envs.info_keys:
            raise UsageError(f"info_keys names {name!r}, which {agent}.act returns too. Rename it in the env's info.")
        envs.reader.refuse(f"fills the column {name!r}", f"the one that {agent}.act returns needs another name.")

    def _copied(self, name: str, column: Any) -> Any:
        """A copy of a column from `act`. A list counts as one array's rows, and not as a nest."""
        if name == "action":
            return _copied_like(self._actions, column)
        return nest.map_nest(np.array, column) if isinstance(column, (dict, tuple)) else np.array(column)

    def _reset_options(self, ctx: Context, row: int = 0, first_row: int = 0) -> dict[str, Any] | None:
        options: dict[str, Any] = {}
        ctx.row, ctx.env = row, self.first_env + first_row + row
        for module in self.choosers:
            options |= module.reset_options(ctx) or {}
        ctx.row = ctx.env = None
        return options or None

    def annotate(self, batch: Batch) -> Batch:
        for module, view in self.annotators:
            batch = annotated(module, view, batch)
        return batch

"""Agent: the module that picks actions."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parmod.modules.base import ParallelModule
from parmod.modules.queries import Query
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, map_nest


@dataclass(slots=True)
class Context:
    """What acting may depend on besides the observations and the module's state."""

    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    """For exploration. The worker saves it."""
    greedy: bool = False
    """True in evaluation."""
    env_steps: int = 0
    """Of the whole job."""
    first: Any = None
    """Booleans `[envs]`: which observations begin an episode."""
    mask: Any = None
    """Booleans `[envs, actions]`, where the env has action masks."""
    modules: Mapping[str, Any] = field(default_factory=dict)
    """The other replicas by scope. Only read them."""
    carry: Nest = None
    """Each env's state, `[envs, ...]`. `act` assigns the next step's."""


class Agent(ParallelModule):
    """The module of a job that picks the actions."""

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """Return `{"action": ..., **extra columns}` for `[envs, ...]` observations, leaving the module unchanged."""
        raise NotImplementedError(f"{type(self).__name__} must define act(obs, ctx).")

    def initial_carry(self) -> Nest:
        """One env's carry at the start of an episode, with no batch axis."""
        return None

    def greedy_action(self, obs: Nest, mask: Any = None) -> Nest:
        """The greedy actions as TensorFlow code, for export. Agents that cannot be exported leave it out."""
        raise NotImplementedError

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """Whichever of `values`, `q_values` and `probabilities` the agent has, for `[envs, ...]` observations."""
        return {}

    def predict(self, obs: Any, *, mask: Any = None, greedy: bool = True, ctx: Context | None = None) -> Any:
        """The action for one of the env's own observations, ready for `env.step`, or the actions for a batch.

        An agent with a carry needs a `ctx`: a new `Context()` for each episode, which then holds its memory. With
        `greedy=False` the agent explores as it did in training, and draws from `ctx.rng`.
        """
        query, ctx = self._query(obs, mask, ctx)
        ctx.greedy = greedy
        return query.actions(self.act(query.obs, ctx)["action"])

    def values(self, obs: Any, *, mask: Any = None, ctx: Context | None = None) -> Any:
        """The discounted return that the agent expects from one observation, or from each of a batch."""
        return self._estimated("values", obs, mask, ctx)

    def q_values(self, obs: Any, *, mask: Any = None, ctx: Context | None = None) -> Any:
        """The same for each discrete action."""
        return self._estimated("q_values", obs, mask, ctx)

    def probabilities(self, obs: Any, *, mask: Any = None, ctx: Context | None = None) -> Any:
        """How likely the policy is to take each discrete action, laid out like a flat mask."""
        return self._estimated("probabilities", obs, mask, ctx)

    def _estimated(self, name: str, obs: Any, mask: Any, ctx: Context | None) -> Any:
        query, ctx = self._query(obs, mask, ctx and dataclasses.replace(ctx))  # a copy, so that its carry stays
        ctx.greedy = True
        estimates = self.estimate(query.obs, ctx)
        if name not in estimates:
            others = f"only {' and '.join(estimates)}" if estimates else "and no other estimates"
            raise UsageError(f"{type(self).__name__} has no {name} on {query.spec.action_space}, {others}.")
        return query.numbers(estimates[name])

    def _query(self, obs: Any, mask: Any, given: Context | None) -> tuple[Query, Context]:
        origin = getattr(self, "_loaded_from", None)
        spec = origin.resolved.spec if origin else self.spec  # an __init__ need not pass it on
        query, ctx = Query.of(spec, obs, mask), given or Context()
        ctx.mask, ctx.first = query.mask, np.full(query.rows, ctx.carry is None)
        if ctx.carry is None:
            ctx.carry = self._restarted_carry(None, ctx.first)
            if ctx.carry is not None and given is None:
                raise UsageError(f"{type(self).__name__} has a carry. Pass ctx=, a new pm.Context() for each episode.")
        if origin:
            ctx.env_steps, ctx.modules = origin.env_steps, origin.helpers
            origin.note_query(has_mask=mask is not None)
        return query, ctx

    def _restarted_carry(self, carry: Nest, first: np.ndarray) -> Nest:
        initial = self.initial_carry() if callable(self.initial_carry) else self.initial_carry
        if initial is None:
            return carry

        def restart(start: Any, old: Any = None) -> np.ndarray:
            rows = np.repeat(np.asarray(start)[None], len(first), 0) if old is None else np.array(old)
            rows[first] = start
            return rows

        return map_nest(restart, initial, *([] if carry is None else [carry]))

"""Agent: the module that picks actions."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from parmod.envs.normalization import of_observations
from parmod.modules.base import Batch, ParallelModule
from parmod.modules.calls import Calls, take_step
from parmod.modules.queries import Query, TrainedInputs
from parmod.utils import archive
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, map_nest

_INPUTS_KEY = "__trained_inputs__"
_answering: ContextVar[Any] = ContextVar("answering", default=None)


@contextmanager
def _answered_by(agent: "Agent") -> Iterator[None]:
    """An `act` may ask its own agent for values, with observations that have been normalised already."""
    token = _answering.set(agent)
    try:
        yield
    finally:
        _answering.reset(token)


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
    reward: Any = None
    """Floats `[envs]`: what the step before paid, or 0 where an episode begins."""
    env: int | None = None
    """In `reset_options`: the env that begins an episode, as its column in the job's batches."""
    row: int | None = None
    """In `reset_options`: that env's row in `carry` and `reward`, which still hold its last episode's."""
    _calls: Calls | None = field(default=None, repr=False)
    _envs: Any = field(default=None, repr=False)  # in a called module, its rows' places in `_calls`
    _is_query: bool = field(default=False, repr=False)  # in `predict`, which is no evaluation

    def call(self, scope: str, obs: Nest, rows: Any = None, *, first: Any = None, hold: bool = False) -> dict[str, Any]:
        """Let the module `scope` act for some envs, and learn from those steps. Returns its columns for `rows` alone.

        `obs` is in that module's space and has a row for every env. `rows` are booleans or indices; None is all.
        `first` marks envs in which a new stretch begins, though the module was acting there already. With `hold`, a
        step lasts until the module's next call in that env or the episode's end, and is paid the sum of the rewards.
        """
        if self.first is None or self.row is not None:
            raise UsageError("ctx.call works only in act, as a job or predict calls it.")
        if self._calls is None:
            self._calls = Calls()
            self._calls.begin_step(self)
        return self._calls.call(self, scope, obs, rows, first, hold)


class Agent(ParallelModule):
    """The module of a job that picks the actions."""

    delegates_to: ClassVar[tuple[str, ...]] = ()
    """The scopes, or patterns such as `expert_*`, that `act` may reach with `ctx.call`."""
    _has_memory = False  # a built-in agent's
    _wants_env_reward = False  # as a column that `annotate` leaves alone
    _trained_inputs: TrainedInputs | None = None  # of a loaded agent
    _mask_free_estimates: ClassVar[tuple[str, ...]] = ("q_values",)  # those that are true without a mask

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """Return `{"action": ..., **extra columns}` for `[envs, ...]` observations, leaving the module unchanged."""
        raise NotImplementedError(f"{type(self).__name__} must define act(obs, ctx).")

    def initial_carry(self) -> Nest:
        """One env's carry at the start of an episode, with no batch axis."""
        return None

    def greedy_action(self, obs: Nest, mask: Any = None) -> Nest:
        """The greedy actions as TensorFlow code, for export. Agents that cannot be exported leave it out."""
        raise NotImplementedError

    def greedy_step(self, obs: Nest, carry: Nest, mask: Any = None, reward: Any = None) -> tuple[Nest, Nest]:
        """The same for an agent with a carry: the greedy actions and the next carry. `reward` is the last step's."""
        raise NotImplementedError

    def recompute_columns(self, batch: Batch) -> dict[str, Any]:
        """Columns that `act` returned for `batch`, computed again as the update does. `parmod check` compares them."""
        return {}

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """Whichever of `values`, `q_values` and `probabilities` the agent has, for `[envs, ...]` observations."""
        return {}

    def predict(
        self,
        obs: Any,
        *,
        mask: Any = None,
        greedy: bool = True,
        ctx: Context | None = None,
        first: Any = None,
        reward: Any = None,
    ) -> Any:
        """The action for one of the env's own observations, ready for `env.step`, or the actions for a batch.

        An agent with a carry needs a `ctx`, whose `carry` goes in and is replaced by the next. Take a new `Context()`
        for each episode, or say with `first` which observations begin one. `reward` is that of the step before, for an
        agent that reads it. With `greedy=False` the agent explores as it did in training, and draws from `ctx.rng`.
        """
        is_kept = ctx is not None
        query, ctx = self._query(obs, mask, ctx, first, reward, needs_mask=True)
        ctx.greedy, ctx._is_query = greedy, True
        try:
            with _answered_by(self):
                action = take_step(self, query.obs, ctx)["action"]
            if not is_kept and ctx._calls and ctx._calls.carries:
                raise UsageError(f"{min(ctx._calls.carries)} has a carry. Pass ctx=, a new pm.Context() each episode.")
            return query.actions(action)
        finally:
            ctx.first = ctx.reward = None  # so that what the next call finds there is the caller's

    def values(self, obs: Any, *, mask: Any = None, ctx: Context | None = None, **step: Any) -> Any:
        """The discounted return that the agent expects from one observation, or from each of a batch.

        `step` is `predict`'s `first` and `reward`. `ctx` stays as it is, so call this before `predict`.
        """
        return self._estimated("values", obs, mask, ctx, **step)

    def q_values(self, obs: Any, *, mask: Any = None, ctx: Context | None = None, **step: Any) -> Any:
        """The same for each discrete action."""
        return self._estimated("q_values", obs, mask, ctx, **step)

    def probabilities(self, obs: Any, *, mask: Any = None, ctx: Context | None = None, **step: Any) -> Any:
        """How likely the policy is to take each discrete action, laid out like a flat mask."""
        return self._estimated("probabilities", obs, mask, ctx, **step)

    def _estimated(
        self, name: str, obs: Any, mask: Any, ctx: Context | None, *, first: Any = None, reward: Any = None
    ) -> Any:
        ctx = dataclasses.replace(ctx) if isinstance(ctx, Context) else ctx  # a copy, so that its carry stays
        query, ctx = self._query(obs, mask, ctx, first, reward, needs_mask=name not in self._mask_free_estimates)
        ctx.greedy, ctx._calls = True, copy.deepcopy(ctx._calls)
        if ctx._calls:
            ctx._calls.begin_step(ctx)
        with _answered_by(self):
            estimates = self.estimate(query.obs, ctx)
        if name not in estimates:
            others = f"only {' and '.join(estimates)}" if estimates else "and no other estimates"
            raise UsageError(f"{type(self).__name__} has no {name} on {query.spec.action_space}, {others}.")
        return query.numbers(estimates[name])

    def _query(
        self, obs: Any, mask: Any, given: Context | None, first: Any, reward: Any, *, needs_mask: bool
    ) -> tuple[Query, Context]:
        if not isinstance(given, Context | None):
            raise UsageError(f"ctx must be a pm.Context(), not a {type(given).__name__}.")
        origin, inputs = self._loaded_from, None if _answering.get() is self else self._trained_inputs
        spec = origin.spec if origin else self.spec  # an __init__ need not pass it on
        query = Query.of(spec, obs, mask, inputs.normalization(spec) if inputs else None)
        if needs_mask and inputs and inputs.has_masks and query.mask is None:
            raise UsageError(
                f"{type(self).__name__} was trained with action masks, and without one could pick a forbidden action. "
                "Pass mask=, with all ones where every action is allowed."
            )
        ctx, initial = given or Context(), self._carry_at_start()
        if initial is not None and given is None:
            raise UsageError(f"{type(self).__name__} has a carry. Pass ctx=, a new pm.Context() for each episode.")
        if initial is not None and ctx.carry is not None:
            query.check_carry(initial, ctx.carry)
        first, reward = ctx.first if first is None else first, ctx.reward if reward is None else reward
        reward = None if reward is None else query.one_each("reward", reward)
        is_new = ctx.carry is None and ctx._calls is None
        ctx.mask, ctx.first, ctx.reward = query.mask, query.starts(first) | is_new, reward
        if ctx.first.any():
            self._begin_episodes(ctx)
        if origin:
            ctx.env_steps, ctx.modules = origin.own_steps.get(self._scope, origin.env_steps), origin.helpers
            if ctx._calls is None and origin.own_steps and self.delegates_to:
                ctx._calls = Calls(own_steps=origin.own_steps)
        return query, ctx

    @property
    def _loaded_from(self) -> Any:
        """The trained job, which a copied or pickled agent leaves behind. What it says of the inputs stays."""
        return vars(self).get("_loaded_from")

    @_loaded_from.setter
    def _loaded_from(self, origin: Any) -> None:
        vars(self)["_loaded_from"] = origin
        self._trained_inputs = TrainedInputs(of_observations(origin.env_statistics), bool(origin.mask_size))

    def _input_facts(self) -> dict[str, np.ndarray]:
        if not (inputs := self._trained_inputs) or not (inputs.statistics or inputs.has_masks):
            return {}
        facts = {"statistics": inputs.statistics, "has_masks": inputs.has_masks}
        return {_INPUTS_KEY: np.frombuffer(archive.to_bytes(facts), np.uint8)}

    def _take_input_facts(self, params: dict[str, Any]) -> None:
        if _INPUTS_KEY in params:
            self._trained_inputs = TrainedInputs(**archive.from_bytes(params.pop(_INPUTS_KEY).tobytes()))

    def _act_in_full(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        return self.act(obs, ctx)

    def _carry_at_start(self) -> Nest:
        return self.initial_carry() if callable(self.initial_carry) else self.initial_carry

    def _exported_carry(self) -> Nest:
        """That of an episode's start, if an export is to have one."""
        return None if type(self).greedy_step is Agent.greedy_step else self._carry_at_start()

    def _begin_episodes(self, ctx: Context) -> None:
        """Where `ctx.first` says so."""
        ctx.carry = self._restarted_carry(ctx.carry, ctx.first)
        if ctx.reward is not None or ctx.first.all():
            ctx.reward = np.where(ctx.first, 0.0, 0.0 if ctx.reward is None else ctx.reward)

    def _restarted_carry(self, carry: Nest, first: np.ndarray) -> Nest:
        initial = self._carry_at_start()
        if initial is None:
            return carry

        def restart(start: Any, old: Any = None) -> np.ndarray:
            rows = np.repeat(np.asarray(start)[None], len(first), 0) if old is None else np.array(old)
            rows[first] = start
            return rows

        return map_nest(restart, initial, *([] if carry is None else [carry]))

"""Agent: the module that picks actions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from parmod.envs.normalization import of_observations
from parmod.graphs.adam import Adam, PackedAdam
from parmod.graphs.fast import fast
from parmod.modules import queries, scheduling
from parmod.modules.base import Batch, ParallelModule, RoundInfo
from parmod.modules.context import Context
from parmod.modules.memory import Memory, memory_for
from parmod.modules.networks import model_kwargs_setting
from parmod.modules.normalizer import NormalizationConfig, Normalizer, RunningMoments
from parmod.modules.optimizers import Optimizers
from parmod.modules.value_scale import RewardScale
from parmod.state import parts
from parmod.utils import archive, findings
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.schedules import InForce, Schedule
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

_INPUTS_KEY = "__trained_inputs__"
_RUN_ON_REPLICAS = {"act", "policy", "policy_noise", "random_action", "annotate", "reset_options"}


class _FeatureSize:
    """A property that a subclass may assign over."""

    def __get__(self, agent: Any, _owner: type | None = None) -> Any:
        return self if agent is None else agent._torso_size


class Agent(ParallelModule):
    """The module of a job that picks the actions. A subclass writes `policy` and `policy_noise`, or else `act`."""

    @dataclass(frozen=True)
    class Config:
        """An agent whose own Config inherits this one takes schedules and `freeze`."""

        model: str = setting("auto", "registered encoder for the observations")
        model_kwargs: dict[str, Any] = model_kwargs_setting()
        schedules: dict[str, Any] = setting({}, "for each setting, linear:END, cosine:END or STEP:VALUE,...")
        schedule_steps: int = setting(
            0, "env steps that linear and cosine take; 0 is the job's steps at its first start", low=0
        )
        freeze: tuple[str, ...] = setting((), "attribute paths that keep their weights, as in freeze=encoder")
        beta1: float = setting(0.9, "Adam's decay of the mean gradient", low=0, high=0.99999)
        beta2: float = setting(0.999, "Adam's decay of the squared gradient", low=0, high=0.99999)
        weight_decay: float = setting(0.0, "AdamW's decay of kernels, which a step shrinks by lr times this", low=0)

    delegates_to: ClassVar[tuple[str, ...]] = ()
    """The scopes, or patterns such as `expert_*`, that `act` may reach with `ctx.call`."""
    needs_dataset: ClassVar[bool] = False
    """Whether it learns only from recorded data."""
    maximises_return: ClassVar[bool] = False
    """Whether it is meant to outdo a dataset. Without an env, its checkpoints are then ranked by estimated return."""
    applies_penalty: ClassVar[bool] = False
    """Whether it learns from rewards less `info.penalty`, which a job with `constraints` needs."""
    penalty_gain: ClassVar[float] = 0.2
    """The multipliers' proportional gain. A policy gradient needs about 1, or its cost swings around the limit."""
    initial_only: ClassVar[tuple[str, ...]] = ()
    """Settings that only `__init__` reads, and that therefore take no schedule. Those of the bases count too."""
    main_optimizer: ClassVar[str] = "optimizer"
    """The attribute with the optimizer whose loss `extra_loss` joins, and which trains a subclass's variables."""
    target_networks: ClassVar[tuple[str, ...]] = ("q_target", "actor_target", "critic_target")
    """The attributes with copies of other networks, which no optimizer trains."""
    noise_is_per_row: ClassVar[bool] = False
    """Whether this very class's `policy_noise` treats all envs and steps alike. A rollout's is then drawn at once."""
    estimates_without_mask: tuple[str, ...] = ("q_values",)
    """Those of `estimate` that do not depend on the action mask."""
    normalizer: Any
    """With a `NormalizationConfig`: the `Normalizer` of observations, which every `Torso` applies."""
    value_scale: Any
    """With a `NormalizationConfig`: the `RewardScale` or `TargetScale` in whose units the critics learn."""
    feature_size = _FeatureSize()
    """The number of features that `extra_loss` gets for each row."""

    transient: ClassVar[tuple[str, ...]] = ("_parsed_schedules", "_is_on_job_steps", "_has_finished_building")
    transient += ("_agent_memory", "_agent_optimizers", "_torso_size", "_built_normalizers")
    _parsed_schedules: dict[str, Schedule] = {}
    _is_on_job_steps = _has_finished_building = False
    _agent_memory: Memory | None = None
    _agent_optimizers: Optimizers | None = None
    _torso_size = 0
    _value_scale_class: ClassVar[type] = RewardScale
    _built_normalizers: dict[str, Any] = {}  # by attribute
    _trained_inputs: queries.TrainedInputs | None = None  # of a loaded agent

    def __init__(self, scope: str, spec: Spec | None = None, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        if spec is not None and isinstance(self.config, Agent.Config):
            self._parsed_schedules = scheduling.parse(self)
            self._agent_memory = memory_for(self.config, spec.action)
            if self._agent_memory and self._overrides("initial_carry", Agent):
                name, kind = type(self).__name__, self._agent_memory.kind
                raise UsageError(f"{name} has a carry of its own, so it cannot take memory={kind}.")
            if isinstance(self.config, NormalizationConfig):
                self._build_normalizers()

    def _build_normalizers(self) -> None:
        is_built_in = self.config.model in ("auto", "grid")  # a user's model scales uint8 itself
        self.normalizer = Normalizer(self.spec.obs, self.config.normalize_obs, with_uint8=is_built_in)
        self.value_scale = self._value_scale_class(self.config.normalize_reward)
        self._built_normalizers = {"value_scale": self.value_scale}
        self._built_normalizers |= {"normalizer": self.normalizer} if self.config.normalize_obs else {}
        if self._agent_memory and self._measures_previous_reward:
            self.previous_reward_moments = self._agent_memory.reward_moments = RunningMoments()

    def _measure_inputs(self, batch: Batch) -> None:
        if self.config.normalize_obs:
            self.normalizer.update(batch["obs"])
        if self._measures_previous_reward:
            self.previous_reward_moments.update(batch["env_reward"])

    # Acting

    def policy(self, obs: Nest, noise: Any, mask: Any) -> dict[str, Any]:
        """`{"action": ..., **extra columns}` as TensorFlow code, from which acting and the export both derive.

        `noise` comes from `policy_noise`, and None asks for the greedy action. With the setting `memory`, `obs` is a
        history, which the agent's networks take as they take an observation.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(obs, ctx), or policy(obs, noise, mask).")

    def policy_noise(self, count: int, ctx: Context) -> Any:
        """What `policy` needs to explore in `count` envs, drawn from `ctx.rng`. With `ctx.greedy` it must not."""
        return None

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """Return `{"action": ..., **extra columns}` for `[envs, ...]` observations, leaving the module unchanged."""
        noise = self.policy_noise(len(obs if type(obs) is np.ndarray else leaves(obs)[0]), ctx)
        if (memory := self._agent_memory) is None:
            return self._policy_columns(obs, noise, ctx.mask)
        carry, reward = memory.inputs(obs, ctx)
        columns, ctx.carry = self._policy_columns_and_carry(obs, noise, ctx.mask, carry, reward)
        return memory.record(columns, carry, ctx)

    @fast
    def _policy_columns(self, obs: Nest, noise: Any, mask: Any) -> dict[str, Any]:
        return self.policy(obs, noise, mask)

    @fast
    def _policy_columns_and_carry(self, obs: Nest, noise: Any, mask: Any, carry: tf.Tensor, reward: Any) -> tuple:
        assert self._agent_memory
        history = self._agent_memory.history(obs, carry, reward)
        return self.policy(history, noise, mask), self._agent_memory.next_carry(history)

    @fast
    def _carry_after(self, obs: Nest, carry: tf.Tensor, reward: Any) -> tf.Tensor:
        assert self._agent_memory
        return self._agent_memory.next_carry(self._agent_memory.history(obs, carry, reward))

    def _policy_step(self, seen: Batch, first: tf.Tensor, noise: Any, carried: Batch) -> tuple[Batch, Batch]:
        """`act` as TensorFlow code, for `seen`'s `obs` and any `mask`. A memory has `carried` a carry and reward."""
        memory = self._agent_memory  # AutoGraph cannot convert a := here
        if memory is None:
            return {"first": first} | self.policy(seen["obs"], noise, seen.get("mask")), carried
        carry, reward = tf.where(first[:, None], 0.0, carried["carry"]), tf.where(first, 0.0, carried["reward"])
        history = memory.history(seen["obs"], carry, reward)
        columns = self.policy(history, noise, seen.get("mask")) | {"first": first, "carry": carry}
        columns |= {"previous_reward": reward} if memory.has_reward else {}
        return columns, carried | {"carry": memory.next_policy_carry(history, columns["action"])}

    def _act_and_remember(self, choose: Any, obs: Nest, ctx: Context) -> dict[str, Any]:
        """`choose(obs, ctx)`. The memory gets the action that it returns, whether or not that is the policy's."""
        if (memory := self._agent_memory) is None:
            return choose(obs, ctx)
        carry, reward = memory.inputs(obs, ctx)
        columns = choose(obs, ctx)
        if not (isinstance(columns, dict) and "action" in columns):
            return columns  # for the worker to refuse
        if ctx.carry is carry:  # no network ran
            ctx.carry = self._carry_after(obs, carry, reward)
        return memory.record(columns, carry, ctx)

    def _act_for_job(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """`act`, as a job calls it. A subclass's may change the policy's action, which is then recorded again."""
        if self._agent_memory is None or not self._overrides("act", Agent):
            return self.act(obs, ctx)
        return self._act_and_remember(self.act, obs, ctx)

    def initial_carry(self) -> Nest:
        """One env's carry, or hidden state, at the start of an episode, with no batch axis."""
        return None if self._agent_memory is None else self._agent_memory.initial_carry()

    def greedy_action(self, obs: Nest, mask: Any = None) -> Nest:
        """The greedy actions as TensorFlow code, for export. An agent with its own `act` writes this too."""
        return self.policy(obs, None, mask)["action"]

    def greedy_step(self, obs: Nest, carry: Nest, mask: Any = None, reward: Any = None) -> tuple[Nest, Nest]:
        """The same for an agent with a carry: the greedy actions and the next carry. `reward` is the last step's."""
        memory = self._agent_memory
        if memory is None:
            raise NotImplementedError
        history = memory.history(obs, tf.convert_to_tensor(carry), reward)
        with memory.lending(history):
            action = self.greedy_action(obs, mask)
        return action, memory.next_policy_carry(history, action)

    def recompute_columns(self, batch: Batch) -> dict[str, Any]:
        """Columns that `act` returned for `batch`, computed again as the update does. `parmod check` compares them."""
        return {} if self._agent_memory is None else self._agent_memory.recompute(batch, self.acting_columns)

    def acting_columns(self, batch: Batch) -> dict[str, tf.Tensor]:
        """With the setting `memory`: the extra columns of `policy` for a minibatch's actions, for that comparison."""
        return {}

    # Learning

    def new_optimizer(
        self, *networks: Any, clipped: bool = False, kind: type[Adam] = PackedAdam, **options: Any
    ) -> Adam:
        """Adam for these networks, by the settings `beta1`, `beta2`, `weight_decay` and, if `clipped`, `max_grad_norm`.

        An agent that builds its optimizers so, and steps them through a `pm.GradientStep`, takes `extra_loss`.
        """
        self._require_config(Agent)
        self._agent_optimizers = self._agent_optimizers or Optimizers(self)
        names = ("beta1", "beta2", "weight_decay", *["max_grad_norm"] * clipped)
        return self._agent_optimizers.add(
            kind, networks, {name: scheduling.follow(self, name) for name in names}, options
        )

    def extra_loss(self, batch: Batch, features: tf.Tensor) -> dict[str, tf.Tensor]:
        """Terms by name, whose means join the loss and are logged. This is TensorFlow code, which is traced once.

        `batch` is a minibatch with every column, and `features` is the encoder's output for its `obs`.
        """
        return {}

    def features_of(self, obs: Nest) -> tf.Tensor:
        """The features of other observations, from the same encoder."""
        raise NotImplementedError(f"{type(self).__name__} must define features_of(obs).")

    # Questions to a trained agent

    def estimates(self, obs: Nest, mask: Any) -> dict[str, tf.Tensor]:
        """Whichever of `values`, `q_values` and `probabilities` the agent has, as TensorFlow code."""
        return {}

    def action_values(self, obs: Nest, action: tf.Tensor) -> tf.Tensor | None:
        """The critic's value of each row's Box action, as TensorFlow code, if the agent has such a critic."""
        return None

    def estimate(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        """The same in NumPy, for `[envs, ...]` observations. A forbidden action has the Q-value -inf."""
        if not self._overrides("estimates", Agent):
            return {}
        found = self._run_estimates(obs, ctx.mask, *self._agent_memory.inputs(obs, ctx) if self._agent_memory else ())
        if "q_values" in found and ctx.mask is not None:
            found["q_values"] = np.where(ctx.mask, found["q_values"], -np.inf)
        return found

    @fast
    def _run_estimates(self, obs: Nest, mask: Any, *memory_inputs: Any) -> dict[str, tf.Tensor]:
        found = self.estimates(self._agent_memory.history(obs, *memory_inputs) if self._agent_memory else obs, mask)
        scaled = ("values", "q_values") if self._is_normalized else ()
        return found | {name: self.value_scale.to_env(found[name]) for name in scaled if name in found}

    @fast
    def _run_action_values(self, obs: Nest, action: tf.Tensor, *memory_inputs: Any) -> tf.Tensor:
        history = self._agent_memory.history(obs, *memory_inputs) if self._agent_memory else obs
        values = self.action_values(history, action)
        if values is None:
            raise UsageError(f"{type(self).__name__} has no critic of actions, so it has no q_values.")
        return self.value_scale.to_env(values) if self._is_normalized else values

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
        return queries.predict(self, obs, mask, ctx, first, reward, greedy=greedy)

    def values(self, obs: Any, *, mask: Any = None, ctx: Context | None = None, **step: Any) -> Any:
        """The discounted return that the agent expects from one observation, or from each of a batch.

        `step` is `predict`'s `first` and `reward`. `ctx` stays as it is, so call this before `predict`.
        """
        return queries.estimate(self, "values", obs, mask, ctx, **step)

    def q_values(
        self, obs: Any, action: Any = None, *, mask: Any = None, ctx: Context | None = None, **step: Any
    ) -> Any:
        """The same for each discrete action, or for the given `action` of the env's, which a Box needs.

        A batch of observations takes as many actions, and one observation takes one action or a batch.
        """
        if action is None:
            return queries.estimate(self, "q_values", obs, mask, ctx, **step)
        return queries.action_values(self, obs, action, mask, ctx, **step)

    def probabilities(self, obs: Any, *, mask: Any = None, ctx: Context | None = None, **step: Any) -> Any:
        """How likely the policy is to take each discrete action, laid out like a flat mask."""
        return queries.estimate(self, "probabilities", obs, mask, ctx, **step)

    # What the runtime asks of every agent

    @property
    def _is_normalized(self) -> bool:
        """Whether it has a `normalizer` and a `value_scale`."""
        return isinstance(getattr(self, "config", None), NormalizationConfig)

    @property
    def _measures_previous_reward(self) -> bool:
        return self._is_normalized and self._wants_env_reward and self.config.normalize_reward

    @property
    def _has_memory(self) -> bool:
        return self._agent_memory is not None

    @property
    def _wants_env_reward(self) -> bool:
        return self._agent_memory is not None and self._agent_memory.has_reward

    @property
    def _has_extra_loss(self) -> bool:
        return self._agent_optimizers is not None and self._overrides("extra_loss", Agent)

    def _with_q_in_env_units(self, metrics: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        is_scaled = self._is_normalized and "q" in metrics
        return metrics | {"q": self.value_scale.to_env(metrics["q"])} if is_scaled else metrics

    def _require_config(self, base: Any) -> None:
        if not isinstance(getattr(self, "config", None), base.Config):
            raise UsageError(
                f"{type(self).__name__}.Config must inherit the Config of its base class, and __init__ must pass spec "
                "and config on to super().__init__."
            )

    def _finish_building(self) -> None:
        if self._has_finished_building:
            return
        self._has_finished_building = True
        for name, built in self._built_normalizers.items():
            if getattr(self, name) is not built:
                findings.refuse("state", f"{type(self).__name__} has replaced parmod's self.{name}. Rename yours.")
        if self._agent_optimizers:
            self._agent_optimizers.adopt_added_variables()
        if self._agent_memory:
            self._agent_memory.refuse_trained_twins(self)
        if isinstance(config := getattr(self, "config", None), Agent.Config) and config.freeze:
            parts.freeze(self, [config.freeze] if isinstance(config.freeze, str) else config.freeze)
        self._reach_step(0)

    def _reach_step(self, env_steps: int) -> None:
        if self._parsed_schedules:
            self.config = scheduling.config_at(self, env_steps)

    def _set_by_schedules(self) -> Collection[str]:
        return scheduling.settings_in_charge(self)

    def _begin_round(self, env_steps: int) -> None:
        self._is_on_job_steps = True
        self._finish_building()
        self._reach_step(env_steps)
        if self._agent_optimizers:
            self._agent_optimizers.begin_round()

    def _follow_schedules_outside_a_job(self, info: RoundInfo) -> None:
        """Where no job begins its rounds, as for an agent inside another, it goes by the steps of its batches."""
        if not self._is_on_job_steps:
            self._finish_building()
            self._reach_step(info.env_steps)

    def _round_report(self) -> dict[str, float]:
        if self._agent_optimizers:
            self._agent_optimizers.end_round()
        return {name: InForce(getattr(self.config, name)) for name in self._parsed_schedules}

    def _needed_by_replicas(self) -> tuple[str, ...] | None:
        """`replica_scopes` does not hold for a subclass that changes what replicas run, which may read anything."""
        for members in map(vars, (self, *type(self).__mro__)):
            if "replica_scopes" in members:
                break
            if members is not vars(self) and members.keys() & _RUN_ON_REPLICAS:
                return None
        return self._declared_for_replicas()

    def _declared_for_replicas(self) -> tuple[str, ...] | None:
        if not self.replica_scopes:
            return self.replica_scopes
        statistics = ["normalizer"] if self._is_normalized else []
        statistics += ["previous_reward_moments"] if self._measures_previous_reward else []
        return (*statistics, *self.replica_scopes, *(self._agent_memory.paths_in(self) if self._agent_memory else ()))

    def _carry_at_start(self) -> Nest:
        return self.initial_carry() if callable(self.initial_carry) else self.initial_carry

    def _exported_carry(self) -> Nest:
        """That of an episode's start, if an export is to have one."""
        if self._agent_memory:
            return self._agent_memory.initial_policy_carry()
        return self._carry_at_start() if self._overrides("greedy_step", Agent) else None

    def _with_carry(self, batch: Batch, previous: Batch | None) -> Batch:
        if memory := self._agent_memory:
            assert previous
            return batch | memory.columns_for_recorded(batch["first"], previous)
        if "carry" in batch or (initial := self._carry_at_start()) is None:
            return batch
        shape = batch["reward"].shape
        return batch | {"carry": map_nest(lambda start: np.full((*shape, *np.shape(start)), start), initial)}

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

    @property
    def _loaded_from(self) -> Any:
        """The trained job, which a copied or pickled agent leaves behind. What it says of the inputs stays."""
        return vars(self).get("_loaded_from")

    @_loaded_from.setter
    def _loaded_from(self, origin: Any) -> None:
        vars(self)["_loaded_from"] = origin
        self._trained_inputs = queries.TrainedInputs(of_observations(origin.env_statistics), bool(origin.mask_size))

    def _input_facts(self) -> dict[str, np.ndarray]:
        if not (inputs := self._trained_inputs) or not (inputs.statistics or inputs.has_masks):
            return {}
        facts = {"statistics": inputs.statistics, "has_masks": inputs.has_masks}
        return {_INPUTS_KEY: np.frombuffer(archive.to_bytes(facts), np.uint8)}

    def _take_input_facts(self, params: dict[str, Any]) -> None:
        if _INPUTS_KEY in params:
            self._trained_inputs = queries.TrainedInputs(**archive.from_bytes(params.pop(_INPUTS_KEY).tobytes()))

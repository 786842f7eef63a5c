"""The rollout worker: a shard of a job's envs, its RNG, and replicas of the modules."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from parmod.envs import shared_instances
from parmod.envs.group import COLUMNS, EnvGroup, Reading, attributes_in
from parmod.envs.masks import LATE_MASK_ADVICE
from parmod.envs.multi_agent.joint_vector_env import is_batched
from parmod.envs.multi_agent.team_group import TeamGroup, VectorTeamGroup
from parmod.envs.tensor.dynamics import Dynamics
from parmod.envs.tensor.group import TensorEnvGroup, dynamics_for
from parmod.envs.tensor.single import SingleEnv
from parmod.envs.vector.constructors import build_in_reach
from parmod.envs.vector.group import VectorEnvGroup
from parmod.graphs.fast import in_rollout
from parmod.modules.base import Batch
from parmod.modules.calls import Steps, due_and_later, join_by_scope
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.compiled_rollout import CompiledRollout
from parmod.runtime.workers.fused_round import FusedRound, obstacle_to_fusing
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.team_replicas import replicas_for
from parmod.utils import nest, wrappers
from parmod.utils.context import job_context
from parmod.utils.errors import EnvError, NonFiniteError, UsageError
from parmod.utils.seeding import GlobalStream, derive_seed
from parmod.utils.stopwatch import Seconds, Stopwatch


class Rollout(NamedTuple):
    """`batch` is `[time, envs, ...]`. `episodes` holds what `split_episode` reads, for each that ended in it."""

    batch: Batch
    episodes: list[tuple]
    weights_version: int
    by_scope: dict[str, Any] | None = None  # the steps of policies and called modules, or a dataset's for each module


def join_rollouts(rollouts: list[Rollout]) -> Rollout:
    """Joins the workers' rollouts along the env axis, in order."""
    if len({"next_mask" in rollout.batch for rollout in rollouts}) > 1:
        raise EnvError(f"Only some of the workers' envs began with an action mask: {LATE_MASK_ADVICE}")
    width = rollouts[0].batch["reward"].shape[1]
    episodes = [
        (index * width + env, *rest) for index, rollout in enumerate(rollouts) for env, *rest in rollout.episodes
    ]
    version = min(rollout.weights_version for rollout in rollouts)
    calls = join_by_scope(
        (scope, steps | {"env": index * width + steps["env"]})
        for index, rollout in enumerate(rollouts)
        for scope, steps in (rollout.by_scope or {}).items()
    )
    return Rollout(nest.concatenate([rollout.batch for rollout in rollouts], 1), episodes, version, calls)


def env_attributes_in(collector_state: dict[str, Any]) -> list[list]:
    """The saved attributes of each worker's envs, from the state of a collector of either mode."""
    of_workers = [attributes_in(worker["envs"]) for worker in collector_state["workers"]]
    return of_workers or [collector_state["env_attributes"]]


def _vector_env(resolved: ResolvedJob, count: int, env_kwargs: dict[str, Any], seed: int) -> Any:
    make = functools.partial(resolved.make_env.vector, count, seed, **env_kwargs)
    config = resolved.config
    env = build_in_reach(make, needs_scores=config.returns == "task") if resolved.is_strict else make()
    if getattr(env, "num_envs", count) != count:
        raise UsageError(f"{resolved.env_name} built {env.num_envs} envs, but was given num_envs={count}.")
    return env


def make_group(
    resolved: ResolvedJob,
    count: int,
    stream: tuple,
    max_log: int = 0,
    use: str = "evaluation",
    dynamics: Dynamics | None = None,
    /,
    **env_kwargs: Any,
) -> EnvGroup:
    """`dynamics` are those of an earlier group of the same TensorEnv, which is then not traced again."""
    config, for_training = resolved.config, use == "training"
    reading = Reading(
        resolved.env_name, resolved.flags.action_masks, config.returns, config.log_info, resolved.is_strict, use
    )._replace(cost_keys=tuple(config.constraints) * for_training)
    info_keys = config.info_keys * for_training
    if clashes := [key for key in info_keys if key in COLUMNS]:
        raise UsageError(f"info_keys names {clashes[0]!r}, which is a column already. Rename it in the env's info.")
    group: EnvGroup
    roster, build = resolved.spec._roster, functools.partial(_vector_env, resolved, count, env_kwargs)
    with_state = use == "recording" or (for_training and resolved.has_central_critic)
    envs = [build(derive_seed(*stream, "building"))] if config.vector else []
    if envs and (not roster or is_batched(envs[0])):
        parts = envs[0], stream, max_log, info_keys, reading, build if resolved.make_env.takes_seed else None
        with contextlib.ExitStack() as on_refusal:
            on_refusal.callback(envs[0].close)
            group = (
                VectorTeamGroup(roster, *parts, with_state=with_state)
                if roster
                else VectorEnvGroup(resolved.spec, *parts)
            )
            on_refusal.pop_all()
    elif roster:
        make = functools.partial(build, 0) if config.vector else functools.partial(resolved.make_env, **env_kwargs)
        envs += [make() for _ in range(count - len(envs))]
        group = TeamGroup(roster, envs, stream, max_log, info_keys, reading, with_state=with_state)
    elif isinstance(first := resolved.make_env(**env_kwargs), SingleEnv):
        envs, dynamics = [], dynamics or dynamics_for(first.tensor_env, count, info_keys, reading)
        group = TensorEnvGroup(resolved.spec, dynamics, stream, info_keys, reading)
    else:
        envs = [first, *(resolved.make_env(**env_kwargs) for _ in range(count - 1))]
        group = EnvGroup(resolved.spec, envs, stream, max_log, info_keys, reading=reading)
    plays_others = bool(config.eval_every or config.constraints)
    shared_instances.claim(group, envs, resolved.env_name, needs_more=for_training and plays_others)
    return group


class Worker:
    def __init__(self, resolved: ResolvedJob, index: int, learners: Any = None) -> None:
        """`learners` is the LearnerGroup that it lives with, so that it may fuse its rollouts with their updates."""
        self._resolved, self._index = resolved, index
        config = resolved.config
        self._stream = GlobalStream(0)
        self._replicas = replicas_for(resolved, self._stream, for_training=True)
        self._replicas.seed(config.seed, "replica", index)
        self._replicas.first_env = index * config.envs_per_worker if config.mode == "lockstep" else 0
        self._stream.seed(derive_seed(config.seed, "worker globals", index))
        rng = np.random.default_rng(derive_seed(config.seed, "acting", index))
        self._ctx = self._replicas.new_context(rng, greedy=False)
        max_log = config.max_replay_steps if config.replay_envs else 0
        with self._stream, job_context(resolved.jobdir):
            stream = config.seed, "env", index
            self._envs = make_group(resolved, config.envs_per_worker, stream, max_log, "training")
        self._stopwatch = Stopwatch()
        self._compiled: CompiledRollout | None = None
        if isinstance(self._envs, TensorEnvGroup):
            parts, obstacle = (
                (self._replicas, self._envs, resolved),
                obstacle_to_fusing(resolved, self._replicas, learners),
            )
            self._compiled = CompiledRollout(*parts, obstacle) if obstacle else FusedRound(*parts, learners)
        elif any(isinstance(wrappers.core(tracked.env), SingleEnv) for tracked in self._envs.envs):
            self._envs.reader.tell("is stepped from Python", "it has Gymnasium wrappers, so each env runs on its own.")
        self._later_calls: dict[str, Steps] = {}  # in the steps that a vector env holds for its next batch
        self._predecessors: list | None = []  # the attributes of the envs that its own replace, until it has begun

    def collect(self, weights: Weights, weights_version: int, env_steps: int) -> Rollout:
        """Step every env `rollout_steps` times. `env_steps` is the job's count before this rollout."""
        steps: list[Batch] = []
        ctx = self._ctx
        with self._stopwatch.timing("all"), self._stream, job_context(self._resolved.jobdir):
            if self._predecessors is not None and env_steps:
                self._envs.begin_anew(env_steps, self._predecessors)
            self._predecessors = None
            if ctx._calls:
                ctx._calls.start_recording()
            try:
                batch = self._roll_out(weights, weights_version, env_steps, steps)
            except Exception as error:
                # A NaN from the env is the likelier cause of whatever went wrong after it.
                with contextlib.suppress(KeyError, ValueError):  # or else the steps themselves do not stack
                    self._check_finite(nest.stack(steps or [{"obs": self._envs.obs}]), env_steps)
                if isinstance(error, NonFiniteError):
                    culprit = "" if self._resolved.team else f"{self._resolved.acting_scope}: "
                    raise NonFiniteError(f"{culprit}{error} at step {ctx.env_steps}.") from None
                raise
            self._check_finite(batch, env_steps)
            self._envs.check(batch)
            batch = self._replicas.annotate(batch)
        self._check_shapes(batch)
        calls = ctx._calls.take_recorded() if ctx._calls else {}
        if (times := self._envs.times_in_batch) is not None:
            calls, self._later_calls = due_and_later(self._later_calls, calls, times, len(batch["reward"]))
        return Rollout(batch, self._envs.take_finished(), weights_version, calls)

    def _roll_out(self, weights: Weights, rounds: int, env_steps: int, steps: list[Batch]) -> Batch:
        ctx, num_envs, compiled = self._ctx, self._resolved.spec.num_envs, self._compiled
        needs_weights = compiled is None or compiled.needs_replica or bool(ctx.modules)
        if needs_weights:
            self._replicas.load(weights)
        if compiled:
            with self._stopwatch.timing("update" if compiled.is_fused else "envs"):
                if batch := compiled.run(ctx, rounds, env_steps, steps):
                    return batch
        if not needs_weights:
            self._replicas.load(weights)

        def step(time: int) -> Batch:
            ctx.env_steps = env_steps + time * num_envs
            return self._replicas.step(self._envs, ctx)

        with in_rollout():
            return self._envs.roll_out(step, self._resolved.config.rollout_steps, steps)

    def seconds_spent(self) -> Seconds:
        """A compiled rollout counts as the envs', and a fused round as an update."""
        seconds = self._stopwatch.seconds
        parts = {"envs": seconds["envs"] + self._replicas.env_seconds, "update": seconds["update"]}
        return parts | {"acting": seconds["all"] - sum(parts.values())}

    def _check_finite(self, batch: Batch, env_steps: int) -> None:
        names = "next_obs", "reward", "obs", *("next_state", "state") * bool(self._resolved.team)
        columns = {name: batch[name] for name in names if name in batch}
        for name, array in nest.named_leaves(columns):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                time, env = np.argwhere(~np.isfinite(array))[0][:2]
                step = env_steps + time * self._resolved.spec.num_envs
                is_reward = name == "reward" or (self._resolved.team and name == "next_obs/reward")
                what = "reward" if is_reward else "state" if "state" in name.partition("/")[0] else "observation"
                raise NonFiniteError(
                    f"{self._resolved.env_name} (worker {self._index}, env {env}) returned a NaN or infinite "
                    f"{what} at step {step}."
                )

    def _check_shapes(self, batch: Batch) -> None:
        shape = self._resolved.config.rollout_steps, self._resolved.config.envs_per_worker
        for name, array in nest.named_leaves(batch):
            if array.shape[:2] != shape or array.dtype.hasobject:
                raise UsageError(
                    f"The column {name!r} must be numbers shaped [time, envs, ...] = {shape}, not {array.dtype} "
                    f"{array.shape}. act() returns one row for each env."
                )

    def env_statistics(self) -> list:
        return self._envs.statistics()

    def set_env_statistics(self, statistics: list) -> None:
        self._envs.set_statistics(statistics)

    def env_attributes(self) -> list:
        return self._envs.attributes()

    def succeed(self, attributes: list) -> None:
        """In place of `set_state`: its envs will go on from those of an earlier worker."""
        self._predecessors = attributes

    def get_state(self) -> dict[str, Any]:
        return {
            "rng": self._ctx.rng.bit_generator.state,
            "carry": None if self._ctx.carry is None else nest.map_nest(np.asarray, self._ctx.carry),
            "reward": self._ctx.reward,
            "calls": self._ctx._calls and self._ctx._calls.get_state(),
            "later_calls": self._later_calls,
            "replica_rngs": {name: rng.bit_generator.state for name, rng in self._replicas.generators().items()},
            "globals": self._stream.get_state(),
            "envs": self._envs.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> tuple[np.ndarray, list[str]]:
        """Returns which episodes had to be cut, and the reasons that any envs could not be restored."""
        with self._stream, job_context(self._resolved.jobdir):
            outcome = self._envs.set_state(state["envs"])
        self._predecessors, self._later_calls = None, state["later_calls"]
        self._stream.set_state(state["globals"])
        self._ctx.rng.bit_generator.state = state["rng"]
        generators = self._replicas.generators()
        for name, rng_state in state["replica_rngs"].items():
            generators[name].bit_generator.state = rng_state
        self._ctx.carry = None if state["carry"] is None else nest.map_nest(np.array, state["carry"])
        self._ctx.reward = np.zeros(self._envs.count) if state["reward"] is None else np.array(state["reward"])
        if self._ctx._calls and state["calls"]:
            self._ctx._calls.set_state(state["calls"])
        return outcome

    def close(self) -> None:
        self._envs.close()

"""Runs a module in a stand-in job, and says in plain words what is wrong with it."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from parmod.agents.sac import SAC
from parmod.envs.attributes import Doubt
from parmod.graphs.fast import Fast
from parmod.modules.agent import Context
from parmod.runtime.config.job_config import ENV_SETTINGS
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec, ModuleRecipe, module
from parmod.runtime.loop.session import Session, StartOptions
from parmod.runtime.loop.trainer import Trainer
from parmod.state.leaves import Kind, VariableLeaf
from parmod.state.walker import StateTree, transient_names
from parmod.testing.carries import check_actor, check_greedy_step, check_learner, check_training, columns_replayed
from parmod.testing.constants import frozen_values, tf_functions
from parmod.testing.probes import PROBES, ProbeEnv
from parmod.testing.stand_in import stand_in
from parmod.utils import archive, caller, nest
from parmod.utils.errors import StateError, UsageError
from parmod.utils.findings import Finding, collected
from parmod.utils.seeding import GlobalStream
from parmod.utils.temporary import scratch_prefix

Result = TypeVar("Result")
_ROUNDS = 4
_PROBE_STEPS, _PROBE_STREAK = 30_000, 10


@contextlib.contextmanager
def _running(job: JobSpec, folder: Path) -> Iterator[Trainer]:
    session = Session(
        job.with_settings(jobdir=folder, steps=10**12, placement="inline", mode="lockstep"), StartOptions()
    )
    try:
        session.open()
        assert session.trainer is not None
        yield session.trainer
    finally:
        session.close()


def _advance(trainer: Trainer, rounds: int) -> Any:
    return [trainer.advance() for _ in range(rounds)][-1]


def _learner(trainer: Trainer, scope: str) -> Any:
    return trainer.hosts.learners[scope].target.learners[scope].module  # type: ignore[attr-defined]


def _worker(trainer: Trainer) -> Any:
    return trainer.hosts.workers[0].target  # type: ignore[attr-defined]


def _replicas(trainer: Trainer) -> Any:
    return _worker(trainer)._replicas


def _copies(trainer: Trainer, scope: str) -> tuple[Any, Any]:
    return _learner(trainer, scope), _replicas(trainer).modules[scope]


def _digests(subject: Any) -> dict[str, str]:
    return {path: archive.digest(leaf.get()) for path, leaf in StateTree(subject).leaves.items()}


def _differing(first: dict[str, str], second: dict[str, str]) -> str:
    names = dict.fromkeys(path.partition("/")[0] for path in first | second if first.get(path) != second.get(path))
    return ", ".join(names)


def _trace_counts(trainer: Trainer, scope: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for copy in _copies(trainer, scope):
        for traced in StateTree(copy).traced:
            counts[traced.name] = counts.get(traced.name, 0) + len(traced.traces)
        for name, function in tf_functions(copy).items():
            counts[name] = counts.get(name, 0) + function.experimental_get_tracing_count()
    return counts


def _act(agent: Any, obs: nest.Nest, mask: Any, others: Any, *, greedy: bool) -> dict[str, Any]:
    count = len(nest.leaves(obs)[0])
    ctx = Context(np.random.default_rng(0), greedy, 10**9, np.ones(count, bool), mask, others)
    agent._begin_episodes(ctx)
    with GlobalStream(0):
        return nest.map_nest(np.array, agent.act(obs, ctx))


def _annotations(annotator: Any, batch: dict[str, Any]) -> Any:
    if not annotator._overrides("annotate"):
        return {}
    state = annotator.rng.bit_generator.state
    annotator.rng.bit_generator.state = type(annotator.rng.bit_generator)(0).state
    with GlobalStream(0):
        columns = nest.map_nest(np.array, dict(annotator.annotate(nest.read_only(batch)) or {}))
    annotator.rng.bit_generator.state = state
    return columns


def _are_close(first: nest.Nest, second: nest.Nest) -> bool:
    pairs = zip(nest.leaves(first), nest.leaves(second), strict=True)
    return all(np.allclose(ours, theirs, atol=1e-5, equal_nan=True) for ours, theirs in pairs)


def _check_acting(trainer: Trainer, scope: str, batch: dict[str, Any]) -> Iterator[Finding]:
    replicas, learner = _replicas(trainer), _learner(trainer, scope)
    replica, obs = replicas.modules[scope], nest.map_nest(lambda column: column[-1], batch["obs"])
    mask, others = batch["mask"][-1] if "mask" in batch else None, replicas.new_context(None, greedy=False).modules
    replicas.load(trainer.hosts.call_learners("weights"))
    before = _digests(replica)
    acted = [_act(replicas.agent, obs, mask, others, greedy=greedy) for greedy in (False, True)]
    rng_state = replica.rng.bit_generator.state  # the hooks may draw from it
    replicas.annotate(batch)
    replicas._reset_options(replicas.new_context(np.random.default_rng(0), greedy=False))
    replica.rng.bit_generator.state = rng_state
    if changed := _differing(before, _digests(replica)):
        advice = "Acting must leave the module unchanged: draw noise from ctx.rng, and keep per-env state in ctx.carry."
        yield Finding("act", f"act() or a hook changes {changed}. {advice}")
    else:
        is_agent = replica is replicas.agent
        acts_alike = not is_agent or _are_close(
            acted, [_act(learner, obs, mask, others, greedy=g) for g in (False, True)]
        )
        if not (acts_alike and _are_close(_annotations(replica, batch), _annotations(learner, batch))):
            held = _digests(learner) | {"rng": before["rng"]}  # each replica has its own, and act() did not draw
            missing = _differing(before, held) or "nothing that the walker finds"
            hidden = ", ".join(sorted(transient_names(type(learner)))) or "nothing"
            advice = f"It does not receive {missing} (see replica_scopes), and {hidden} is marked transient."
            verb = "annotates" if acts_alike else "acts"
            yield Finding("replica", f"A worker's replica {verb} unlike the learner. {advice}")

    tree = StateTree(replica)
    fast = [traced for traced in tree.traced if isinstance(traced, Fast)]
    has_variables = any(isinstance(leaf, VariableLeaf) for leaf in tree.select(Kind.WEIGHT).values())
    if replica is replicas.agent and has_variables and not fast:
        yield Finding(
            "speed", "act() calls no method marked @pm.fast, so its networks run many times slower than they could."
        )


def _unstepped_optimizers(learner: Any) -> Iterator[Finding]:
    """Beside an `extra_loss`, one may think that parmod steps them."""
    for path, optimizer in StateTree(learner).optimizers.items():
        is_added = getattr(learner, "_has_called_extra_loss", False) and optimizer not in learner._built_in_optimizers
        if is_added and not optimizer.iterations.numpy():
            advice = "Step it in train(), or take it out, and the agent's own will train its variables."
            yield Finding("untrained", f"{path} took no step in {2 * _ROUNDS} rounds. {advice}")


def _check_carry(trainer: Trainer, batch: dict[str, Any]) -> Iterator[Finding]:
    """It moves the envs on, so it comes last."""
    replicas, worker = _replicas(trainer), _worker(trainer)
    others = replicas.new_context(None, greedy=False).modules
    yield from check_actor(replicas.agent, batch, others)
    yield from check_greedy_step(replicas.agent, batch, others)
    weights, config = trainer.hosts.call_learners("weights"), trainer.resolved.config

    def roll_out() -> dict[str, Any]:
        return worker.collect(weights, 0, trainer.progress.env_steps).batch

    surplus = getattr(worker._envs, "_surplus", None)  # a vector env's waiting steps are from older weights
    for _ in range(0, surplus.counts(worker._envs.count).max() if surplus else 0, config.rollout_steps):
        roll_out()
    tolerance = 1e-4 if config.precision == "float32" else 5e-2
    with trainer.resolved.arithmetic():
        yield from check_learner(_learner(trainer, "agent"), roll_out, tolerance)


def _weights(subject: Any) -> list[str]:
    leaves = StateTree(subject).select(Kind.WEIGHT).values()
    return [archive.digest(leaf.get()) for leaf in leaves if isinstance(leaf, VariableLeaf)]


def _trains_alike(job: JobSpec, start: Path, usual_weights: list[str], change: Callable) -> bool:
    """Whether the job in `start` reaches the same weights when its agent's batches go through `change`."""
    with _running(job, shutil.copytree(start, Path(tempfile.mkdtemp(dir=start.parent), "job"))) as trainer:
        agent = _learner(trainer, "agent")
        store = agent.store_transitions
        agent.store_transitions = lambda batch, info: store(change(batch), info)
        _advance(trainer, _ROUNDS)
        return _weights(agent) == usual_weights


def _check_job(job: JobSpec, scope: str, scratch: Path, reported: list[Finding]) -> Iterator[Finding]:
    """`reported` fills with what the module's job warns of."""
    with _running(job, scratch / "unbroken") as trainer:
        _advance(trainer, _ROUNDS)
        trainer.checkpoint()
        shutil.copytree(scratch / "unbroken", scratch / "resumed")
        traces = _trace_counts(trainer, scope)
        early_weights, batch = _weights(_learner(trainer, scope)), _advance(trainer, _ROUNDS).batch
        digest, state = trainer.checkpoint().manifest["digest"], _digests(_learner(trainer, scope))
        for name, count in _trace_counts(trainer, scope).items():
            if count > traces.get(name, 0) + 1:  # one more may be a first call that came late
                advice = (
                    "Keep its arguments' shapes fixed. Pass numbers to a tf.function as tensors, or use @pm.compiled."
                )
                yield Finding("retracing", f"{name} was traced {count} times in {2 * _ROUNDS} rounds. {advice}")
        findings = list(_check_acting(trainer, scope, batch))
        findings += _unstepped_optimizers(_learner(trainer, scope))
        if not any(found.check == "constant" for found in reported):
            findings += dict.fromkeys(found for copy in _copies(trainer, scope) for found in frozen_values(copy))
        weights, needed = _weights(_learner(trainer, scope)), None
        if scope == "agent" and not any(found.check in ("act", "replica") for found in findings):
            findings += _check_carry(trainer, batch)
            needed = columns_replayed(_learner(trainer, scope), batch)
    if needed is not None and weights != early_weights and not any(found.check == "carry" for found in findings):
        yield from check_training(needed, batch, functools.partial(_trains_alike, job, scratch / "resumed", weights))
    # Each trace freezes a value of its own, which is why replicas and resumed jobs then differ.
    is_frozen = any(found.check == "constant" for found in [*reported, *findings])
    yield from (found for found in findings if not (is_frozen and found.check == "replica"))
    is_explained = is_frozen or any(found.check == "act" for found in findings)
    with _running(job, scratch / "resumed") as trainer:
        if trainer.env_failures:
            advice = "Draw all its randomness from self.np_random, or give it get_state() and set_state(state)."
            reason = trainer.env_failures[0]
            if isinstance(reason, Doubt):
                reason, advice = f"it did not get back {reason}", "Save that in get_state(), or name it in `transient`."
            yield Finding("env", f"{trainer.resolved.env_name} cannot be restored: {reason}. {advice}")
            return
        _advance(trainer, _ROUNDS)
        if trainer.checkpoint().manifest["digest"] != digest and not is_explained:
            learner = _learner(trainer, scope)
            suspects = "".join(f"the transient {name}, " for name in sorted(transient_names(type(learner))))
            differing = _differing(state, _digests(learner)) or "the buffer"
            advice = f"Look at {suspects}global or class variables, get_state(), and tf.random's stateful ops."
            yield Finding(
                "state", f"A checkpoint misses some state: after a resume, {differing} came out differently. {advice}"
            )


def _check_probes(job: JobSpec, folder: Path) -> Iterator[Finding]:
    obs, answers = ProbeEnv.observe(np.arange(len(PROBES))), np.array([probe.answer for probe in PROBES])
    streaks = np.zeros(len(PROBES), int)
    with _running(job, folder) as trainer:
        for tracked in _worker(trainer)._envs.envs:
            tracked.env.unwrapped.spares_some = _learner(trainer, "agent")._carry_at_start() is not None
        while streaks.min() < _PROBE_STREAK and trainer.progress.env_steps < _PROBE_STEPS:
            trainer.advance()
            action = _act(_learner(trainer, "agent"), obs, None, {}, greedy=True)["action"]
            streaks = (streaks + 1) * ((action.reshape(len(PROBES)) > 0) == answers)
    # Each probe builds on those before it, so only the first failure says anything.
    for probe in [probe for probe, streak in zip(PROBES, streaks, strict=True) if streak < _PROBE_STREAK][:1]:
        yield Finding(
            "probe",
            f'The probe "{probe.task}" was not learned in {_PROBE_STEPS:,} steps. Look for {probe.likely_cause}.',
        )


def _on_a_probe_env(attempt: Callable[[Any, Path], Result], scratch: Path, *, box_first: bool) -> Result | Exception:
    """What `attempt` gives for the first kind that the module takes, or else the reason that it takes neither."""
    refusals = []
    for continuous in (box_first, not box_first):
        try:
            return attempt(functools.partial(ProbeEnv, continuous), scratch / f"continuous-{continuous}")
        except StateError:
            raise
        except Exception as error:  # a user's agent may refuse a space in any way
            refusals.append(error)
    return next((error for error in refusals if not isinstance(error, UsageError)), refusals[0])


def check(subject: Any, env: Any = None, *, probes: bool = True, **settings: Any) -> list[Finding]:
    """What is wrong with a module, given as a name, a class, a factory or a `pm.module(...)`.

    Without `env` it runs on the probe env. `settings` apply to the stand-in job. The probes assume a gamma over 0.5.
    """
    probe_settings = {key: value for key, value in settings.items() if not key.startswith(ENV_SETTINGS)}
    factory = (subject if isinstance(subject, ModuleRecipe) else module(subject)).factory
    box_first = isinstance(factory, type) and issubclass(factory, SAC)  # most of its subclasses know only a Box

    def taken(probe_env: Any, folder: Path) -> Any:
        with _running(stand_in(JobSpec, subject, probe_env, **probe_settings), folder) as trainer:
            trainer.advance()
        return probe_env

    def probed(probe_env: Any, folder: Path) -> list[Finding]:
        return list(_check_probes(stand_in(JobSpec, subject, probe_env, **probe_settings), folder))

    with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as folder, collected() as reported:
        scratch = Path(folder)
        try:
            if isinstance(env := env or _on_a_probe_env(taken, scratch / "trial", box_first=box_first), Exception):
                raise env
            job = stand_in(JobSpec, subject, env, **settings)
            scope = "module" if "module" in job.modules else "agent"
            findings = list(_check_job(job, scope, scratch, reported))
            findings = reported + findings
            if probes and scope == "agent":
                box_first = box_first and resolve(job).spec.action.kind == "box"
                learned = _on_a_probe_env(probed, scratch / "probes", box_first=box_first)
                findings += [_could_not_probe(learned)] if isinstance(learned, Exception) else learned
        except StateError as error:
            return [Finding("state", str(error))]
        return findings


def _could_not_probe(error: Exception) -> Finding:
    way_out = caller.either("--no-probes", "probes=False")
    return Finding("probe", f"The probes could not run: {error!r}. Use {way_out} if that is by design.")

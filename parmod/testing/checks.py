"""Runs a module in a stand-in job, and says in plain words what is wrong with it."""

import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from parmod.agents.sac import SAC
from parmod.runtime.config.job_config import ENV_SETTINGS, TEAM_SETTINGS
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec, ModuleRecipe, module
from parmod.runtime.loop.trainer import Trainer
from parmod.state.leaves import Kind, VariableLeaf
from parmod.state.walker import StateTree
from parmod.system.temporary import scratch_prefix
from parmod.testing.carries import check_actor, check_greedy_step, check_learner, check_training, columns_replayed
from parmod.testing.probes import PROBES, ProbeEnv
from parmod.testing.stand_in import stand_in
from parmod.testing.trial import (
    ROUNDS,
    act_once,
    advance,
    check_acting,
    declared_transient,
    differing,
    digests,
    learner_of,
    replicas_of,
    retracing,
    running,
    trace_counts,
    unrestored_env,
    worker_of,
)
from parmod.testing.whole_job import check_together
from parmod.utils import archive, caller
from parmod.utils.errors import StateError, UsageError
from parmod.utils.findings import Finding, collected

Result = TypeVar("Result")
_PROBE_STEPS, _PROBE_STREAK = 30_000, 10


def _unstepped_optimizers(learner: Any) -> Iterator[Finding]:
    """Finds optimizers that a subclass with an `extra_loss` adds, and expects parmod to step."""
    for path, optimizer in StateTree(learner).optimizers.items():
        is_added = getattr(learner, "_has_extra_loss", False) and not learner._agent_optimizers.is_made_here(optimizer)
        if is_added and not optimizer.iterations.numpy():
            advice = "Step it in train(), or take it out, and the agent's own will train its variables."
            yield Finding("untrained", f"{path} took no step in {2 * ROUNDS} rounds. {advice}")


def _check_carry(trainer: Trainer, batch: dict[str, Any]) -> Iterator[Finding]:
    """It moves the envs on, so it comes last."""
    replicas, worker = replicas_of(trainer), worker_of(trainer)
    others = replicas.new_context(None, greedy=False).modules
    yield from check_actor(replicas.agent, batch, others)
    yield from check_greedy_step(replicas.agent, batch, others)
    weights, config = trainer.hosts.call_learners("weights"), trainer.resolved.config

    def roll_out() -> dict[str, Any]:
        return worker.collect(weights, 0, trainer.progress.env_steps).batch

    surplus = getattr(worker._envs, "_surplus", None)  # a vector env's waiting steps are from older weights
    for _ in range(0, surplus.batcher.counts().max() if surplus else 0, config.rollout_steps):
        roll_out()
    tolerance = 1e-4 if config.precision == "float32" else 5e-2
    with trainer.resolved.arithmetic():
        yield from check_learner(learner_of(trainer, "agent"), roll_out, tolerance)


def _weights(subject: Any) -> list[str]:
    leaves = StateTree(subject).select(Kind.WEIGHT).values()
    return [archive.digest(leaf.get()) for leaf in leaves if isinstance(leaf, VariableLeaf)]


def _trains_alike(job: JobSpec, start: Path, usual_weights: list[str], change: Callable) -> bool:
    """Whether the job in `start` reaches the same weights when its agent's batches go through `change`."""
    with running(job, shutil.copytree(start, Path(tempfile.mkdtemp(dir=start.parent), "job"))) as trainer:
        agent = learner_of(trainer, "agent")
        store = agent.store_transitions
        agent.store_transitions = lambda batch, info: store(change(batch), info)
        advance(trainer)
        return _weights(agent) == usual_weights


def _check_job(job: JobSpec, scope: str, scratch: Path, reported: list[Finding]) -> Iterator[Finding]:
    """`reported` fills with what the module's job warns of."""
    with running(job, scratch / "unbroken") as trainer:
        advance(trainer)
        trainer.checkpoint()
        shutil.copytree(scratch / "unbroken", scratch / "resumed")
        traces = trace_counts(trainer, scope)
        early_weights, batch = _weights(learner_of(trainer, scope)), advance(trainer).batch
        digest, state = trainer.checkpoint().manifest["digest"], digests(learner_of(trainer, scope))
        yield from retracing(trainer, scope, traces)
        findings = list(check_acting(trainer, scope, batch))
        findings += _unstepped_optimizers(learner_of(trainer, scope))
        weights, needed = _weights(learner_of(trainer, scope)), None
        if scope == "agent" and not any(found.check in ("act", "replica") for found in findings):
            findings += _check_carry(trainer, batch)
            needed = columns_replayed(learner_of(trainer, scope), batch)
    if needed is not None and weights != early_weights and not any(found.check == "carry" for found in findings):
        yield from check_training(needed, batch, functools.partial(_trains_alike, job, scratch / "resumed", weights))
    # Each trace freezes a value of its own, which is why replicas and resumed jobs then differ.
    is_frozen = any(found.check == "constant" for found in reported)
    yield from (found for found in findings if not (is_frozen and found.check == "replica"))
    is_explained = is_frozen or any(found.check == "act" for found in findings)
    with running(job, scratch / "resumed") as trainer:
        if trainer.env_failures:
            yield unrestored_env(trainer)
            return
        advance(trainer)
        if trainer.checkpoint().manifest["digest"] != digest and not is_explained:
            learner = learner_of(trainer, scope)
            suspects = "".join(f"the transient {name}, " for name in declared_transient(learner))
            unequal = differing(state, digests(learner)) or "the buffer"
            advice = f"Look at {suspects}global or class variables, get_state(), and tf.random's stateful ops."
            yield Finding(
                "state", f"A checkpoint misses some state: after a resume, {unequal} came out differently. {advice}"
            )


def _check_probes(job: JobSpec, folder: Path) -> Iterator[Finding]:
    obs, answers = ProbeEnv.observe(np.arange(len(PROBES))), np.array([probe.answer for probe in PROBES])
    streaks = np.zeros(len(PROBES), int)
    with running(job, folder) as trainer:
        for tracked in worker_of(trainer)._envs.envs:
            tracked.env.unwrapped.spares_some = learner_of(trainer, "agent")._carry_at_start() is not None
        while streaks.min() < _PROBE_STREAK and trainer.progress.env_steps < _PROBE_STEPS:
            trainer.advance()
            action = act_once(learner_of(trainer, "agent"), obs, None, {}, greedy=True)["action"]
            streaks = (streaks + 1) * ((action.reshape(len(PROBES)) > 0) == answers)
    # Each probe builds on those before it, so only the first failure says anything.
    if probe := next((probe for probe, streak in zip(PROBES, streaks, strict=True) if streak < _PROBE_STREAK), None):
        yield Finding(
            "probe",
            f'The probe "{probe.task}" was not learned in {_PROBE_STEPS:,} steps. Look for {probe.likely_cause}.',
        )


def _on_a_probe_env(attempt: Callable[[Any, Path], Result], scratch: Path, *, box_first: bool) -> Result | Exception:
    """Returns `attempt`'s result for the first action space that the module takes, or the error if it takes neither."""
    refusals = []
    for continuous in (box_first, not box_first):
        try:
            return attempt(functools.partial(ProbeEnv, continuous), scratch / f"continuous-{continuous}")
        except StateError:
            raise
        except Exception as error:  # a user's agent may refuse a space in any way
            refusals.append(error)
    return next((error for error in refusals if not isinstance(error, UsageError)), refusals[0])


def check(
    subject: Any, env: Any = None, *, probes: bool = True, beside: Mapping[str, Any] | None = None, **settings: Any
) -> list[Finding]:
    """Returns what is wrong with a module, given as a name, a class, a factory or a `pm.module(...)`.

    Without `env` it runs on the probe env. `settings` apply to the stand-in job. The probes assume a gamma over 0.5.
    `beside` has modules by scope that run with it, such as those that it reads.
    """
    probe_settings = {key: value for key, value in settings.items() if not key.startswith(ENV_SETTINGS)}
    recipe = subject if isinstance(subject, ModuleRecipe) else module(subject)
    factory = recipe.factory
    box_first = isinstance(factory, type) and issubclass(factory, SAC)  # most of its subclasses know only a Box

    def taken(probe_env: Any, folder: Path) -> Any:
        with running(stand_in(JobSpec, subject, probe_env, beside, **probe_settings), folder) as trainer:
            trainer.advance()
        return probe_env

    def probed(probe_env: Any, folder: Path) -> list[Finding]:
        return list(_check_probes(stand_in(JobSpec, subject, probe_env, beside, **probe_settings), folder))

    with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as folder, collected() as reported:
        scratch = Path(folder)
        try:
            if isinstance(env := env or _on_a_probe_env(taken, scratch / "trial", box_first=box_first), Exception):
                raise env
            job = stand_in(JobSpec, subject, env, beside, **settings)
            scope = "module" if "module" in job.modules else "agent"
            resolved = resolve(job)
            findings = list(
                check_together(job, scratch, reported) if resolved.team else _check_job(job, scope, scratch, reported)
            )
            if resolved.team:  # the probes have one agent
                subject = dataclasses.replace(recipe, settings=_for_one_agent(recipe.settings))
                probe_settings = _for_one_agent(probe_settings, resolved.modules.keys() - {"agent"})
            findings = reported + findings
            if probes and scope == "agent" and not getattr(factory, "needs_dataset", False):
                box_first = (
                    box_first
                    and getattr((resolved.modules[resolved.acting_scope].spec or resolved.spec).action, "kind", "")
                    == "box"
                )
                learned = _on_a_probe_env(probed, scratch / "probes", box_first=box_first)
                findings += [_could_not_probe(learned)] if isinstance(learned, Exception) else learned
        except StateError as error:
            return [Finding("state", str(error))]
        return findings


def _for_one_agent(settings: Mapping[str, Any], copies: Collection[str] = ()) -> dict[str, Any]:
    left_out = {*TEAM_SETTINGS, "central_critic", *copies}
    return {key: value for key, value in settings.items() if left_out.isdisjoint(key.split("."))}


def _could_not_probe(error: Exception) -> Finding:
    way_out = caller.either("--no-probes", "probes=False")
    return Finding("probe", f"The probes could not run: {error!r}. Use {way_out} if that is by design.")

"""Runs a module in a stand-in job, and says in plain words what is wrong with it."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parmod.envs.attributes import Doubt
from parmod.graphs.fast import Fast
from parmod.modules.agent import Context
from parmod.runtime.config.job_config import ENV_SETTINGS
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.session import Session, StartOptions
from parmod.runtime.loop.trainer import Trainer
from parmod.state.leaves import Kind, VariableLeaf
from parmod.state.walker import StateTree, transient_names
from parmod.testing.probes import PROBES, ProbeEnv
from parmod.testing.stand_in import stand_in
from parmod.utils import archive, caller, nest
from parmod.utils.errors import StateError, UsageError
from parmod.utils.seeding import GlobalStream
from parmod.utils.temporary import scratch_prefix

_ROUNDS = 4
_PROBE_STEPS, _PROBE_STREAK = 30_000, 10


class Finding(NamedTuple):
    """`check` is one of state, act, retracing, speed, replica, env and probe."""

    check: str
    message: str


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
    return trainer.hosts.learners[scope].target.module  # type: ignore[attr-defined]


def _replicas(trainer: Trainer) -> Any:
    return trainer.hosts.workers[0].target._replicas  # type: ignore[attr-defined]


def _digests(module: Any) -> dict[str, str]:
    return {path: archive.digest(leaf.get()) for path, leaf in StateTree(module).leaves.items()}


def _differing(first: dict[str, str], second: dict[str, str]) -> str:
    names = dict.fromkeys(path.partition("/")[0] for path in first | second if first.get(path) != second.get(path))
    return ", ".join(names)


def _trace_counts(trainer: Trainer, scope: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for module in (_learner(trainer, scope), _replicas(trainer).modules[scope]):
        for traced in StateTree(module).traced:
            counts[traced.name] = counts.get(traced.name, 0) + len(traced.traces)
        for name in {*vars(module), *(name for cls in type(module).__mro__ for name in vars(cls))}:
            declared = vars(module).get(name, getattr(type(module), name, None))
            if hasattr(declared, "experimental_get_tracing_count"):
                counts[name] = counts.get(name, 0) + getattr(module, name).experimental_get_tracing_count()
    return counts


def _act(agent: Any, obs: nest.Nest, mask: Any, others: Any, *, greedy: bool) -> dict[str, Any]:
    count = len(nest.leaves(obs)[0])
    ctx = Context(np.random.default_rng(0), greedy, 10**9, np.ones(count, bool), mask, others)
    ctx.carry = agent._restarted_carry(None, ctx.first)
    with GlobalStream(0):
        return nest.map_nest(np.array, agent.act(obs, ctx))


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
    elif replica is replicas.agent:
        expected = [_act(learner, obs, mask, others, greedy=greedy) for greedy in (False, True)]
        pairs = zip(nest.leaves(acted), nest.leaves(expected), strict=True)
        if not all(np.allclose(ours, theirs, atol=1e-5) for ours, theirs in pairs):
            held = _digests(learner) | {"rng": before["rng"]}  # each replica has its own, and act() did not draw
            missing = _differing(before, held) or "nothing that the walker finds"
            hidden = ", ".join(sorted(transient_names(type(learner)))) or "nothing"
            advice = f"It does not receive {missing} (see replica_scopes), and {hidden} is marked transient."
            yield Finding("replica", f"A worker's replica acts unlike the learner. {advice}")

    tree = StateTree(replica)
    fast = [traced for traced in tree.traced if isinstance(traced, Fast)]
    for traced in fast:
        for reason in traced.fallback_reasons[:1]:
            yield Finding("speed", f"{traced.name} runs in TensorFlow and not in ONNX Runtime: {reason}.")
    has_variables = any(isinstance(leaf, VariableLeaf) for leaf in tree.select(Kind.WEIGHT).values())
    if replica is replicas.agent and has_variables and not fast:
        yield Finding(
            "speed", "act() calls no method marked @pm.fast, so its networks run many times slower than they could."
        )


def _check_job(job: JobSpec, scope: str, scratch: Path) -> Iterator[Finding]:
    with _running(job, scratch / "unbroken") as trainer:
        _advance(trainer, _ROUNDS)
        trainer.checkpoint()
        shutil.copytree(scratch / "unbroken", scratch / "resumed")
        traces = _trace_counts(trainer, scope)
        batch = _advance(trainer, _ROUNDS).batch
        digest, state = trainer.checkpoint().manifest["digest"], _digests(_learner(trainer, scope))
        for name, count in _trace_counts(trainer, scope).items():
            if count > traces.get(name, 0) + 1:  # one more may be a first call that came late
                advice = (
                    "Keep its arguments' shapes fixed. Pass numbers to a tf.function as tensors, or use @pm.compiled."
                )
                yield Finding("retracing", f"{name} was traced {count} times in {2 * _ROUNDS} rounds. {advice}")
        findings = list(_check_acting(trainer, scope, batch))
    yield from findings
    with _running(job, scratch / "resumed") as trainer:
        if trainer.env_failures:
            advice = "Draw all its randomness from self.np_random, or give it get_state() and set_state(state)."
            reason = trainer.env_failures[0]
            if isinstance(reason, Doubt):
                reason, advice = f"it did not get back {reason}", "Save that in get_state(), or name it in `transient`."
            yield Finding("env", f"{trainer.resolved.env_name} cannot be restored: {reason}. {advice}")
            return
        _advance(trainer, _ROUNDS)
        if trainer.checkpoint().manifest["digest"] != digest and not any(found.check == "act" for found in findings):
            learner = _learner(trainer, scope)
            suspects = "".join(f"the transient {name}, " for name in sorted(transient_names(type(learner))))
            differing = _differing(state, _digests(learner)) or "the buffer"
            advice = f"Look at {suspects}global or class variables, get_state(), and tf.random's stateful ops."
            yield Finding(
                "state", f"A checkpoint misses some state: after a resume, {differing} came out differently. {advice}"
            )


def _check_probes(job: JobSpec, scratch: Path) -> Iterator[Finding]:
    obs, answers = ProbeEnv.observe(np.arange(len(PROBES))), np.array([probe.answer for probe in PROBES])
    streaks = np.zeros(len(PROBES), int)
    with _running(job, scratch / "probes") as trainer:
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


def _probe_env(subject: Any, settings: dict[str, Any], scratch: Path) -> Any:
    """The kind that the module takes, or else the reason that it takes neither."""
    refusals = []
    for continuous in (False, True):
        env = functools.partial(ProbeEnv, continuous)
        try:
            with _running(stand_in(JobSpec, subject, env, **settings), scratch / f"trial-{continuous}") as trainer:
                trainer.advance()
            return env
        except StateError:
            raise
        except Exception as error:  # a user's agent may refuse a space in any way
            refusals.append(error)
    return next((error for error in refusals if not isinstance(error, UsageError)), refusals[0])


def check(subject: Any, env: Any = None, *, probes: bool = True, **settings: Any) -> list[Finding]:
    """What is wrong with a module, given as a name, a class, a factory or a `pm.module(...)`.

    Without `env` it runs on the probe env. `settings` apply to the stand-in job. The probes assume a gamma over 0.5.
    """
    with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as folder:
        scratch = Path(folder)
        probe_settings = {key: value for key, value in settings.items() if not key.startswith(ENV_SETTINGS)}
        try:
            probe_env: Any = _probe_env(subject, probe_settings, scratch) if probes or env is None else None
            if env is None and isinstance(probe_env, Exception):
                raise probe_env
            job = stand_in(JobSpec, subject, env or probe_env, **settings)
            scope = "module" if "module" in job.modules else "agent"
            findings = list(_check_job(job, scope, scratch))
        except StateError as error:
            return [Finding("state", str(error))]
        if probes and scope == "agent" and isinstance(probe_env, Exception):
            way_out = caller.either("--no-probes", "probes=False")
            findings.append(
                Finding("probe", f"The probes could not run: {probe_env!r}. Use {way_out} if that is by design.")
            )
        elif probes and scope == "agent":
            findings += _check_probes(stand_in(JobSpec, subject, probe_env, **probe_settings), scratch)
        return findings

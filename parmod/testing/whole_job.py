"""Checks the modules of a job together, since they may call or read each other, or need each other's columns."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.trainer import Trainer
from parmod.system.temporary import scratch_prefix
from parmod.testing import trial
from parmod.testing.policies import check_policy, latest_batches
from parmod.testing.stand_in import SMALL_JOB
from parmod.utils.errors import StateError, UsageError
from parmod.utils.findings import Finding, collected
from parmod.utils.settings import fields_of

_MOST_ROUNDS = 100
_SMALL_MODULE = {"batch_size": 32, "buffer_size": 20_000, "warmup_steps": 32, "updates_per_round": 4}


def check_job(job: JobSpec, **settings: Any) -> list[Finding]:
    """Returns what is wrong with a job's modules when they run together, in short rounds on its env.

    It looks at retracing, acting, replicas and resuming, also for each policy of an env with several agents. Run
    `check` on an agent alone for its carry and the probes.
    """
    if job.env is None:
        raise UsageError("Modules are checked together on their env, and this job has none. Check each by its name.")
    if job.given_dataset:
        job = job._with_job_settings(dataset=None, holdout=None, best_by="eval_return")
        job._is_stand_in = True
    small = {
        f"{scope}.{name}": value
        for scope, module in resolve(job.with_settings(**settings)).modules.items()
        for name, value in _SMALL_MODULE.items()
        if name in fields_of(type(module.config))
    }
    job = job._with_job_settings(**SMALL_JOB, lag=0, shards=1, learners=1, store=None, tracker=())
    job = job.with_settings(**small).with_settings(**settings)
    job.callbacks, job.mirror = (), None
    with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as folder, collected() as reported:
        try:
            findings = list(check_together(job, Path(folder), reported))
        except StateError as error:
            return [Finding("state", str(error))]
        return list(dict.fromkeys(reported + findings))


def check_together(job: JobSpec, scratch: Path, reported: list[Finding]) -> Iterator[Finding]:
    """`reported` fills with what the job warns of."""
    with trial.running(job, scratch / "unbroken") as trainer:
        batches, scopes = latest_batches(trainer), list(trainer.resolved.modules)
        trial.advance(trainer)
        while (idle := trainer.without_a_batch()) and trainer.progress.round < _MOST_ROUNDS:
            trainer.advance()
        if idle:
            text = f"{', '.join(idle)} filled no batch in {trainer.progress.env_steps:,} steps."
            yield Finding("untrained", f"{text} If that is by design, check their training alone.")
        trainer.checkpoint()
        shutil.copytree(scratch / "unbroken", scratch / "resumed")
        traces = {scope: trial.trace_counts(trainer, scope) for scope in scopes}
        batch, states = trial.advance(trainer).batch, _states(trainer)
        findings: list[Finding] = []
        for scope in scopes:
            of_scope = list(trial.retracing(trainer, scope, traces[scope]))
            if not trainer.resolved.team:
                of_scope += trial.check_acting(trainer, scope, batch)
            elif scope in batches:
                of_scope += check_policy(trainer, scope, batches[scope])
            findings += [Finding(found.check, f"{scope}: {found.message}") for found in of_scope]
    yield from findings
    if any(found.check in ("act", "constant") for found in reported + findings):  # either explains a difference
        return
    with trial.running(job, scratch / "resumed") as trainer:
        if trainer.env_failures:
            yield trial.unrestored_env(trainer)
            return
        trial.advance(trainer)
        after = _states(trainer)
        changes = {scope: trial.differing(states[scope], after[scope]) for scope in after}
        if unequal := [f"{scope} ({names})" for scope, names in changes.items() if names]:
            advice = "Look at transient attributes, global or class variables, and what a view keeps between calls."
            text = f"A checkpoint misses some state: after a resume, {', '.join(unequal)} came out differently."
            yield Finding("state", f"{text} {advice}")


def _states(trainer: Trainer) -> dict[str, dict[str, str]]:
    return {scope: trial.digests(trial.copies(trainer, scope)[0]) for scope in trainer.resolved.modules}

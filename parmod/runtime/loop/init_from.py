"""Starts a new job's modules from another job's weights."""

from typing import Any

import numpy as np

from parmod.envs.normalization import MEAN, of_observations
from parmod.envs.stored_spaces import spec_from
from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.format import JOB_FILE
from parmod.runtime.config.eval_env import require_same_spaces
from parmod.runtime.loop.collectors.base import Collector
from parmod.runtime.loop.inherited_settings import Source
from parmod.runtime.loop.teachers import teacher_digest
from parmod.runtime.loop.trainer import Trainer
from parmod.state.parts import reads_observations
from parmod.utils import archive
from parmod.utils.errors import StateError, UsageError
from parmod.utils.secrets import hidden
from parmod.utils.spaces import Spec


def _require_same_spaces(place: str, stored: dict[str, Any], spec: Spec) -> None:
    """For a source without an env, which may have guessed other bounds for scaling its actions."""
    try:
        require_same_spaces(place, spec_from(stored, 1, None, spec._encoding), spec)
    except UsageError as error:
        raise UsageError(f"{error}{' Name the env when you train on the dataset.' * (not spec._table)}") from None


def _pass_on_statistics(place: str, statistics: list, collector: Collector, *, is_whole: bool) -> None:
    """Gives this job's NormalizeObservation wrappers those of the other job's."""
    of_source, of_job = of_observations(statistics), of_observations(collector.env_statistics())
    if len(of_source) != len(of_job):
        had, has, advice = ("with", "lacks", "Add") if len(of_source) > len(of_job) else ("without", "has", "Remove")
        raise UsageError(
            f"{place} was trained {had} a NormalizeObservation wrapper that this job's env {has}, so its weights "
            f"would get other inputs. {advice} the wrapper."
        )
    if [np.shape(entry[MEAN]) for entry in of_source] == [np.shape(entry[MEAN]) for entry in of_job]:
        if of_source:
            collector.set_env_statistics(of_source)
    elif is_whole:
        raise UsageError(f"{place} had NormalizeObservation around observations of another shape than this job's.")


def initialise_from(trainer: Trainer, init_from: str) -> dict[str, Any]:
    """Load the other job's weights into the learners. Returns the record's `init_from`."""
    resolved, hosts, collector = trainer.resolved, trainer.hosts, trainer.collector
    source = Source.open(init_from, resolved)
    place, parts = hidden(source.path), source.parts
    job_state = migrate.job_state(archive.from_bytes(source.files[JOB_FILE]))
    saved = {scope: source.saved(scope) for scope in source.origins}
    if not parts or any(reads_observations(module["state"], parts) for module in saved.values()):
        if source.other_encoding(resolved):
            raise UsageError(
                f"{place} saw other inputs than this job does. Start a new job from it, in another folder."
            )
        _pass_on_statistics(place, job_state["env_statistics"], collector, is_whole=not parts)
    for scope, module in saved.items():
        if source.manifest["dataset"] and not parts and scope == resolved.acting_scope:
            _require_same_spaces(place, job_state["spaces"], resolved.spec)
        try:
            hosts.call_learner(scope, "init_from", module, parts, source.config(scope))
        except StateError as error:
            advice = "" if parts else f" To take only a part, name it, as in {place}:{scope}/encoder."
            raise StateError(f"{error}{advice}") from error
    trainer.add_seen(job_state["seen"] or ())
    facts = {key: source.manifest[key] for key in ("id", "env_steps", "digest")}
    return {"source": hidden(init_from), "scopes": list(saved), "teacher": teacher_digest(source.manifest)} | facts

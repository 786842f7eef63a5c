"""Whether a job may go on from what is stored, and whether it then stays exact."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from parmod.envs.restore.attributes import Doubt
from parmod.runtime.checkpoints import copies
from parmod.runtime.checkpoints.backup import Backups
from parmod.runtime.checkpoints.backup_targets import record_from, refuse_another_job
from parmod.runtime.checkpoints.folder import REPLACED, JobFolder
from parmod.runtime.checkpoints.format import Checkpoint, Manifest
from parmod.runtime.config import constraints, given_settings
from parmod.runtime.config.given_settings import Given
from parmod.runtime.config.job_config import AFFECT_SCORES, first_store_timeout
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import Stored, learning_changes
from parmod.runtime.loop import code_digests
from parmod.stores.parameters import is_url, redact
from parmod.utils import caller, secrets
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_AFFECT_REPORTS = ("eval_every", "eval_episodes", "log_every", "tensorboard")


class FinishedJobError(UsageError):
    """A change to a job that has no steps left in which it could act."""


class Found(NamedTuple):
    """`record` is from whichever of the folder, the mirror and the store is furthest on, and `place` names it."""

    record: dict[str, Any] | None
    place: str
    is_away: bool = False  # the folder is a copy, or has been moved to another disk
    is_another_job: bool = False  # it is surely a copy, or its store or mirror has gone another way
    shared: str | None = None  # the store or mirror that holds the job too


def find_job(job: JobSpec, folder: JobFolder, backups: Backups) -> Found:
    if folder.path.name == REPLACED:
        raise UsageError(f"{folder.path} is deleted once its successor has trained. Move it out of there first.")
    if (local := folder.read_record()) is None:
        folder.refuse_foreign_files()
    is_away = local is not None and not copies.is_at_home(folder, local)
    is_copy = local is not None and copies.is_beside_its_original(folder, local)

    def has_parted(remote: dict[str, Any]) -> bool:
        return is_copy or bool(local and learning_changes(local["settings"], remote["settings"]))

    mirrored = backups.pull_mirror(lambda remote: not has_parted(remote))
    old = folder.read_record()
    found = Found(old, str(folder.path), is_away, is_copy or backups.is_mirror_ahead)
    if mirrored and job.mirror:
        found = found._replace(shared=redact(job.mirror.target))
    stored = old["settings"]["job"] if old else {}
    url = job.given("store", str | None, stored.get("store"))
    about = url and backups.look_at_store(url, first_store_timeout([stored, *job._layers]))
    if not about:
        return found
    if old is None:
        return Found(record_from(about), redact(url))
    refuse_another_job(old, about["record"], redact(url))
    is_ahead = about["manifests"][0]["round"] > folder.summary().round
    if is_copy or (is_ahead and has_parted(about["record"])):
        return found._replace(is_another_job=True, shared=redact(url))
    return found._replace(record=record_from(about, places=stored) if is_ahead else old, shared=redact(url))


def refuse_shared_place(found: Found) -> None:
    """Refuses a diverging copy the store or mirror where its uploads would replace the original's checkpoints."""
    if found.shared:
        advice = (
            f"To go on with that one, give an empty {caller.option('jobdir')}."
            if found.is_another_job
            else "If this is the original, first run it once without the changes."
        )
        raise UsageError(
            f"{found.place} and the job in {found.shared} are copies that go their own ways. Give this one a store or "
            f"mirror of its own, or none with {caller.assignment('store', 'none')}. {advice}"
        )


def resolve_for_resume(job: JobSpec, stored: Stored, place: str, *, allow_changes: bool, given: Given) -> ResolvedJob:
    """Resolve `job` over its stored settings, and refuse changes. `given` lists what its author gave before."""

    def another_job(difference: str) -> UsageError:
        advice = f"Choose another place for this one, or replace that one with {caller.switch('overwrite')}."
        return UsageError(f"{place} belongs to another job: {difference}. {advice}")

    if job.identity != JobSpec.identity_of(stored):
        raise another_job(f"{JobSpec.identity_of(stored)}, not {job.identity}")
    if job.given_dataset and not stored["job"]["dataset"]:
        raise another_job("it learns from its env, and not from a dataset")
    resolved = resolve(job, stored)
    if job._is_from_folder:
        resolved = dataclasses.replace(resolved, given=given_settings.joined(given, resolved.given))
    elif names := given_settings.taken_out(given, resolved.given):
        resolved = resolve(job, given_settings.with_values_of(resolve(job).stored(), stored, names))
    if stored["job"]["dataset"] and not resolved.config.dataset:
        raise another_job("it learns from a dataset, and not from its env")
    changes = resolved.changes_since(stored)
    if "seed" in changes:
        raise another_job("seed {}, not {}".format(*changes["seed"]))
    constraints.require_same_costs(stored, resolved.config, place)
    require_allowed(_described(changes), place, allow_changes=allow_changes)
    return resolved


def require_allowed(changes: list[str], place: str, *, allow_changes: bool) -> None:
    if changes and not allow_changes:
        raise UsageError(
            f"This would change what the job in {place} learns: {', '.join(changes)}. "
            f"Add {caller.switch('allow_changes')} to go on with the change, or {_start_afresh()}."
        )
    if changes:
        logger.info("Changing %s.", ", ".join(changes))


def edits_since(manifest: Manifest, code: code_digests.Digests, init_from: str | None) -> list[str]:
    """What differs from a checkpoint, settings aside."""
    edits = code_digests.explained(manifest["code"], code)
    return edits + [f"init_from {redact(str(init_from))}"] * is_new_source(manifest, init_from)


def is_new_source(manifest: Manifest, init_from: str | None) -> bool:
    """Whether `init_from` names another job or other parts than before. A job is known by its id, not its path."""
    origin = manifest["init_from"]
    if not (init_from and origin):
        return bool(init_from)
    folder, _, parts = os.fspath(init_from).partition(":")
    record = None if is_url(os.fspath(init_from)) else JobFolder.to_read(folder).read_record()
    if record is None or record["id"] == manifest["id"]:  # it has gone, or this job has overwritten it
        return secrets.hidden(os.fspath(init_from)) != secrets.hidden(origin["source"])
    return origin["id"] not in (record["id"], record.get("copied_from")) or parts != origin["source"].partition(":")[2]


def job_to_overwrite(job: JobSpec, folder: JobFolder) -> bool:
    """Whether the job's folder holds a job. Refuses anything else that would stand in the way of a fresh start."""
    url = job.given("store", str | None, None)
    refusal = f"{caller.switch('overwrite')} deletes only from a local job folder"
    if job.mirror:
        raise UsageError(f"{refusal}, and the mirror would bring the job back. Choose a new folder and a new mirror.")
    if url and Backups(folder.path, None).look_at_store(url, first_store_timeout(job._layers)):
        raise UsageError(f"{refusal}, and {redact(url)} holds a job. Choose another {caller.option('store')}.")
    if folder.read_record() is None:
        folder.refuse_foreign_files()
        return False
    return True


def _start_afresh() -> str:
    return f"start afresh with another {caller.option('jobdir')} or with {caller.switch('overwrite')}"


def _described(changes: dict[str, tuple[Any, Any]]) -> list[str]:
    return [f"{key} from {old} to {new}" for key, (old, new) in changes.items()]


def require_same_data(resolved: ResolvedJob, checkpoint: Checkpoint) -> None:
    """Refuses a finished job another dataset, since its results would pass for that one's."""
    from parmod.runtime.loop import job_datasets

    if resolved.config.dataset:
        with contextlib.closing(job_datasets.open_dataset(resolved, resolved.config.dataset)) as dataset:
            job_datasets.require_unchanged(dataset, checkpoint.manifest)


def require_same_results(
    resolved: ResolvedJob, checkpoint: Checkpoint, code: code_digests.Digests, edits: list[str]
) -> None:
    """Refuses changes to a finished job, whose results would pass for the changed job's."""
    manifest = checkpoint.manifest
    before, now = resolved.completed(manifest["settings"])["job"], resolved.stored()["job"]

    def changed(names: Iterable[str]) -> list[str]:
        return _described({name: (before[name], now[name]) for name in names if before[name] != now[name]})

    changes = _described(resolved.changes_since(manifest["settings"])) + changed(sorted(AFFECT_SCORES))
    changes += edits
    changes += ["the code or data of its evaluation env"] * code_digests.has_other_eval_env(manifest["code"], code)
    if changes:
        raise FinishedJobError(
            f"The job in {resolved.jobdir} has finished, so its results know nothing of this change: "
            f"{', '.join(changes)}. Raise {caller.option('steps')}, or {_start_afresh()}."
        )
    if unused := changed(_AFFECT_REPORTS):
        logger.warning("The job had finished, so it reports nothing anew for %s.", ", ".join(unused))


def note_resume(
    record: dict[str, Any],
    checkpoint: Checkpoint,
    here: dict[str, str],
    env_failures: list[str],
    other_flaws: Sequence[str] = (),
) -> None:
    """Update the record's `exact` and `resumed_from`, with one warning for all that makes this resume inexact."""
    manifest = checkpoint.manifest
    changed = [
        f"{key} was {was} and is {here[key]}"
        for key, was in manifest["machine"].items()
        if key != "parmod" and here.get(key, was) != was
    ]
    flaws = [f"the machine differs ({'; '.join(changed)})"] if changed else []
    env, doubts = record["settings"]["env"], {reason for reason in env_failures if isinstance(reason, Doubt)}
    if reasons := "; ".join(sorted(set(env_failures) - doubts)):
        flaws.append(f"{env} could not be restored ({reasons}), so its episodes end as truncated")
    if doubts:
        advice = "save it in get_state(), or name it in the class's `transient` if it affects nothing"
        flaws.append(f"{env} did not get back {max(sorted(doubts), key=len)} ({advice})")
    flaws += other_flaws
    if checkpoint.lost_segments:
        flaws.append(f"{len(checkpoint.lost_segments)} lost buffer segments are left out")
    record["exact"] = manifest["exact"] and not flaws
    record["resumed_from"] = [*record["resumed_from"], manifest["env_steps"]]
    logger.info("Resuming from %d steps.", manifest["env_steps"])
    if flaws:
        logger.warning("This resume is not exact: %s.", ", and ".join(flaws))

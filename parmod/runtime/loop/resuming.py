"""Whether a job may go on from what is stored, and whether it then stays exact."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from parmod.envs.attributes import Doubt
from parmod.runtime.checkpoints.backup import Backups
from parmod.runtime.checkpoints.backup_targets import record_from, refuse_another_job
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.checkpoints.format import Checkpoint
from parmod.runtime.config.job_config import first_store_timeout
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import Stored
from parmod.runtime.loop import code_digests
from parmod.stores.parameters import redact
from parmod.utils import caller
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_AFFECT_REPORTS: tuple[str, ...] = ("eval_every", "eval_episodes", "eval_max_steps", "log_every", "tensorboard")
_AFFECT_REPORTS += ("eval_env", "eval_env_kwargs", "eval_policies", "best_by", "best_mode", "log_info")


def find_job(job: JobSpec, folder: JobFolder, backups: Backups) -> tuple[dict[str, Any] | None, str]:
    """The record from whichever of the folder, the mirror and the store is furthest on, and the place to name."""
    if folder.read_record() is None:
        folder.refuse_foreign_files()
    backups.pull_mirror()
    old = folder.read_record()
    stored = old["settings"]["job"] if old else {}
    url = job.given("store", str | None, stored.get("store"))
    about = url and backups.look_at_store(url, first_store_timeout([stored, *job._layers]))
    if not about:
        return old, str(folder.path)
    if old is None:
        return record_from(about), redact(url)
    refuse_another_job(old, about["record"], redact(url))
    is_ahead = about["manifests"][0]["round"] > folder.summary().round
    return record_from(about, places=stored) if is_ahead else old, str(folder.path)


def resolve_for_resume(job: JobSpec, stored: Stored, place: str, *, allow_changes: bool) -> ResolvedJob:
    def another_job(difference: str) -> UsageError:
        advice = f"Choose another place for this one, or replace that one with {caller.switch('overwrite')}."
        return UsageError(f"{place} belongs to another job: {difference}. {advice}")

    if job.identity != JobSpec.identity_of(stored):
        raise another_job(f"{JobSpec.identity_of(stored)}, not {job.identity}")
    if job.given_dataset and not stored["job"].get("dataset"):
        raise another_job("it learns from its env, and not from a dataset")
    resolved = resolve(job, stored)
    if stored["job"].get("dataset") and not resolved.config.dataset:
        raise another_job("it learns from a dataset, and not from its env")
    changes = resolved.changes_since(stored)
    if "seed" in changes:
        raise another_job("seed {}, not {}".format(*changes["seed"]))
    listed = _listed(changes)
    if changes and not allow_changes:
        raise UsageError(
            f"This would change what the job in {place} learns: {listed}. "
            f"Add {caller.switch('allow_changes')} to go on with the new values, or {_start_afresh()}."
        )
    if changes:
        logger.info("Changing %s.", listed)
    return resolved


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


def _listed(changes: dict[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{key} from {old} to {new}" for key, (old, new) in changes.items())


def require_same_data(resolved: ResolvedJob, checkpoint: Checkpoint) -> None:
    """For a job that has finished, or its results would pass for those of the new data."""
    from parmod.runtime.loop import recorded

    if resolved.config.dataset:
        with contextlib.closing(recorded.open_dataset(resolved, resolved.config.dataset)) as dataset:
            recorded.require_unchanged(dataset, checkpoint.manifest)


def note_finished(resolved: ResolvedJob, checkpoint: Checkpoint, code: code_digests.Digests) -> None:
    """Say what was changed in vain, since the job will not run again."""
    before, now = resolved.completed(checkpoint.manifest["settings"]), resolved.stored()
    changes = resolved.changes_since(before)
    changes |= {
        key: (was, now["job"][key]) for key in _AFFECT_REPORTS if (was := before["job"][key]) != now["job"][key]
    }
    unused = [f"the change of {_listed(changes)}"] if changes else []
    unused += [f"the edited code of {name}" for name in code_digests.edited(checkpoint.manifest.get("code"), code)]
    if unused:
        logger.warning(
            "The job had finished, so its results know nothing of %s. Raise %s, or %s.",
            " or ".join(unused),
            caller.option("steps"),
            _start_afresh(),
        )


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
    env, doubts = record["settings"]["env"], {own for own in env_failures if isinstance(own, Doubt)}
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

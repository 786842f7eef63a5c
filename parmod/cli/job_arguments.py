"""Finds the job, the folders or the store that a verb's arguments name."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parmod.runtime.checkpoints.folder import RECORD, JobFolder
from parmod.runtime.config.spec import JobSpec
from parmod.stores import DataStore
from parmod.stores.backends import STORE_ROOT
from parmod.stores.deadlines import USUAL_SECONDS
from parmod.stores.parameters import is_url

if TYPE_CHECKING:  # these load Gymnasium, which `inspect` does without
    from parmod.runtime.trained.runs import Runs
    from parmod.runtime.trained.trained_job import Trained


def folder_of(arguments: Namespace) -> Path | str:
    """The folder that was typed, or else that of the script's job."""
    return arguments.folder or arguments.job.folder


def runs_of(arguments: Namespace) -> "Runs":
    """The runs in the folders that were typed, or else the script's study or its one job."""
    from parmod.runtime.trained.runs import find_runs

    if arguments.folders:
        return find_runs(arguments.folders)
    return find_runs([study if (study := arguments.job.study_folder).is_dir() else arguments.job.folder])


def store_at(place: str | Path, timeout: float = USUAL_SECONDS) -> DataStore | None:
    """The store at `place`, or None if that is a job's folder."""
    is_store = is_url(str(place)) or (Path(place, STORE_ROOT).is_dir() and not Path(place, RECORD).exists())
    return DataStore(place, timeout=timeout) if is_store else None


def known_job(arguments: Namespace, stored: dict[str, Any]) -> JobSpec | None:
    """The script's own job, or the one in an imported module that matches the folder."""
    if arguments.job:
        return arguments.job
    from parmod.runtime.trained.trained_job import as_in_folder

    identity, folder = JobSpec.identity_of(stored), getattr(arguments, "folder", None) or ""
    fitting = [job for job in arguments.imported_jobs if as_in_folder(job, stored, folder).identity == identity]
    return min(fitting, key=lambda job: job.identity != identity, default=None)


def open_trained(arguments: Namespace) -> "Trained":
    from parmod.runtime.trained.trained_job import Trained

    folder = JobFolder.to_read(folder_of(arguments))
    job = known_job(arguments, folder.require_record()["settings"])
    return Trained.open(
        folder.path,
        best=arguments.best,
        checkpoint=arguments.checkpoint,
        job=job,
        needs_env=False,
        allow_changes=arguments.allow_changes,
    )

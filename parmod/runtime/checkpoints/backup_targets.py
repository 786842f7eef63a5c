"""A job's copy in a place that outlives its machine: a store or a mirror."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.copies import for_elsewhere
from parmod.runtime.checkpoints.folder import LOG, METRICS, RECORD, TENSORBOARD, JobFolder, Summary, summarise
from parmod.runtime.checkpoints.format import CHECKPOINTS, MANIFEST, SEGMENTS, Checkpoint, Checkpoints
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import without_folders
from parmod.stores import DataStore, StoreError
from parmod.stores.mirror import Mirror
from parmod.stores.parameters import redact
from parmod.system import files
from parmod.utils import caller
from parmod.utils.errors import UsageError
from parmod.utils.settings import as_strict_json

logger = logging.getLogger(__name__)
_ARTIFACT_FOLDERS = (TENSORBOARD, "videos", "artifacts")
_SUMMARISED = ("round", "env_steps", "digest", "best")
Record = dict[str, Any]


def artifacts(jobdir: Path) -> list[str]:
    paths = [
        jobdir / LOG,
        jobdir / METRICS,
        *(path for name in _ARTIFACT_FOLDERS for path in (jobdir / name).rglob("*")),
    ]
    return [path.relative_to(jobdir).as_posix() for path in paths if path.is_file()]


def export_job(jobdir: Path, checkpoints: Sequence[Checkpoint], record: Record, target: Path) -> None:
    """Make `target` a job folder of its own. Checkpoints never change, so their files are linked where possible."""
    fixed = [name for one in checkpoints for name in (*one.entries(), f"{one.name}/{MANIFEST}")]
    for name in {*fixed, *artifacts(jobdir)}:
        source, copy = jobdir / name, target / name
        files.make_folders(copy.parent, below=target)
        try:
            os.link(source, copy) if name in fixed else shutil.copy2(source, copy)
        except FileNotFoundError:
            continue  # a segment that was lost, and left out on resume
        except OSError:
            shutil.copy2(source, copy)
    files.write_json(target / RECORD, for_elsewhere(record), below=target)


class BackupTarget(Protocol):
    @property
    def sent_bytes(self) -> int | None:
        """A running total, or None if its progress cannot be seen."""

    def push(self, checkpoints: Sequence[Checkpoint], record: Record) -> None: ...


class StoreCopy:
    """A job in a DataStore. Its record travels in the pointer, so it always matches the files."""

    def __init__(self, store: DataStore, jobdir: Path) -> None:
        self.store, self._jobdir = store, jobdir

    @property
    def sent_bytes(self) -> int:
        return self.store.backend.moved_bytes

    def push(self, checkpoints: Sequence[Checkpoint], record: Record) -> None:
        checksums: dict[str, str | None] = dict.fromkeys(artifacts(self._jobdir))
        for one in checkpoints:
            checksums |= {name: entry["sha256"] for name, entry in one.entries().items()}
            checksums[f"{one.name}/{MANIFEST}"] = one.manifest_sha256
        manifests = [{key: one.manifest[key] for key in _SUMMARISED} for one in checkpoints]
        record = for_elsewhere(record) | {"settings": without_folders(record["settings"])}
        self.store.save_to_store(checksums, {"record": record, "manifests": manifests})

    def pull(self) -> None:
        """Fetch all of it if the store is ahead of the folder, and otherwise only what mends a local checkpoint."""
        self.store.setup_checkpoint_dir(self._jobdir)
        about, local = job_in(self.store), Checkpoints(self._jobdir)
        if about is None:
            return
        found = {one.name: local.verify(one) for one in local.newest_first()}
        whole = {name for name, one in found.items() if not one.problems}
        is_ahead = about["manifests"][0]["round"] > max((found[name].round for name in whole), default=-1)

        def wanted(name: str) -> bool:
            checkpoint = "/".join(name.split("/")[:2])
            if name.startswith(CHECKPOINTS + "/"):
                return checkpoint not in whole and (is_ahead or checkpoint in found)
            if name.startswith(SEGMENTS + "/"):
                return is_ahead or len(whole) < len(found)
            return is_ahead and (name in (LOG, METRICS) or name.partition("/")[0] in _ARTIFACT_FOLDERS)

        if is_ahead or len(whole) < len(found):
            logger.info("Fetching from %s.", self.store.url)
            if not (self._jobdir / RECORD).exists():  # first, so that a half-fetched folder is still this job's
                files.write_json(self._jobdir / RECORD, record_from(about))
            for name in self.store.load_from_store(wanted):
                logger.warning("The store's copy of %s is damaged.", name)


def job_in(store: DataStore) -> dict[str, Any] | None:
    """The `record` of the job that the store holds, and a summary of its `manifests`."""
    about = store.about_files()
    return about and about | {"record": migrate.record(about["record"])}


def record_from(about: Any, places: Mapping[str, Any] | None = None) -> Record:
    """The store's record. Its data may not send parmod elsewhere, so addresses come from `places` alone."""
    record = about["record"]
    job = record["settings"]["job"] | {key: (places or {}).get(key) for key in ("store", "policy_store", "ray_address")}
    return record | {"settings": as_strict_json(record["settings"] | {"job": job}), "has_checkpoint": True}


def refuse_another_job(local: Record, remote: Record, place: str) -> None:
    """A job gets its id at its first start, and every copy of it keeps that id."""
    if local["id"] != remote["id"]:
        raise UsageError(
            f"{place} holds another job than the folder ({JobSpec.identity_of(remote['settings'])}, started apart). "
            f"Choose another place for this one, or an empty {caller.option('jobdir')} to go on with that one."
        )


def stored_job(store: DataStore) -> dict[str, Any]:
    about = store.first_contact(lambda: job_in(store))
    if about is None:
        raise UsageError(f"There is no job in {store.url}.")
    return about


def summarise_store(store: DataStore) -> Summary:
    about = stored_job(store)
    summary = summarise(store.url, about["record"], about["manifests"])
    state = store.first_contact(store.get_info)["state"]
    status = {"starting": "running", "ready": "running", "silent": "stopped"}.get(state, state)
    return dataclasses.replace(summary, status=status)


class MirrorCopy:
    sent_bytes = None

    def __init__(self, mirror: Mirror, jobdir: Path) -> None:
        self._mirror, self._jobdir = mirror, jobdir
        self._staging = jobdir / ".mirror"  # a still picture of the job, for a tool that cannot cope with changes
        self._sent: set[str] = set()
        self.is_ahead = False

    @staticmethod
    def _prunable(folder: Path) -> set[str]:
        return {f"{name}/{path.name}" for name in (CHECKPOINTS, SEGMENTS) for path in folder.glob(f"{name}/[0-9a-f]*")}

    def push(self, checkpoints: Sequence[Checkpoint], record: Record) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        try:
            self._staging.mkdir(exist_ok=True)
            export_job(self._jobdir, checkpoints, record, self._staging)
            present = self._prunable(self._staging)
            self._sent |= present
            self._mirror.push(str(self._staging))
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
        for name in sorted(self._sent - present):
            self._mirror.remove(name)
            self._sent.remove(name)

    def pull(self, may_take: Callable[[Record], bool]) -> Record | None:
        """Fetch the mirror, and take its files if it is further on than the folder. Returns its record."""
        folder = JobFolder(self._jobdir)
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir(exist_ok=True)
        try:
            # Sending nothing creates the target. After that, a failed fetch cannot be mistaken for a new job.
            self._mirror.push(str(self._staging))
            self._mirror.pull(str(self._staging))
            fetched, local = JobFolder(self._staging), folder.read_record()
            remote, self._sent = fetched.read_record(), self._prunable(self._staging)
            if local and remote:
                refuse_another_job(local, remote, redact(self._mirror.target))
            self.is_ahead = bool(remote) and not (local and folder.summary().round >= fetched.summary().round)
            if remote and self.is_ahead and may_take(remote):
                self.is_ahead = False
                paths = [path for path in self._staging.rglob("*") if path.is_file()]
                for path in sorted(paths, key=lambda path: path.name != RECORD):
                    target = self._jobdir / path.relative_to(self._staging)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    path.replace(target)
            return remote
        except StoreError as error:
            raise UsageError(str(error)) from None
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

"""A job's folder: its record in job.json, its lock, and a summary that needs no TensorFlow."""

import contextlib
import errno
import fcntl
import json
import logging
import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.format import (
    CHECKPOINTS,
    DAMAGED,
    SEGMENTS,
    Checkpoint,
    Checkpoints,
    read_checkpoint,
    refuse_newer_format,
)
from parmod.runtime.config.stored_settings import IMPLIED, without_secrets
from parmod.stores.parameters import is_url, redact
from parmod.system import files
from parmod.system.temporary import temporary_name
from parmod.utils import caller, secrets
from parmod.utils.errors import ParmodError, UsageError

if TYPE_CHECKING:
    import pandas

logger = logging.getLogger(__name__)
RECORD, LOG, METRICS, TENSORBOARD, LOCK = "job.json", "job.log", "metrics.jsonl", "tensorboard", ".lock"
TRACKERS, EXPORT, DESCRIPTION = "trackers", "export", "policy.json"
EXPORTED = {"onnx": "policy.onnx", "saved_model": "saved_model", "litert": "policy.tflite"}  # by format
REPLACED = ".replaced"
_OWN = (CHECKPOINTS, SEGMENTS, LOG, METRICS, TENSORBOARD)
_LOCK_PATIENCE_S = 2.0  # `inspect` holds the lock for an instant, and a killed job needs a moment to die


class FolderMovedError(ParmodError):
    """A job's folder was moved or deleted while it ran."""


@dataclass(frozen=True)
class Summary:
    """A job as of its newest checkpoint. `resumed_from` lists the steps of the checkpoints that were loaded.

    `seconds` is the time since the last of those, by kind of work.
    """

    jobdir: str
    status: str
    env_steps: int
    round: int
    exact: bool
    digest: str | None
    resumed_from: list[int]
    best: dict[str, Any] | None
    error: str | None
    checkpoints: list[int]
    settings: dict[str, Any] = field(repr=False)
    init_from: dict[str, Any] | None = None
    dataset: dict[str, Any] | None = None
    seconds: dict[str, float] | None = field(default=None, compare=False)

    @property
    def metrics(self) -> "pandas.DataFrame":
        """The lines of metrics.jsonl, as a table."""
        import pandas

        return pandas.DataFrame(JobFolder(self.jobdir).read_metrics())

    def __fspath__(self) -> str:
        """So that it can stand for its folder, as in `pm.load(summary)`."""
        return self.jobdir


class JobFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        if is_url(path := os.fspath(path)):
            raise UsageError(f"This needs a local folder. `parmod resume` fetches a job from {redact(path)}.")
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = Checkpoints(self.path)
        self._lock: int | None = None
        self._created: list[Path] = []
        self._is_foreign = False

    @classmethod
    def to_read(cls, path: str | os.PathLike) -> "JobFolder":
        """Also takes a Tune trial's folder, whose checkpoints are job folders."""
        saved = [] if Path(path, RECORD).exists() else sorted(Path(path).glob(f"checkpoint_*/{RECORD}"))
        return cls(saved[-1].parent if saved else path)

    def read_record(self) -> dict[str, Any] | None:
        """job.json, or its equivalent from a checkpoint if it is lost. None if no job was started here."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError):
            record = json.loads((self.path / RECORD).read_bytes())
            if isinstance(record, dict):
                refuse_newer_format(record, self.path / RECORD)
                if record.keys() >= {"settings", "status", "exact", "resumed_from", "has_checkpoint"}:
                    return migrate.record(record)
        for checkpoint in self.checkpoints.newest_first():
            if checkpoint.manifest:
                keys = "format", "id", "settings", "exact", "resumed_from", "init_from"
                known = {key: checkpoint.manifest[key] for key in keys}
                return migrate.record(known | {"status": "stopped", "has_checkpoint": True})
        return None

    def require_record(self) -> dict[str, Any]:
        record = self.read_record()
        if record is None:
            inner = min(self.path.glob(f"*/{RECORD}"), default=None)
            example = f", such as {inner.parent}" if inner else ""
            raise UsageError(f"There is no job in {self.path}. Give the folder that holds {RECORD}{example}.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        files.write_json(self.path / RECORD, record, below=self.path)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Without the last line if a running job has not finished it."""
        path = self.path / METRICS
        try:
            return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
        except ValueError as error:
            raise UsageError(f"{path} is damaged: {error}") from error

    def job_files(self) -> list[Path]:
        """What the job wrote but its record. Other files are not among them, nor are its trackers' unsent ones."""
        exported = [place / name for place in self._export_places() for name in exported_in(place)]
        return [path for path in (*(self.path / name for name in (*_OWN, DAMAGED)), *exported) if os.path.lexists(path)]

    def _export_places(self) -> list[Path]:
        places = [*(self.path / EXPORT).glob("*/"), self.path / EXPORT]
        scopes = {EXPORT, *(self.read_record() or {}).get("settings", {}).get("modules", ())}
        return [place for place in places if place.name in scopes and not place.is_symlink()]

    def remove_empty_exports(self) -> None:
        for folder in [*(self.path / EXPORT).glob("*/"), self.path / EXPORT]:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def clear(self) -> None:
        """Delete the job. While it has checkpoints, they stand in for its record, so they go last."""
        for path in [self.path / RECORD, *reversed(self.job_files())]:
            if os.path.lexists(path):
                with files.naming_failures(path):
                    files.remove(path.rename(temporary_name(path)))  # renamed, so that a kill cannot leave half of it
        self.remove_empty_exports()

    def refuse_foreign_files(self) -> None:
        """For a new job. Other files, such as a scheduler's output, may share the folder."""
        for name in (RECORD, *_OWN):
            if (self.path / name).exists():
                self._is_foreign = True
                raise UsageError(
                    f"{self.path} holds {name} but no readable parmod job. Choose another {caller.option('jobdir')}."
                )
        if run := min(self.study_runs(), default=None):
            raise UsageError(
                f"{self.path} holds a study, with runs such as {run.name}. Give its --seeds and --vary again, or "
                f"choose another {caller.option('jobdir')}."
            )

    def study_runs(self) -> list[Path]:
        return [path.parent for path in self.path.glob(f"*seed=[0-9]*/{RECORD}")]

    def lock(self) -> None:
        """The kernel drops this lock with its process, and a file server drops it with its node."""
        self._created = [path for path in (self.path / LOCK, self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            kind = ParmodError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else UsageError
            raise kind(f"Cannot use {self.path} as a job folder: {error.strerror}.") from error
        deadline = time.monotonic() + _LOCK_PATIENCE_S
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                os.close(descriptor)
                raise UsageError(
                    f"Another job is running in {self.path}. Stop it, or choose another {caller.option('jobdir')}."
                )
            time.sleep(0.05)
        self._lock, self._opened = descriptor, os.open(self.path, os.O_RDONLY)
        self._identity = os.fstat(self._opened)

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    def is_in_place(self) -> bool:
        """Whether `path` still leads to the folder that was locked."""
        try:
            return self._lock is None or os.path.samestat(self.path.stat(), self._identity)
        except OSError:
            return False

    def require_in_place(self) -> None:
        if not self.is_in_place():
            raise FolderMovedError(f"{self.path} was moved or deleted while its job was running.")

    def follow_move(self) -> bool:
        """Take the folder's new path. Returns False if it has none, or the system does not tell."""
        old = self.path
        with contextlib.suppress(OSError):
            self.path = Path(f"/proc/self/fd/{self._opened}").readlink()
        if not self.is_in_place():
            self.path = old
            return False
        self.checkpoints, self._created = Checkpoints(self.path), []
        return True

    def unlock(self) -> None:
        if self._lock is None:
            return
        has_started = (self.path / RECORD).exists() and not self._is_foreign
        if not has_started and self.is_in_place():  # so leave no trace
            for path in self._created:
                with contextlib.suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a child that an env forked shares it
        os.close(self._lock)
        os.close(self._opened)
        self._lock = None

    def is_in_use(self) -> bool:
        try:
            with (self.path / LOCK).open("rb") as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def summary(self) -> Summary:
        record = self.require_record()
        manifests = [checkpoint.manifest for checkpoint in self.checkpoints.newest_first() if checkpoint.manifest]
        was_killed = record["status"] == "running" and not self.is_in_use()
        return summarise(str(self.path), record | ({"status": "stopped"} if was_killed else {}), manifests)


def exported_in(place: Path) -> list[str]:
    """The names that an export has written there. A user's own policy.tflite may lie beside them."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        described = json.loads((place / DESCRIPTION).read_bytes())
        if described.keys() >= {"inputs", "outputs"}:
            formats = described.get("formats", ("onnx", "saved_model"))
            return [*(name for kind, name in EXPORTED.items() if kind in formats), DESCRIPTION]
    return []


def has_score(best: dict[str, Any] | None) -> bool:
    """Whether `best` is a real evaluation. Its return is None in a job without an env."""
    return bool(best and (best["mean_return"] is None or math.isfinite(best["mean_return"])))


def why_no_best(job: dict[str, Any]) -> str:
    """`job` has its stored settings."""
    if job["constraints"] and job["eval_every"]:
        limits = " and ".join(f"{key} at or under {limit:g}" for key, limit in job["constraints"].items())
        return f"no evaluation has confirmed that it keeps {limits}. Its {LOG} has their costs"
    metric = job["best_by"]
    return "it was never evaluated" + ("" if metric == "eval_return" else f", or never had {metric} there")


def summarise(place: str, record: dict[str, Any], manifests: list[dict[str, Any]]) -> Summary:
    newest = manifests[0] if manifests else {}
    best = newest.get("best")
    return Summary(
        jobdir=place,
        status=record["status"],
        env_steps=newest.get("env_steps", 0),
        round=newest.get("round", 0),
        exact=record["exact"],
        digest=newest.get("digest"),
        resumed_from=record["resumed_from"],
        best=best if has_score(best) else None,
        error=record["error"],
        checkpoints=[manifest["env_steps"] for manifest in reversed(manifests)],
        settings={key: part for key, part in without_secrets(record["settings"]).items() if key != IMPLIED},
        init_from=secrets.hidden(record["init_from"]),
        dataset=newest.get("dataset"),
        seconds=newest.get("seconds") if newest.get("round") else None,
    )


def read_whole(folder: JobFolder, *, best: bool) -> tuple[Checkpoint, dict[str, bytes]]:
    """The newest or the best checkpoint, and its files but the buffers'. The job may be running."""
    folder.require_record()
    candidates, latest = folder.checkpoints.newest_first(), -1
    while newest := next(candidates, None):
        checkpoint, latest = newest, max(latest, newest.round)
        if best and newest.manifest:
            if not has_score(newest.manifest["best"]):
                cause = why_no_best(newest.manifest["settings"]["job"])
                raise UsageError(f"The job in {folder.path} has no best checkpoint, because {cause}.")
            checkpoint = read_checkpoint(folder.checkpoints.folder(newest.manifest["best"]["round"]))
        states = folder.checkpoints.read_states(checkpoint)
        if not checkpoint.problems:
            return checkpoint, states
        if checkpoint.was_pruned and next(folder.checkpoints.newest_first(), newest).round > latest:
            candidates = folder.checkpoints.newest_first()
        else:
            logger.warning("Passing over a damaged checkpoint: %s.", checkpoint.problems[0])
    raise ParmodError(f"{folder.path} has no whole checkpoint.")


def read_at(folder: JobFolder, env_steps: int) -> tuple[Checkpoint, dict[str, bytes]]:
    """Like `read_whole`, for the checkpoint with these steps and no other."""
    folder.require_record()
    kept = {one.manifest["env_steps"]: one for one in folder.checkpoints.newest_first() if one.manifest}
    if env_steps not in kept:
        raise UsageError(
            f"{folder.path} has no checkpoint at {env_steps} steps, only at {', '.join(map(str, sorted(kept)))}. "
            "The settings checkpoint_every and keep_checkpoints decide which there are."
        )
    states = folder.checkpoints.read_states(kept[env_steps])
    if problems := kept[env_steps].problems:
        raise ParmodError(f"The checkpoint at {env_steps} steps is not whole: {problems[0]}.")
    return kept[env_steps], states


def whole_checkpoint(folder: JobFolder, *, best: bool) -> Checkpoint:
    return read_whole(folder, best=best)[0]


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        logger.warning("This file system has no locks, so nothing stops a second job from using the folder.")
    return True

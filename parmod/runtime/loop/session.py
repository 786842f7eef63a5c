"""Starts or resumes a job in its folder, and sees it to an end."""

import contextlib
import logging
import math
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex
from typing import TYPE_CHECKING, Any, TypeVar

from parmod.runtime.checkpoints import copies, overwritten_job
from parmod.runtime.checkpoints.backup import Backups
from parmod.runtime.checkpoints.folder import FolderMovedError, JobFolder
from parmod.runtime.checkpoints.format import FORMAT, Checkpoint, choose_checkpoint
from parmod.runtime.checkpoints.job_log import JobLog
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop import code_digests
from parmod.runtime.loop.inherited_settings import with_inputs_of
from parmod.runtime.loop.resume_checks import (
    Found,
    edits_since,
    find_job,
    is_new_source,
    job_to_overwrite,
    note_resume,
    refuse_shared_place,
    require_allowed,
    require_same_data,
    require_same_results,
    resolve_for_resume,
)
from parmod.runtime.loop.time_split import described_time
from parmod.runtime.loop.tracker_processes import Followers, require_trackers
from parmod.runtime.placements import open_placement
from parmod.runtime.placements.base import Placement
from parmod.stores import StoreError
from parmod.system import libraries, machine
from parmod.system.signals import Stopper
from parmod.system.temporary import remove_abandoned, remove_abandoned_scratch
from parmod.utils import caller
from parmod.utils.errors import HostLostError, ParmodError, UsageError
from parmod.utils.secrets import scrubbed
from parmod.utils.settings import as_strict_json

if TYPE_CHECKING:
    from parmod.runtime.loop.trainer import Trainer

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class StartOptions:
    """Choices that hold for one start, and are not stored with the job."""

    max_minutes: float | None = None
    allow_changes: bool = False
    init_from: str | None = None
    skip_lost_segments: bool = False
    owns_process: bool = False  # it may then end the process when a stop takes too long
    overwrite: bool = False
    submission: str | None = None  # names a scheduler's job, which overwrites only once however often it starts
    code: code_digests.Digests | None = None  # what a study or a search began with


class Session:
    """One start of a job. It writes nothing until the settings, the modules and the checkpoint have all loaded."""

    def __init__(self, job: JobSpec, options: StartOptions, stopper: Stopper | None = None) -> None:
        self._job, self._options = job, options
        self._stopper = stopper or Stopper(None, owns_process=False)
        self.folder = JobFolder(job.folder)
        self.trainer: Trainer | None = None
        self._record: dict[str, Any] = {}
        self._log = JobLog()
        self._placement: Placement | None = None
        self._restarts = 0
        self._status = "stopped"
        self._followers = Followers(self.folder)
        self._replaces_a_job = False
        self._running = contextlib.ExitStack()
        self.backups = Backups(self.folder.path, job.mirror, lambda: self._stopper.reason)

    def open(self) -> None:
        """Build and restore the job. `trainer` is then ready to advance, or is None if the job had already finished."""
        self.folder.lock()
        found = self._find()
        self._resolve(found)
        old = self._with_new_id(found) if self._is_diverging_copy(found) else found.record
        self.backups.open(self.resolved.config)
        if old and (old["has_checkpoint"] or any(self.folder.checkpoints.newest_first())):
            self._resume(old, found)
        else:
            self._launch(self._new_record(old) | {"has_checkpoint": False, "init_from": None}, None, [])

    def _find(self) -> Found:
        overwritten_job.settle(self.folder)
        if not self._options.overwrite:
            return find_job(self._job, self.folder, self.backups)
        self._replaces_a_job = job_to_overwrite(self._job, self.folder)
        return Found(None, "")

    def _resolve(self, found: Found) -> None:
        options = self._options
        if old := found.record:
            libraries.use_onednn(old["onednn"])
            self.resolved = resolve_for_resume(
                self._job, old["settings"], found.place, allow_changes=options.allow_changes, given=old["given"]
            )
        else:
            self.resolved = resolve(self._job)
            if options.init_from:
                self.resolved = with_inputs_of(os.fspath(options.init_from), self._job, self.resolved)
        self._code = self._running.enter_context(code_digests.reading(self.resolved, self._job.callbacks))
        if edited := code_digests.edited(options.code, self._code):
            raise UsageError(
                f"The code of {' and '.join(edited)} is not what the command began with. Its file has been edited, or "
                "the script changes a value in an imported module, which does not reach other processes."
            )
        self._stopper.grace_seconds = self.resolved.config.grace_seconds
        require_trackers(self.resolved.config)

    def _resume(self, old: dict[str, Any], found: Found) -> None:
        options = self._options
        checkpoint, damaged = self._choose_checkpoint()
        edits = edits_since(checkpoint.manifest, self._code, options.init_from)
        drops_source = old["asks_for_init_from"] and not (options.init_from or self._job._is_from_folder)
        changes = edits + ["init_from, which is no longer given"] * drops_source
        require_allowed(changes, found.place, allow_changes=options.allow_changes)

        from parmod.runtime.loop.trainer import Progress

        if damaged or not Progress.of(checkpoint, self._code).is_finished(self.resolved.config.steps):
            self._launch(self._new_record(old) | {"has_checkpoint": True}, checkpoint, damaged)
            return
        require_same_data(self.resolved, checkpoint)
        require_same_results(self.resolved, checkpoint, self._code, edits)
        self._confirm_finished(old, checkpoint, is_copy=old is not found.record)

    def _confirm_finished(self, old: dict[str, Any], checkpoint: Checkpoint, *, is_copy: bool) -> None:
        """Complete any pruning, uploads and tracking. The stored settings stay, but for a copy's stores."""
        config = self.resolved.config
        logger.info("The job in %s has already finished.", self.folder.path)
        if checkpoint.manifest["env_steps"] < config.steps:
            logger.info(
                "A callback ended it. It goes on with other callbacks, or with other %s.", caller.option("steps")
            )
        if old["status"] != "finished":  # it was killed while tidying up
            self.folder.checkpoints.prune(config.keep_checkpoints)
        settings = old["settings"]
        if is_copy:
            stores = {key: self.resolved.stored()["job"][key] for key in ("store", "policy_store")}
            settings = settings | {"job": settings["job"] | stores}
        self._finish(old | {"home": copies.home_of(self.folder), "settings": settings}, "finished")
        self._followers.start(config, old["id"])

    def _new_record(self, old: dict[str, Any] | None) -> dict[str, Any]:
        """The job.json of this start."""
        new = {"format": FORMAT, "id": token_hex(8), "exact": True, "resumed_from": []}
        record = old or new | {"preset": list(self.resolved.preset)}
        asked_before = bool(old and old["asks_for_init_from"])
        return record | {
            "status": "running",
            "error": None,
            "home": copies.home_of(self.folder),
            "settings": self.resolved.stored(),
            "given": self.resolved.given,
            "onednn": machine.describe_machine()["onednn"],
            "asks_for_init_from": asked_before if self._job._is_from_folder else bool(self._options.init_from),
            "submission": self._options.submission or record.get("submission"),
        }

    def _launch(self, record: dict[str, Any], checkpoint: Checkpoint | None, damaged: list[Checkpoint]) -> None:
        self.resolved.require_room()
        self._placement = self._open_placement()
        self._start(record, checkpoint, damaged)

    def _is_diverging_copy(self, found: Found) -> bool:
        """Whether the folder is a copy that needs a new id. One from another disk counts as a copy once it changes."""
        if found.is_another_job or not (found.is_away and found.record and self._options.allow_changes):
            return found.is_another_job
        if self.resolved.changes_since(found.record["settings"]):
            return True
        newest = next((one.manifest for one in self.folder.checkpoints.newest_first() if one.manifest), None)
        return bool(newest and edits_since(newest, self._code, self._options.init_from))

    def _with_new_id(self, found: Found) -> dict[str, Any]:
        assert found.record is not None
        refuse_shared_place(found)
        logger.info("%s is a copy, so it goes on as a job of its own.", found.place)
        return found.record | {"id": token_hex(8), "copied_from": found.record["id"]}

    @property
    def way_on(self) -> str:
        without = f", without {caller.switch('overwrite')}," if self._options.overwrite else ""
        return f"Run it again{without} to go on."

    def _open_placement(self) -> Placement:
        threads = self.resolved.config.threads
        if not libraries.loading_fixed_other_threads(threads):
            libraries.set_threads(threads)
        elif self.resolved.config.placement != "ray":
            from parmod.runtime.placements.process import ProcessPlacement

            logger.warning(
                "pm.load started TensorFlow with other than %d threads, so this job runs in children.", threads
            )
            return ProcessPlacement(self.resolved, learns_in_driver=False)
        return open_placement(self.resolved)

    def _finish(self, record: dict[str, Any], status: str) -> None:
        """Upload the last checkpoint, and only then write the status."""
        final = record | {"status": status, "error": None, "settings": as_strict_json(record["settings"])}
        self.backups.finish_uploads(self.folder.checkpoints, self.resolved.config.keep_checkpoints, final)
        self._status = status
        if final != self.folder.read_record():
            self.folder.write_record(final)

    def _choose_checkpoint(self) -> tuple[Checkpoint, list[Checkpoint]]:
        return choose_checkpoint(self.folder.checkpoints, skip_lost_segments=self._options.skip_lost_segments)

    def _start(self, record: dict[str, Any], checkpoint: Checkpoint | None, damaged: list[Checkpoint]) -> None:
        from parmod.runtime.loop.init_from import initialise_from
        from parmod.runtime.loop.trainer import Trainer

        assert self._placement is not None
        self.trainer = Trainer(self._placement, self.folder, record, self._job.callbacks, self.backups, self._code)
        self.trainer.read_data(checkpoint)
        if checkpoint:
            self.trainer.restore(checkpoint)
            note_resume(record, checkpoint, self.trainer.machine(), self.trainer.env_failures, self.trainer.other_flaws)
        source = self._options.init_from
        if source and (not checkpoint or is_new_source(checkpoint.manifest, source)):
            record["exact"] &= not checkpoint
            record["init_from"] = initialise_from(self.trainer, os.fspath(source))
        if notice := self.trainer.collector.inexact_notice or self.trainer.hosts.inexact_notice():
            record["exact"] = False
            logger.info("%s", notice)
        if self._replaces_a_job:
            overwritten_job.set_aside(self.folder)
            self._replaces_a_job = False
        self.folder.write_record(record)
        self._record = record
        self._log.write_to(self.folder)
        remove_abandoned(self.folder.path)
        remove_abandoned_scratch()
        for one in damaged:
            place = self.folder.checkpoints.set_aside(one)
            logger.warning("A damaged checkpoint was moved to %s: %s.", place, "; ".join(one.problems[:3]))
        if team := self.resolved.team:
            logger.info("%s", team.described())
        self.trainer.begin()
        if not record["has_checkpoint"]:
            self._update_record(has_checkpoint=True)
        self._followers.start(self.resolved.config, record["id"])

    def _update_record(self, **changes: Any) -> None:
        self._record |= changes
        self.folder.write_record(self._record)

    def train(self, stopper: Stopper, observe: Callable[["Trainer"], None]) -> None:
        grace = stopper.grace_seconds = self.resolved.config.grace_seconds
        while self._record and (self.trainer or not stopper.reason):
            try:
                trainer = self.trainer or self._roll_back()
                self._play_rounds(trainer, stopper, observe)
                stopper.grace_seconds = math.inf  # a large save or upload must be let finish
                seconds = trainer.checkpoint().manifest["seconds"]
            except HostLostError as error:
                stopper.grace_seconds = grace
                if stopper.was_signalled():
                    raise
                self._note_loss(error)
                continue
            if seconds and trainer.progress.round:
                logger.info("Time: %s", described_time(seconds))
            if not trainer.is_finished:
                logger.info("Stopped by %s at %d steps. %s", stopper.reason, trainer.progress.env_steps, self.way_on)
            self._finish(self._record, "finished" if trainer.is_finished else "stopped")
            return

    def _play_rounds(self, trainer: "Trainer", stopper: Stopper, observe: Callable[["Trainer"], None]) -> None:
        try:
            while not trainer.is_finished and not stopper.reason:
                self.folder.require_in_place()
                trainer.advance()
                self._followers.pass_on_warnings()
                observe(trainer)
        except StoreError:
            if self.resolved.config.mode != "async":  # then it is the user's own store, in the middle of a round
                raise
            trainer.checkpoint()
            if not stopper.reason:
                raise

    @property
    def has_begun(self) -> bool:
        return bool(self._record.get("has_checkpoint"))

    def stop_at_last_checkpoint(self) -> None:
        self._stopper.grace_seconds, grace = math.inf, self._stopper.grace_seconds
        try:
            self._finish(self._record, "stopped")
        finally:
            self._stopper.grace_seconds = grace

    def follow_folder(self) -> FolderMovedError:
        """Save what can be saved where the folder has gone. Workers and modules know only its old path."""
        old = self.folder.path
        self.backups.stop_uploads()
        if not self.folder.follow_move():
            self._record = {}
            return FolderMovedError(f"{old} was deleted, or moved to another disk, while its job was running.")
        if self.trainer and self.trainer.is_between_rounds:
            with contextlib.suppress(ParmodError):
                self.trainer.checkpoint()
        return FolderMovedError(
            f"{old} was moved to {self.folder.path}, so its job has stopped there, at "
            f"{self.folder.summary().env_steps:,} steps. Resume it in the new place."
        )

    def recovering(self, work: Callable[["Trainer"], T]) -> T:
        """Do `work`, and do it again from the last checkpoint if a worker or module is lost meanwhile."""
        while True:
            try:
                return work(self.trainer or self._roll_back())
            except HostLostError as error:
                self._note_loss(error)

    def _note_loss(self, error: HostLostError) -> None:
        self._restarts += 1
        if self._restarts > self.resolved.config.max_restarts:
            raise HostLostError(f"{error}, and max_restarts={self.resolved.config.max_restarts} is used up.") from error
        logger.warning("%s, so the job goes back to its last checkpoint.", error)
        trainer, self.trainer = self.trainer, None
        if trainer:
            trainer.close()

    def _roll_back(self) -> "Trainer":
        """Rebuild every worker and learner from the last checkpoint, since the survivors are ahead of it too."""
        self._start(self._record, *self._choose_checkpoint())
        assert self.trainer is not None
        return self.trainer

    def close(self, error: BaseException | None = None) -> None:
        is_failure = isinstance(error, Exception) and (self._record or not isinstance(error, UsageError))
        status = "failed" if is_failure and not isinstance(error, FolderMovedError) else self._status
        try:
            if self._record and error and status == "failed":
                logger.error("The job failed.\n%s", "".join(traceback.format_exception(error)).rstrip())
                cause = scrubbed(str(error))[-2000:]  # that of another process ends its traceback
                with contextlib.suppress(OSError):  # a full disk may be the failure itself
                    self._update_record(status=status, error=f"{type(error).__name__}: {cause}")
            elif self._record:
                self._update_record(status=status)
        finally:
            with contextlib.ExitStack() as closing:  # in reverse, and all even if one fails
                closing.callback(remove_abandoned_scratch)  # of this job's own children
                closing.callback(self.folder.unlock)
                if self.folder.is_locked and self.folder.is_in_place():
                    closing.callback(overwritten_job.settle, self.folder, has_failed=status == "failed")
                closing.callback(self._running.close)
                closing.callback(self._log.close)
                closing.callback(self._followers.close, status)
                closing.callback(self.backups.close, status)
                if self._placement:
                    closing.callback(self._placement.close)
                if self.trainer:
                    closing.callback(self.trainer.close)

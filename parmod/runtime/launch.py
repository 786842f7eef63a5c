"""Starts or resumes a job in its folder, and sees it to an end."""

import contextlib
import logging
import math
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from parmod.runtime.checkpoints import FORMAT, Checkpoint, choose_checkpoint
from parmod.runtime.code_digests import code_digests
from parmod.runtime.durability import record_from, refuse_another_job
from parmod.runtime.job import Job
from parmod.runtime.job_log import JobLog
from parmod.runtime.jobdir import JobFolder, Summary
from parmod.runtime.placements.base import HostLostError, Placement, open_placement
from parmod.runtime.plan import make_plan
from parmod.runtime.remotes import Remotes
from parmod.runtime.resuming import note_finished, note_resume, plan_to_resume
from parmod.runtime.stopping import Stopper
from parmod.stores.parameters import redact
from parmod.utils import libraries
from parmod.utils.errors import UsageError
from parmod.utils.settings import as_strict_json

if TYPE_CHECKING:
    from parmod.runtime.run import Run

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


class Launch:
    """One start of a job. It writes nothing until the settings, the modules and the checkpoint have all loaded."""

    def __init__(self, job: Job, options: StartOptions) -> None:
        self._job, self._options = job, options
        self.folder = JobFolder(job.folder)
        self.run: Run | None = None
        self._record: dict[str, Any] = {}
        self._log = JobLog()
        self._placement: Placement | None = None
        self._restarts = 0
        self._place = str(self.folder.path)
        self._status = "stopped"
        self.remotes = Remotes(self.folder.path, job.mirror)

    def open(self) -> None:
        """Afterwards `run` is ready to advance, or is None if the job had already finished."""
        self.folder.lock()
        old = self._find_job()
        if old:
            libraries.use_onednn(old.get("onednn", "default"))
            allow_changes = self._options.allow_changes
            self.plan = plan_to_resume(self._job, old["settings"], self._place, allow_changes=allow_changes)
        else:
            self.plan = make_plan(self._job)
        self._code = code_digests(self.plan, self._job.callbacks)
        self.remotes.open(self.plan.config)
        resumes = old is not None and (old["has_checkpoint"] or any(self.folder.checkpoints.newest_first()))
        checkpoint, damaged = self._choose_checkpoint() if resumes else (None, [])
        record: dict[str, Any] = {"format": FORMAT, "exact": True, "resumed_from": [], "id": secrets.token_hex(8)}
        record |= old or {}
        record |= {"settings": self.plan.stored(), "onednn": libraries.describe_machine()["onednn"]}
        record |= {"status": "running", "error": None, "has_checkpoint": resumes}
        source, origin = self._options.init_from, (record.get("init_from") or {}).get("source")
        if resumes and source and "init_from" in record and os.fspath(source) != origin:
            logger.warning("The job in %s has begun, so it takes nothing from %s.", self._place, redact(str(source)))
        if not resumes:
            record["init_from"] = None

        from parmod.runtime.run import Progress

        progress = checkpoint and Progress.of(checkpoint, self._code)
        if checkpoint and progress and old and not damaged and progress.is_finished(self.plan.config.steps):
            logger.info("The job in %s has already finished.", self.folder.path)
            if progress.env_steps < self.plan.config.steps:
                logger.info("A callback ended it. It goes on with other callbacks, or with other --steps.")
            note_finished(self.plan, checkpoint, self._code)
            if old["status"] != "finished":  # it was killed while tidying up
                self.folder.checkpoints.prune(self.plan.config.keep_checkpoints)
            self._finish(old, "finished")
            return
        self.plan.require_room()
        self._placement = self._open_placement()
        self._start(record, checkpoint, damaged)

    def _open_placement(self) -> Placement:
        threads = self.plan.config.threads
        if not libraries.loading_fixed_other_threads(threads):
            libraries.set_threads(threads)
        elif self.plan.config.placement != "ray":
            from parmod.runtime.placements.process import ProcessPlacement

            logger.warning(
                "pm.load started TensorFlow with other than %d threads, so this job runs in children.", threads
            )
            return ProcessPlacement(self.plan, learns_in_driver=False)
        return open_placement(self.plan)

    def _find_job(self) -> dict[str, Any] | None:
        """The record of the job, from whichever of the folder, the mirror and the store is furthest on."""
        if self.folder.read_record() is None:
            self.folder.refuse_foreign_files()
        self.remotes.pull_mirror()
        old = self.folder.read_record()
        url = self._job.given("store", str | None, old and old["settings"]["job"].get("store"))
        about = self.remotes.look_at_store(url)
        if about is None:
            return old
        if old is None:
            self._place = redact(url)
            return record_from(about)
        refuse_another_job(old, about["record"], redact(url))
        if about["manifests"][0]["round"] <= self.folder.summary().round:
            return old
        return record_from(about, places=old["settings"]["job"])

    def _finish(self, record: dict[str, Any], status: str) -> None:
        """The status is written only once the last checkpoint is wherever it has to be."""
        final = record | {"status": status, "error": None, "settings": as_strict_json(record["settings"])}
        self.remotes.finish_uploads(self.folder.checkpoints, self.plan.config.keep_checkpoints, final)
        self._status = status
        if final != self.folder.read_record():
            self.folder.write_record(final)

    def _choose_checkpoint(self) -> tuple[Checkpoint, list[Checkpoint]]:
        return choose_checkpoint(self.folder.checkpoints, skip_lost_segments=self._options.skip_lost_segments)

    def _start(self, record: dict[str, Any], checkpoint: Checkpoint | None, damaged: list[Checkpoint]) -> None:
        from parmod.runtime.run import Run
        from parmod.runtime.trained import initialise_from

        assert self._placement is not None
        self.run = Run(self._placement, self.folder, record, self._job.callbacks, self.remotes, self._code)
        if checkpoint:
            self.run.restore(checkpoint)
            note_resume(record, checkpoint, self.run.env_failures, self.run.other_flaws)
        elif self._options.init_from:
            record["init_from"] = initialise_from(self.run.team, os.fspath(self._options.init_from))
        if self.plan.config.mode == "async":
            record["exact"] = False
            logger.info("Async mode is not exact: its results depend on timing.")
        self.folder.write_record(record)
        self._record = record
        self._log.write_to(self.folder)
        for one in damaged:
            place = self.folder.checkpoints.set_aside(one)
            logger.warning("A damaged checkpoint was moved to %s: %s.", place, "; ".join(one.problems[:3]))
        self.run.begin()
        if not record["has_checkpoint"]:
            self._update_record(has_checkpoint=True)

    def _update_record(self, **changes: Any) -> None:
        self._record |= changes
        self.folder.write_record(self._record)

    def train(self, stopper: Stopper, observe: Callable[["Run"], None]) -> None:
        stopper.grace_seconds = self.plan.config.grace_seconds
        while self._record and (self.run or not stopper.reason):
            try:
                run = self.run or self._roll_back()
                while not run.is_finished and not stopper.reason:
                    run.advance()
                    observe(run)
                stopper.grace_seconds = math.inf  # a large save or upload must be let finish
                run.checkpoint()
            except HostLostError as error:
                self._note_loss(error)
                continue
            self._finish(self._record, "finished" if run.is_finished else "stopped")
            if not run.is_finished:
                logger.info("Stopped by %s at %d steps. Run it again to go on.", stopper.reason, run.progress.env_steps)
            return

    def recovering(self, work: Callable[["Run"], T]) -> T:
        """Do `work`, and do it again from the last checkpoint if a worker or module is lost meanwhile."""
        while True:
            try:
                return work(self.run or self._roll_back())
            except HostLostError as error:
                self._note_loss(error)

    def _note_loss(self, error: HostLostError) -> None:
        self._restarts += 1
        if self._restarts > self.plan.config.max_restarts:
            raise HostLostError(f"{error}, and max_restarts={self.plan.config.max_restarts} is used up.") from error
        logger.warning("%s, so the job goes back to its last checkpoint.", error)
        run, self.run = self.run, None
        if run:
            run.close()

    def _roll_back(self) -> "Run":
        """Everything is built anew, because the survivors are ahead of the checkpoint too."""
        self._start(self._record, *self._choose_checkpoint())
        assert self.run is not None
        return self.run

    def close(self, error: BaseException | None = None) -> None:
        is_failure = isinstance(error, Exception) and (self._record or not isinstance(error, UsageError))
        status = "failed" if is_failure else self._status
        try:
            if self._record and status == "failed":
                logger.error("The job failed.", exc_info=error)
                with contextlib.suppress(OSError):  # a full disk may be the failure itself
                    self._update_record(status=status, error=f"{type(error).__name__}: {error}"[:2000])
            elif self._record:
                self._update_record(status=status)
        finally:
            with contextlib.ExitStack() as closing:  # in reverse, and all even if one fails
                closing.callback(self.folder.unlock)
                closing.callback(self._log.close)
                closing.callback(self.remotes.close, status)
                if self._placement:
                    closing.callback(self._placement.close)
                if self.run:
                    closing.callback(self.run.close)


def run_job(job: Job, options: StartOptions, observe: Callable[["Run"], None] = lambda run: None) -> Summary:
    """`observe` is called after every round."""
    with Stopper(options.max_minutes, owns_process=options.owns_process) as stopper:
        launch = Launch(job, options)
        try:
            launch.open()
            launch.train(stopper, observe)
        except BaseException as error:
            launch.close(error)
            raise
        launch.close()
    return launch.folder.summary()

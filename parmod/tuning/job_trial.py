"""A job that trains from one result to the next. Each of its checkpoints is a job folder of its own."""

import contextlib
import inspect
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parmod.runtime.checkpoints.backup_targets import export_job
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.job_config import last_given
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.resume_checks import FinishedJobError
from parmod.runtime.loop.scores import in_place_of_a_return, ranked_returns
from parmod.runtime.loop.session import Session, StartOptions
from parmod.runtime.placements.rpc import CodeBundle
from parmod.system.temporary import scratch_prefix
from parmod.utils.errors import UsageError

if TYPE_CHECKING:
    from parmod.runtime.loop.trainer import Trainer

JobSource = JobSpec | Callable[..., JobSpec]
_DEFAULT_REPORTS = 20
_PENDING_RETURNS = "stretch.json"  # in a checkpoint: the returns and the reward since the last result


def report_interval(report_every: int | None, steps: int) -> int:
    return report_every or max(steps // _DEFAULT_REPORTS, 1)


def refuse_trackers(job: JobSpec) -> None:
    if last_given("tracker", job._layers) and resolve(job).config.tracker:
        raise UsageError("A search's trials cannot have a tracker, since they move, and copy each other's ids.")


class JobTrial:
    """The methods of a Trainable, kept apart from Ray's base class so that importing this needs no Ray."""

    bundle: CodeBundle
    report_every: int | None
    options = StartOptions(allow_changes=True)  # since PBT changes settings

    def setup(self, config: dict[str, Any]) -> None:
        self.bundle.enter_folder()  # Tune has moved to one of its own
        source = self.bundle.unpack()
        if not isinstance(source, JobSpec) and inspect.signature(source).parameters:
            self._job = source(dict(config))
        else:
            self._job = (source if isinstance(source, JobSpec) else source()).with_settings(**config)
        self._folder = Path(tempfile.mkdtemp(prefix=scratch_prefix()))
        self._session: Session | None = None
        self._last_mean: float | None = None
        self._returns: list[tuple[int, float]] = []  # since the last result, each after its round's env steps
        self._reward = 0.0

    def _open_session(self) -> Session:
        """The session, opened on first use, because Tune may load a checkpoint right after `setup`."""
        if self._session is None:
            job = self._job._with_job_settings(jobdir=self._folder, store=None)
            job.mirror = None
            refuse_trackers(job)
            if record := JobFolder(self._folder).read_record():  # after a PBT exploit, the donor's
                job = job._with_job_settings(seed=record["settings"]["job"]["seed"])
            self._session = Session(job, self.options)
            with contextlib.suppress(FinishedJobError):  # a donor at its very end has nothing left to change
                self._session.open()
        return self._session

    def step(self) -> dict[str, Any]:
        session = self._open_session()
        if session.trainer is None:  # restored at its very end
            manifest = next(session.folder.checkpoints.newest_first()).manifest
            return {
                "episode_return": manifest["episode_return"] or 0.0,
                "env_steps": manifest["env_steps"],
                "done": True,
            }
        until = self._next_report(session.trainer)
        return session.recovering(lambda trainer: self._result(self._train(trainer, until)))

    def _next_report(self, trainer: "Trainer") -> int:
        interval = report_interval(self.report_every, trainer.resolved.config.steps)
        return (trainer.progress.env_steps // interval + 1) * interval

    def _train(self, trainer: "Trainer", until: float, deadline: float = math.inf) -> "Trainer":
        """Train up to `until` steps, or to the first round that ends after the deadline."""
        progress, resolved = trainer.progress, trainer.resolved
        while self._returns and self._returns[-1][0] > progress.env_steps:  # a lost worker has rolled the job back
            self._returns.pop()
        while progress.env_steps < until and not trainer.is_finished:
            if rollout := trainer.advance():
                returns = ranked_returns(resolved.team, resolved.config, rollout.episodes)
                self._returns += [(progress.env_steps, float(value)) for value in returns]
                self._reward += float(rollout.batch["reward"].sum(0).mean())
            if time.monotonic() > deadline:
                break
        return trainer

    def _result(self, trainer: "Trainer") -> dict[str, Any]:
        if trainer.resolved.config.dataset:
            if (score := in_place_of_a_return(trainer.judge()[0], trainer.resolved.config)) is None:
                raise UsageError("This job has neither an env nor a heldout_loss to rank its trials by.")
            self._returns = [(0, score)]
        progress = trainer.progress
        best = {"best_eval_return": progress.best["mean_return"]} if progress.best and trainer.resolved.has_env else {}
        score = self._pop_mean_return(trainer)
        return {"episode_return": score, "env_steps": progress.env_steps, "done": trainer.is_finished} | best

    def _pop_mean_return(self, trainer: "Trainer") -> float:
        """The mean return since the last result. Before any episode has ended, the reward since then stands in."""
        self._last_mean = float(np.mean([value for _, value in self._returns])) if self._returns else self._last_mean
        choices = self._last_mean, trainer.progress.episode_return, self._reward
        self._returns, self._reward = [], 0.0
        return next(value for value in choices if value is not None)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        session = self._open_session()
        if session.trainer:
            session.trainer.checkpoint()
        status = "stopped" if session.trainer and not session.trainer.is_finished else "finished"
        record = session.folder.require_record() | {"status": status}
        export_job(self._folder, session.folder.checkpoints.prune(1), record, Path(checkpoint_dir))
        if status == "stopped":
            pending = [[value for _, value in self._returns], self._reward, self._last_mean]
            Path(checkpoint_dir, _PENDING_RETURNS).write_text(json.dumps(pending))

    def load_checkpoint(self, checkpoint: str) -> None:
        """The trial's settings win over the checkpoint's, since PBT has changed them by now."""
        self.cleanup()
        shutil.copytree(checkpoint, self._folder)
        self._load_pending_returns()

    def _load_pending_returns(self) -> None:
        saved = self._folder / _PENDING_RETURNS
        returns, self._reward, *mean = json.loads(saved.read_bytes()) if saved.exists() else ([], 0.0)
        self._last_mean = mean[0] if mean else None  # the second release stored none
        self._returns = [(0, value) for value in returns]

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        session, self._session, self._last_mean = self._session, None, None
        if session:
            session.close()
        shutil.rmtree(self._folder, ignore_errors=True)

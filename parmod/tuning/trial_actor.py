"""The Ray actor that trains a search's trials, one at a time and in short turns, so that it stops promptly."""

import contextlib
import dataclasses
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parmod.runtime.loop.session import StartOptions
from parmod.runtime.placements.ray_actors import prepare_actor_process
from parmod.runtime.placements.rpc import CodeBundle
from parmod.stores import StoreError
from parmod.system.temporary import scratch_prefix
from parmod.tuning.job_trial import JobTrial
from parmod.tuning.storage import SearchStorage
from parmod.tuning.trials import Criterion, Trial, as_score
from parmod.utils import secrets

if TYPE_CHECKING:
    from parmod.runtime.loop.trainer import Trainer

_TURN_SECONDS = 0.5


@dataclass(frozen=True)
class TrialSetup:
    """What all trials of a search share."""

    bundle: CodeBundle
    options: StartOptions
    report_every: int | None
    criterion: Criterion
    storage: SearchStorage


class SearchTrial(JobTrial):
    def __init__(self, setup: TrialSetup) -> None:
        self.bundle, self.report_every, self.options = setup.bundle, setup.report_every, setup.options
        self._storage, self._criterion = setup.storage, setup.criterion
        self._loaded: tuple[str, int | None] | None = None  # the trial and checkpoint that the job was loaded from

    def take_turn(self, trial: Trial, values: dict[str, Any], rung: float, *, is_last: bool = False) -> Trial:
        """Train briefly, and return the trial's record. It has a new checkpoint if a result is due or `is_last`."""
        try:
            if self._loaded != (trial.name, trial.checkpoint):
                if is_last:
                    return trial
                self._load(trial, values)
            return self._turn(trial, rung, is_last=is_last)
        except StoreError:
            raise
        except (Exception, SystemExit) as error:
            with contextlib.suppress(Exception):  # the first error is the one to report
                self.close()
            text = secrets.scrubbed("".join(traceback.format_exception_only(error)).strip())
            return dataclasses.replace(trial, status="failed", error=text)

    def close(self) -> None:
        if self._loaded:
            self._loaded = None
            self.cleanup()

    def _load(self, trial: Trial, values: dict[str, Any]) -> None:
        self.close()
        secrets.note(values)
        self.setup(values | {"job.seed": trial.seed})
        self._loaded = trial.name, trial.checkpoint
        if trial.saved_at:
            self._storage.fetch_job(trial.saved_at, self._folder)
            self._load_pending_returns()

    def _turn(self, trial: Trial, rung: float, *, is_last: bool) -> Trial:
        session = self._open_session()
        if (trainer := session.trainer) is None:
            return dataclasses.replace(trial, status="finished")
        until, deadline = min(self._next_report(trainer), rung), time.monotonic() + _TURN_SECONDS
        if not is_last:
            trainer = session.recovering(lambda trainer: self._train(trainer, until, deadline))
        env_steps, score = trainer.progress.env_steps, trial.score
        if env_steps >= until or trainer.is_finished:
            score = self._score(trainer, is_decisive=env_steps >= rung or trainer.is_finished)
        elif not is_last or env_steps == trial.env_steps:
            return trial
        with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as folder:
            self.save_checkpoint(folder)
            self._storage.send_job(Path(folder), trial.place_of(trial.next_checkpoint), trial.saved_at)
        self._loaded = trial.name, trial.next_checkpoint
        saved = dataclasses.replace(trial, checkpoint=trial.next_checkpoint, env_steps=env_steps, score=score)
        return dataclasses.replace(saved, status="finished") if trainer.is_finished else saved

    def _score(self, trainer: "Trainer", *, is_decisive: bool) -> float | None:
        """The trial's score. At a rung or at the end, an evaluation must be of the current weights."""
        training_return = self._pop_mean_return(trainer)
        if not self._criterion.needs_evaluation:
            return as_score(training_return)
        trainer.checkpoint()  # which flushes the metrics
        lines = trainer.folder.read_metrics()
        if is_decisive and self._criterion.last_evaluation(lines).get("env_steps") != trainer.progress.env_steps:
            lines.append(trainer.judge()[0])
        return self._criterion.score(lines)


class TrialActor(SearchTrial):
    def __init__(self, setup: TrialSetup, *, sees_gpus: bool) -> None:
        prepare_actor_process(sees_gpus=sees_gpus)
        super().__init__(setup)

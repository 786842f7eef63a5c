"""Turns a Job into a tune.Trainable. Each Tune checkpoint is a job folder of its own."""

import inspect
import json
import logging
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from parmod.runtime.checkpoints.backup_targets import export_job
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.job_config import first_store_timeout
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.scores import in_place_of_a_return, ranked_returns
from parmod.runtime.loop.session import Session, StartOptions
from parmod.runtime.placements.ray_cluster import import_ray, is_in_an_actor
from parmod.runtime.placements.rpc import CodeBundle
from parmod.tuning import stop_request
from parmod.tuning.resources import default_bundle, trial_resources
from parmod.tuning.trial_checkpoints import SharedSegments
from parmod.utils import devices, files
from parmod.utils.errors import UsageError
from parmod.utils.signals import take_signals_from_ray
from parmod.utils.temporary import scratch_prefix

logger = logging.getLogger(__name__)
JobSource = JobSpec | Callable[..., JobSpec]
_DEFAULT_REPORTS = 20
_STRETCH = "stretch.json"  # in a checkpoint between two results: what the next one has gathered so far
_LISTEN_SECONDS = 0.5


def report_interval(report_every: int | None, steps: int) -> int:
    return report_every or max(steps // _DEFAULT_REPORTS, 1)


def refuse_trackers(job: JobSpec) -> None:
    if any(key.lstrip(".") == "tracker" for layer in job._layers for key in layer) and resolve(job).config.tracker:
        raise UsageError("A search's trials cannot have a tracker, since they move, and copy each other's ids.")


class JobTrial:
    """The methods of a Trainable, kept apart from Ray's base class so that importing this needs no Ray."""

    bundle: CodeBundle
    report_every: int | None
    trial_id: str

    def setup(self, config: dict[str, Any]) -> None:
        self.bundle.enter_folder()  # Tune has moved to one of its own
        source = self.bundle.unpack()
        if not isinstance(source, JobSpec) and inspect.signature(source).parameters:
            self._job = source(dict(config))
        else:
            self._job = (source if isinstance(source, JobSpec) else source()).with_settings(**config)
        self._folder = Path(tempfile.mkdtemp(prefix=scratch_prefix()))
        self._session: Session | None = None
        self._return: float | None = None
        self._stretch: tuple[list[float], float] = [], 0.0  # returns and reward since the last result
        self._has_unsaved_steps = False

    def _opened(self) -> Session:
        """On first use, because Tune may load a checkpoint right after `setup`."""
        if self._session is None:
            job = self._job.with_settings(jobdir=self._folder, store=None)
            job.mirror = None
            refuse_trackers(job)
            if record := JobFolder(self._folder).read_record():  # after a PBT exploit, the donor's
                job = job.with_settings(seed=record["settings"]["job"]["seed"])
            self._session = Session(job, StartOptions(allow_changes=True))
            self._session.open()
        return self._session

    def step(self) -> dict[str, Any]:
        if stop_request.is_made() and not self._has_unsaved_steps:
            stop_request.heed(self.trial_id)
            return {}
        session = self._opened()
        if session.trainer is None:  # restored at its very end
            manifest = next(session.folder.checkpoints.newest_first()).manifest
            return {
                "episode_return": manifest["episode_return"] or 0.0,
                "env_steps": manifest["env_steps"],
                "done": True,
            }
        interval = report_interval(self.report_every, session.resolved.config.steps)
        until = (session.trainer.progress.env_steps // interval + 1) * interval
        self._has_unsaved_steps = True
        return session.recovering(lambda trainer: self._train(trainer, until - interval, until))

    def _train(self, trainer: Any, since: int, until: int) -> dict[str, Any]:
        returns, reward, listen_at = [*self._stretch[0]], self._stretch[1], 0.0
        while trainer.progress.env_steps < until and not trainer.is_finished:
            if time.monotonic() > listen_at:
                listen_at = time.monotonic() + _LISTEN_SECONDS
                if stop_request.is_made():  # only a result leads to a save, so this one tells a scheduler nothing new
                    self._stretch = returns, reward
                    return {"episode_return": self._score(trainer), "env_steps": since, "should_checkpoint": True}
            if rollout := trainer.advance():
                returns += ranked_returns(trainer.resolved.team, trainer.resolved.config, rollout.episodes)
                reward += float(rollout.batch["reward"].sum(0).mean())
        if trainer.resolved.config.dataset:
            if (score := in_place_of_a_return(trainer.judge()[0])) is None:
                raise UsageError("This job has neither an env nor a heldout_loss to rank its trials by.")
            returns = [score]
        self._return, self._stretch = float(np.mean(returns)) if returns else self._return, ([], 0.0)
        score = self._score(trainer, reward)
        has_return = trainer.progress.best and trainer.resolved.has_env
        best = {"best_eval_return": trainer.progress.best["mean_return"]} if has_return else {}
        return {"episode_return": score, "env_steps": trainer.progress.env_steps, "done": trainer.is_finished} | best

    def _score(self, trainer: Any, reward: float = 0.0) -> float:
        """Never NaN, which ASHA would not stop: before any episode has ended, the reward of this stretch stands in."""
        return next(value for value in (self._return, trainer.progress.episode_return, reward) if value is not None)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        session = self._opened()
        if session.trainer:
            session.trainer.checkpoint()
        status = "stopped" if session.trainer and not session.trainer.is_finished else "finished"
        record = session.folder.require_record() | {"status": status}
        export_job(self._folder, session.folder.checkpoints.prune(1), record, Path(checkpoint_dir))
        if any(self._stretch):
            files.write_json(Path(checkpoint_dir, _STRETCH), self._stretch)
        self._has_unsaved_steps = False

    def load_checkpoint(self, checkpoint: str) -> None:
        """The trial's settings win over the checkpoint's, since PBT has changed them by now."""
        self.cleanup()
        shutil.copytree(checkpoint, self._folder)
        saved = self._folder / _STRETCH
        self._stretch = tuple(json.loads(saved.read_bytes())) if saved.exists() else ([], 0.0)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        session, self._session, self._return = self._session, None, None
        if session:
            session.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class _InAnActor(SharedSegments, JobTrial):
    """The part of a trial that needs Tune's base class behind it."""

    resources: dict[str, float] | None

    def setup(self, config: dict[str, Any]) -> None:
        self._lacks_gpus = is_in_an_actor() and not import_ray().get_gpu_ids()
        if is_in_an_actor():
            take_signals_from_ray()
        if self._lacks_gpus:  # or all trials would take the first
            devices.hide_gpus()
        super().setup(config)

    def _opened(self) -> Session:
        is_new, session = self._session is None, super()._opened()
        if is_new and self._lacks_gpus and session.resolved.config.gpus and trial_resources(session.resolved)["gpu"]:
            logger.warning("The job sets gpus, but Tune gave its trial none. Ask for them with tune.with_resources.")
        return session

    def store_seconds(self) -> float:
        return first_store_timeout(self._job._layers)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        return cls.resources and import_ray("ray.tune").PlacementGroupFactory([cls.resources])


def as_trainable(job: JobSource, *, report_every: int | None = None) -> type:
    """A Trainable class whose config holds the job's settings, as in `{"lr": 1e-3, "model.lr": 1e-4}`.

    `job` may be a factory. One with an argument gets the config and applies it itself. A trial reports every
    `report_every` env steps, or 20 times in all. What is registered by now is known in every trial.
    """
    members: dict[str, Any] = {"bundle": CodeBundle.pack(job), "report_every": report_every, "resources": None}
    members |= {"resources": default_bundle(job)} if isinstance(job, JobSpec) else {}
    return type("parmod", (_InAnActor, import_ray("ray.tune").Trainable), members)


def register_trainable(name: str, trainable: Any) -> None:
    """Register a Job, a job factory, a Trainable class or a plain training function with Tune.

    A function is a job factory if it takes no argument or is annotated `-> Job`. Otherwise Tune calls it, and a Job
    that it returns is trained to its end, without checkpoints.
    """
    tune = import_ray("ray.tune")
    is_class = isinstance(trainable, type)
    if not (
        isinstance(trainable, JobSpec) or (issubclass(trainable, tune.Trainable) if is_class else callable(trainable))
    ):
        raise TypeError(f"{name!r} must be a Job, a job factory, a Trainable class or a function, not {trainable!r}.")
    if is_class:
        tune.register_trainable(name, _knowing_the_registry(trainable))
    elif isinstance(trainable, JobSpec) or _is_job_factory(trainable):
        tune.register_trainable(name, as_trainable(trainable))
    else:
        tune.register_trainable(name, _function_trainable(trainable))


def _is_job_factory(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    result = signature.return_annotation
    is_job = issubclass(result, JobSpec) if isinstance(result, type) else result in ("Job", "pm.Job", "parmod.Job")
    return is_job or not signature.parameters


def _knowing_the_registry(base: type) -> type:
    registered = CodeBundle.pack(None)

    def setup(self: Any, config: dict[str, Any]) -> None:
        registered.unpack()
        base.setup(self, config)  # type: ignore[attr-defined]

    return type(base.__name__, (base,), {"setup": setup})


def _function_trainable(function: Callable[..., Any]) -> Callable[..., Any]:
    registered = CodeBundle.pack(None)

    def train(config: dict[str, Any]) -> Any:
        registered.unpack()
        result = function(config)
        if inspect.isgenerator(result):
            for report in result:
                import_ray("ray.tune").report(report)
        elif isinstance(result, JobSpec):
            _train_to_the_end(result)
        else:
            return result

    return train


def _train_to_the_end(job: JobSpec) -> None:
    trial = JobTrial()
    trial.bundle, trial.report_every = CodeBundle.pack(job), None
    trial.setup({})
    try:
        while not (result := trial.step())["done"]:
            import_ray("ray.tune").report(result)
        import_ray("ray.tune").report(result | {"done": False})  # the function's return ends the trial
    finally:
        trial.cleanup()

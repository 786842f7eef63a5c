"""Turns a Job into a tune.Trainable. Each Tune checkpoint is a job folder of its own."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from parmod.runtime.config.job_config import first_store_timeout
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.session import Session
from parmod.runtime.placements.ray_cluster import import_ray, is_in_an_actor
from parmod.runtime.placements.rpc import CodeBundle
from parmod.system import devices
from parmod.system.signals import take_signals_from_ray
from parmod.tuning.job_trial import JobSource, JobTrial
from parmod.tuning.resources import default_bundle, trial_resources
from parmod.tuning.trial_checkpoints import SharedSegments
from parmod.utils import secrets
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)


class _TuneTrial(SharedSegments, JobTrial):
    """The part of a trial that needs Tune's base class behind it."""

    resources: dict[str, float] | None

    def setup(self, config: dict[str, Any]) -> None:
        self._lacks_gpus = is_in_an_actor() and not import_ray().get_gpu_ids()
        if is_in_an_actor():
            take_signals_from_ray()
        if self._lacks_gpus:  # or all trials would take the first
            devices.hide_gpus()
        super().setup(config)

    def _open_session(self) -> Session:
        is_new, session = self._session is None, super()._open_session()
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
    if isinstance(job, JobSpec):
        _refuse_secrets(job)
    members: dict[str, Any] = {"bundle": CodeBundle.pack(job), "report_every": report_every, "resources": None}
    members |= {"resources": default_bundle(job)} if isinstance(job, JobSpec) else {}
    return type("parmod", (_TuneTrial, import_ray("ray.tune").Trainable), members)


def _refuse_secrets(job: JobSpec) -> None:
    for settings in [*job._layers, *(recipe.settings for recipe in job.modules.values())]:
        if path := next(secrets.lacking(secrets.hidden(settings)), None):
            raise UsageError(
                f"{path} is secret, and Tune would write it into its folder. Give a function that builds the job and "
                "reads it from the environment, or use `parmod tune`."
            )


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
        tune.register_trainable(name, _with_registry(trainable))
    elif isinstance(trainable, JobSpec) or _is_job_factory(trainable):
        tune.register_trainable(name, as_trainable(trainable))
    else:
        tune.register_trainable(name, _function_trainable(trainable))


def _is_job_factory(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    result = signature.return_annotation
    is_job = issubclass(result, JobSpec) if isinstance(result, type) else result in ("Job", "pm.Job", "parmod.Job")
    return is_job or not signature.parameters


def _with_registry(base: type) -> type:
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

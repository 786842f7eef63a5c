"""The CPUs and GPUs that a trial asks Ray for."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import flatten
from parmod.runtime.placements.ray_actors import WORKERS, ray_requests
from parmod.system import devices
from parmod.tuning.space import Space

_DEVICE_SETTINGS = {"device", "devices"}
_RESOURCE_SETTINGS = {"cpus", "gpus", "workers", "learners", "placement", *_DEVICE_SETTINGS}


def trial_resources(resolved: ResolvedJob) -> dict[str, float]:
    """What a trial's own actor needs. Under the ray placement, its modules and workers ask for theirs."""
    config, requests = resolved.config, ray_requests(resolved)
    counts = {name: _host_count(config, name) * (config.placement != "ray") for name in requests}
    cpus = sum(counts[name] * requests[name]["num_cpus"] for name in config.cpus)
    gpus = sum(counts[name] * requests[name]["num_gpus"] for name in requests)
    return {"cpu": max(config.threads, cpus), "gpu": gpus if gpus <= 1 else math.ceil(gpus)}


def _host_count(config: JobConfig, name: str) -> int:
    return config.all_workers if name == WORKERS else config.placed_learners


def search_resources(
    job: JobSpec, space: Space, needs_of: Callable[[ResolvedJob], dict[str, float]] = trial_resources
) -> dict[str, float]:
    """The most that any trial needs."""
    varied = [key for key in space if _names([key]) & _RESOURCE_SETTINGS]
    jobs = [job, *(job.with_settings(**{key: value}) for key in varied for value in _extremes(space[key]))]
    needs = [needs_of(resolve(variant)) for variant in jobs]
    return {kind: max(need[kind] for need in needs) for kind in needs[0]}


def placed_resources(resolved: ResolvedJob) -> dict[str, float]:
    """The most that a trial's modules and workers ask for beside it, which they do under the ray placement."""
    config, requests = resolved.config, ray_requests(resolved)
    counts = {name: _host_count(config, name) * (config.placement == "ray") for name in requests}
    return {kind: sum(counts[name] * requests[name][f"num_{kind}s"] for name in requests) for kind in ("cpu", "gpu")}


def default_bundle(job: JobSpec) -> dict[str, float] | None:
    """A Trainable's default resources, or None without a GPU: Tune refuses a default beside `resources_per_trial`."""
    layers = [*job._layers, *(recipe.settings for recipe in job.modules.values())]
    if not _names(key for layer in layers for key, _ in flatten(layer)) & _DEVICE_SETTINGS:
        return None  # without resolving it, since it may be complete only with a trial's config
    resolved = resolve(job._with_job_settings(threads=job.given("threads", int, 1)))
    if not any(map(devices.is_gpu, resolved.config.devices.values())):
        return None
    return {kind.upper(): count for kind, count in trial_resources(resolved).items()}


def _names(keys: Iterable[str]) -> set[str]:
    return {part for key in keys for part in key.split(".")}


def _extremes(dimension: Any) -> list[Any]:
    return dimension if isinstance(dimension, list) else [dimension.high]

"""Runs or resumes a search with Tune's own searchers and schedulers, and ranks its trials."""

import contextlib
import copy
import json
import logging
import math
import os
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import learning_settings
from parmod.runtime.placements.ray_actors import require_gpus
from parmod.runtime.placements.ray_cluster import connected, import_ray
from parmod.tuning.resources import search_resources
from parmod.tuning.space import Range, SearchConfig, Space
from parmod.tuning.storage import EXPERIMENT, SearchStorage
from parmod.tuning.supervising import Supervisor
from parmod.tuning.trainable import as_trainable, report_interval
from parmod.utils import libraries
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.settings import as_strict_json
from parmod.utils.signals import Stopper

logger = logging.getLogger(__name__)
_PROGRESS_SECONDS = 10.0


@dataclass(frozen=True)
class Candidate:
    """One point of the space, over its seeds. `results` are Tune's, the best first."""

    values: dict[str, Any]
    results: list[Any]

    def mean(self, metric: str) -> float:
        return statistics.fmean(result.metrics[metric] for result in self.results)


@dataclass(frozen=True)
class Outcome:
    ranking: list[Candidate]
    failures: list[tuple[dict[str, Any], str]]
    is_complete: bool
    storage: SearchStorage | None = None


def _definition(job: JobSpec, search: SearchConfig, resolved: ResolvedJob) -> dict[str, Any]:
    described = as_strict_json({key: value for key, value in vars(search).items() if key != "parallel"})
    own = {"job": job.identity, "steps": resolved.config.steps, "seed": resolved.config.seed}
    if resolved.config.dataset:
        from parmod.runtime.loop.recorded import open_dataset

        with contextlib.closing(open_dataset(resolved, resolved.config.dataset)) as dataset:
            own["dataset"] = dataset.digest
    return described | own | {"settings": learning_settings(resolved.stored())}


def _claim(storage: SearchStorage, job: JobSpec, search: SearchConfig) -> tuple[JobSpec, ResolvedJob]:
    """Refuse a place that holds another search. One begun with fewer settings keeps the values that it had."""
    resolved = resolve(job)
    definition = _definition(job, search, resolved)
    stored = storage.definition(definition)
    if stored.get("job") == job.identity and stored["settings"].keys() < definition["settings"].keys():
        job, flat = job.with_settings(), stored["settings"].items()
        modules = {
            scope: {"config": {key.partition(".")[2]: value for key, value in flat if key.startswith(f"{scope}.")}}
            for scope in resolved.modules
        }
        job._earlier = {"job": {key: value for key, value in flat if "." not in key}, "modules": modules}
        resolved = resolve(job)
        definition = _definition(job, search, resolved)
        stored["settings"] = learning_settings(resolved.completed(job._earlier))
    if differing := [key for key, value in definition.items() if stored.get(key) != value]:
        raise UsageError(
            f"{storage.root} holds another search, which differs in {', '.join(differing)}. Choose another place."
        )
    return job, resolved


def _domain(tune: Any, dimension: list[Any] | Range) -> Any:
    if isinstance(dimension, list):
        return tune.choice(dimension)
    if dimension.whole:
        return (tune.lograndint if dimension.log else tune.randint)(int(dimension.low), int(dimension.high) + 1)
    return (tune.loguniform if dimension.log else tune.uniform)(dimension.low, dimension.high)


def _perturb_interval(search: SearchConfig, steps: int) -> int:
    return search.perturb_every or max(steps // 5, 1)


def _scheduler(tune: Any, search: SearchConfig, space: Space, steps: int) -> Any:
    if search.method == "asha":
        rungs = {"grace_period": search.grace_steps or max(steps // 8, 1), "reduction_factor": search.reduction}
        return tune.schedulers.ASHAScheduler(time_attr="env_steps", max_t=steps, **rungs)
    if search.method == "pbt":

        def stay_in_range(config: dict[str, Any]) -> dict[str, Any]:
            ranges = {key: own for key, own in space.items() if isinstance(own, Range)}
            return config | {key: type(config[key])(min(max(config[key], r.low), r.high)) for key, r in ranges.items()}

        return tune.schedulers.PopulationBasedTraining(
            time_attr="env_steps",
            perturbation_interval=_perturb_interval(search, steps),
            hyperparam_mutations={
                key: own if isinstance(own, list) else _domain(tune, own) for key, own in space.items()
            },
            custom_explore_fn=stay_in_range,
        )
    return None


def _checkpointing(tune: Any, search: SearchConfig, resolved: ResolvedJob) -> Any:
    if search.method != "pbt":
        return tune.CheckpointConfig(num_to_keep=4, checkpoint_frequency=1, checkpoint_at_end=True)
    # Tune prunes a donor's checkpoint even if another trial has yet to load it. So keep all, and write fewer.
    steps_per_result = max(report_interval(search.report_every, resolved.config.steps), resolved.steps_per_round)
    frequency = max(_perturb_interval(search, resolved.config.steps) // steps_per_result, 1)
    return tune.CheckpointConfig(num_to_keep=None, checkpoint_frequency=frequency, checkpoint_at_end=True)


def _progress(tune: Any, show: Callable[[str], None]) -> Any:
    class Progress(tune.Callback):
        shown_at = 0.0

        def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
            if time.monotonic() - self.shown_at >= _PROGRESS_SECONDS and trials:
                self.shown_at = time.monotonic()
                counts = {
                    state: sum(trial.status == state for trial in trials)
                    for state in ("TERMINATED", "RUNNING", "ERROR")
                }
                scores = [
                    trial.last_result["episode_return"] for trial in trials if "episode_return" in trial.last_result
                ]
                best = f", best return {max(scores):.1f}" if scores else ""
                show("{TERMINATED} trials done, {RUNNING} running, {ERROR} failed".format(**counts) + best)

    return Progress()


def _variants_in(tune: Any, root: str) -> Any:
    """In a search that has been moved, Tune would send the trials that it has yet to begin to the old place."""

    class Variants(tune.search.BasicVariantGenerator):
        def next_trial(self) -> Any:
            if trial := super().next_trial():
                storage = copy.copy(trial.storage)
                storage.storage_fs_path = root
                trial.set_storage(storage)
            return trial

    return Variants


def run_search(
    job: JobSpec, search: SearchConfig, space: Space, place: str | Path, show: Callable[[str], None]
) -> Outcome:
    resolved = resolve(job)
    resolved.require_room()
    with Stopper(None, owns_process=True) as stopper:
        stopper.grace_seconds = resolved.config.grace_seconds
        storage = SearchStorage(place, resolved.config.store_timeout)
        job, resolved = _claim(storage, job, search)
        try:
            return _search(job, resolved, search, space, Supervisor(stopper, storage, resolved.config), show)
        except Exception:
            if stopper.was_signalled():  # it has ended Ray too
                return Outcome([], [], is_complete=False)
            raise


def _search(
    job: JobSpec,
    resolved: ResolvedJob,
    search: SearchConfig,
    space: Space,
    supervisor: Supervisor,
    show: Callable[[str], None],
) -> Outcome:
    tune, config = import_ray("ray.tune"), resolved.config
    filesystem, root = supervisor.storage.filesystem, supervisor.storage.root
    if resolved.team and len(resolved.team.sides) > 1 and not config.best_by.endswith("/eval_return"):
        logger.info(
            "Trials are ranked by the mean return of all agents. If those compete, set best_by=%s/eval_return.",
            resolved.team.scopes[0],
        )

    is_grid = search.method in ("grid", "asha")
    param_space = {
        k: tune.grid_search(v) if is_grid and isinstance(v, list) else _domain(tune, v) for k, v in space.items()
    }
    param_space["seed"] = tune.grid_search(list(range(config.seed, config.seed + search.seeds)))
    only_grid = is_grid and all(isinstance(dimension, list) for dimension in space.values())
    resources = search_resources(job, space)
    trainable = tune.with_resources(as_trainable(job, report_every=search.report_every), resources)
    # Tune saves its own state every 10 s or more, and a resumed search repeats what ended after that.
    os.environ.setdefault("TUNE_GLOBAL_CHECKPOINT_S", "1")
    os.environ.setdefault("TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S", "0")
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")  # each trial has parmod's own logs
    samples = search.samples or (1 if only_grid else 8)
    grids = [len(dimension) for dimension in space.values() if is_grid and isinstance(dimension, list)]
    trials = samples * search.seeds * math.prod(grids)
    draws = {"constant_grid_search": True, "random_state": config.seed, "max_concurrent": search.parallel or 0}
    cpus = max(libraries.usable_cores(), math.ceil(resources["cpu"] * (search.parallel or 1)))
    with connected(config.ray_cluster, cpus) as ray, supervisor:
        require_gpus(ray, resources["gpu"], is_local=config.ray_cluster is None)
        experiment = f"{root}/{EXPERIMENT}"
        if _has_state(tune, filesystem, experiment):
            show(f"Resuming the search in {root}.")
            tuner = tune.Tuner.restore(experiment, trainable, storage_filesystem=filesystem)
            tuner._local_tuner._tune_config.search_alg = _variants_in(tune, root)(**draws)
        else:
            tuner = tune.Tuner(
                trainable,
                param_space=param_space,
                tune_config=tune.TuneConfig(
                    metric="episode_return",
                    mode="max",
                    scheduler=_scheduler(tune, search, space, config.steps),
                    search_alg=tune.search.BasicVariantGenerator(**draws),
                    num_samples=samples,
                    reuse_actors=True,  # or every trial would import TensorFlow anew
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    name=EXPERIMENT,
                    storage_path=root,
                    storage_filesystem=filesystem,
                    checkpoint_config=_checkpointing(tune, search, resolved),
                    callbacks=[_progress(tune, show)],
                    verbose=0,
                ),
            )
        try:
            outcome = _rank(supervisor.fit(tuner), space, trials)
        except tune.TuneError as error:
            raise ParmodError(f"The search failed: {error}") from error
    return Outcome(
        outcome.ranking, outcome.failures, outcome.is_complete and not supervisor.has_cut, supervisor.storage
    )


def _has_state(tune: Any, filesystem: Any, experiment: str) -> bool:
    """Tune calls a search restorable from its first moment, before there is any state to restore."""
    if not tune.Tuner.can_restore(experiment, storage_filesystem=filesystem):
        return False
    listing = filesystem.get_file_info(import_ray("pyarrow.fs").FileSelector(experiment))
    return any(info.base_name.startswith("experiment_state") for info in listing)


def _describe(error: BaseException) -> str:
    """What the trial raised, with its notes, and without the tracebacks that Ray wraps around it."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return "".join(traceback.format_exception_only(error)).strip()


def _rank(grid: Any, space: Space, trials: int) -> Outcome:
    groups, failures = defaultdict(list), []
    begun = grid._experiment_analysis.trials
    for result, trial in zip(grid, begun, strict=True):
        values = {key: (result.config or {}).get(key) for key in space}
        if trial.status == trial.ERROR:
            failures.append((values, _describe(result.error) if result.error else f"see {result.path}/error.txt"))
        elif "episode_return" in (result.metrics or {}):
            groups[json.dumps(values, default=float)].append(result)
    candidates = [
        Candidate(json.loads(values), sorted(results, key=lambda result: -result.metrics["episode_return"]))
        for values, results in groups.items()
    ]
    ranking = sorted(candidates, key=lambda candidate: -candidate.mean("episode_return"))
    # Tune counts an interrupted trial as terminated, and leaves out those that it has not begun.
    ended = sum(trial.is_finished() for trial in begun)
    return Outcome(ranking, failures, ended >= trials)

"""Runs or resumes a search, and ranks its trials."""

import atexit
import contextlib
import faulthandler
import json
import logging
import math
import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.session import StartOptions
from parmod.runtime.placements.ray_actors import require_gpus
from parmod.runtime.placements.ray_cluster import connected
from parmod.runtime.placements.rpc import CodeBundle
from parmod.stores import StoreError
from parmod.stores.deadlines import FIRST_CONTACT_SECONDS
from parmod.system import machine
from parmod.system.signals import Stopper
from parmod.tuning.expected_code import common_to_trials, expected_elsewhere
from parmod.tuning.resources import placed_resources, search_resources
from parmod.tuning.schedulers import Asha, Pbt, Scheduler
from parmod.tuning.search_definition import AFRESH, claim
from parmod.tuning.search_state import SearchState
from parmod.tuning.space import SearchConfig, Space, draw_points, values_at
from parmod.tuning.storage import SearchStorage
from parmod.tuning.trial_actor import TrialSetup
from parmod.tuning.trial_pool import TrialPool
from parmod.tuning.trials import Criterion, Trial
from parmod.tuning.tune_trials import TuneTrials
from parmod.utils.errors import ParmodError, UsageError

logger = logging.getLogger(__name__)
_PROGRESS_SECONDS = 10.0


@dataclass(frozen=True)
class Candidate:
    """One point of the space, with a trial for each seed, the best first."""

    values: dict[str, Any]
    trials: list[Trial]

    @property
    def score(self) -> float | None:
        """The mean over its seeds. It is None if one of them has none, or has failed."""
        scores = [trial.score for trial in self.trials if trial.score is not None and trial.status != "failed"]
        return statistics.fmean(scores) if len(scores) == len(self.trials) else None


class Search:
    """A search over a job's settings. Use it within `opened`."""

    def __init__(self, job: JobSpec, config: SearchConfig, space: Space, show: Callable[[str], None]) -> None:
        self.job, self._config, self._space, self._show = job, config, space, show
        self._resolved = resolve(job)
        self._resolved.require_room()
        self._points = draw_points(config, space, self._resolved.config.seed)
        self._shown_at = time.monotonic()

    @property
    def criterion(self) -> Criterion:
        """A stored search keeps its own, so this may change when it is opened."""
        return Criterion.of(self._resolved.config)

    @property
    def has_constraints(self) -> bool:
        return bool(self._resolved.config.constraints)

    @contextlib.contextmanager
    def opened(self, place: str | Path, options: StartOptions) -> Iterator[None]:
        seconds = self._resolved.config.store_timeout
        self.storage = SearchStorage(place, min(seconds, FIRST_CONTACT_SECONDS))
        self._folder = JobFolder(self.storage.root) if self.storage.is_local else None
        with contextlib.ExitStack() as closing:
            if self._folder:
                self._folder.lock()
                closing.callback(self._folder.unlock)
            try:
                self._state = SearchState(self.storage, self._space)
            except StoreError as error:
                raise UsageError(f"Cannot use {self.storage.root} for the search: {error}") from None
            self.storage = self._state.storage = SearchStorage(place, seconds)
            try:
                self._load(options)
                yield
            except StoreError as error:
                self._require_in_place()
                if not self.storage.is_local:
                    atexit.register(_limit_pythons_exit)
                raise ParmodError(f"{str(error).rstrip('.')}. The trials keep what they last saved there.") from None

    def _load(self, options: StartOptions) -> None:
        claimed = claim(self._state, self.job, self._config, self._space, options)
        self.job, self._resolved = claimed.job, claimed.resolved
        self._code = expected_elsewhere(common_to_trials(claimed.definition["code"], self._space), self._resolved)
        old_trials = TuneTrials(self.storage, self.job, self._config, self._space, self.criterion)
        self._state.load(self._points, old_trials.completed)
        if claimed.changes and all(trial.status in ("finished", "pruned") for trial in self.trials):
            raise UsageError(
                f"The search in {self.storage.root} has finished, so its results do not reflect this change: "
                f"{', '.join(claimed.changes)}. Choose {AFRESH}."
            )
        self._state.resume(claimed.definition)
        if any(trial.env_steps for trial in self.trials):
            self._show(f"Resuming the search in {self.storage.root}.")
        for trial in self.trials:
            if trial.status == "failed" and options.allow_changes:  # the change may be its remedy
                trial.status, trial.error = "unfinished", ""
                self._state.save(trial)

    @property
    def trials(self) -> list[Trial]:
        return self._state.trials

    @property
    def is_complete(self) -> bool:
        return all(trial.status != "unfinished" for trial in self.trials)

    def run(self) -> None:
        """Run the trials until the search is complete, or is stopped."""
        team, config = self._resolved.team, self._resolved.config
        if team and len(team.sides) > 1 and config.best_by == "eval_return":
            logger.info(
                "Trials are ranked by the mean return of all agents. If those compete, set best_by=%s/eval_return.",
                team.scopes[0],
            )
        with Stopper(None, owns_process=True) as stopper:
            stopper.grace_seconds = config.grace_seconds
            try:
                if not self.is_complete:
                    self._run_trials(self._resolved, stopper)
            except Exception:
                if not stopper.was_signalled():  # which may have ended Ray too
                    raise
        if self.is_complete:  # if no trial has trained, a search that was to be overwritten stays
            self._state.drop_successor()

    def _run_trials(self, resolved: ResolvedJob, stopper: Stopper) -> None:
        config, parallel = resolved.config, self._config.parallel
        resources = search_resources(self.job, self._space)
        placed = search_resources(self.job, self._space, placed_resources)
        needs = {kind.upper(): count + placed[kind] for kind, count in resources.items() if count + placed[kind]}
        options = StartOptions(allow_changes=True, code=self._code)
        setup = TrialSetup(CodeBundle.pack(self.job), options, self._config.report_every, self.criterion, self.storage)
        cpus = max(machine.usable_cores(), math.ceil(needs["CPU"] * (parallel or 1)))
        with connected(config.ray_cluster, cpus) as ray:
            require_gpus(ray, needs.get("GPU", 0), is_local=config.ray_cluster is None)

            def capacity() -> int:
                if parallel and not any(placed.values()):
                    return parallel
                found = ray.cluster_resources()
                fitting = int(min(found.get(kind, 0) / count for kind, count in needs.items()))
                if any(placed.values()):  # more trials would leave no room for their modules and workers
                    return max(min(fitting, parallel or fitting), 1)
                return max(fitting + bool(config.ray_cluster), 1)  # one that waits makes a cluster grow

            scheduler = self._scheduler(config.steps, config.seed)
            pool = TrialPool(ray, self._state, self._space, scheduler, setup, config, resources, capacity, stopper)
            with contextlib.closing(pool):
                pool.run(self._report_progress)

    def _scheduler(self, steps: int, seed: int) -> Scheduler:
        if self._config.method == "asha":
            return Asha(self._state, self.criterion, self._config, steps)
        if self._config.method == "pbt":
            return Pbt(self._state, self.criterion, self._config, steps, self._space, seed)
        return Scheduler(self._state)

    def _require_in_place(self) -> None:
        if self._folder and not self._folder.is_in_place():
            raise ParmodError(
                f"{self._folder.path} was moved or deleted while its search was running. In a new place, the search "
                "resumes from its trials' last results."
            ) from None

    def _report_progress(self) -> None:
        self._require_in_place()
        if time.monotonic() - self._shown_at >= _PROGRESS_SECONDS:
            self._shown_at, counts = time.monotonic(), Counter(trial.status for trial in self.trials)
            best = max((trial.score for trial in self.trials), key=self.criterion.merit)
            self._show(
                f"{counts['finished'] + counts['pruned']} of {len(self.trials)} trials done, {counts['failed']} failed"
                + ("" if best is None else f", best {self.criterion.metric} {best:.4g}")
            )

    def ranking(self) -> list[Candidate]:
        """The candidates, best first. Those that trained to the end lead, since an early score may be luck."""
        by_point, merit = defaultdict[str, list[Trial]](list), self.criterion.merit
        for trial in sorted(self.trials, key=lambda trial: (trial.status != "finished", -merit(trial.score))):
            by_point[json.dumps(trial.point, sort_keys=True)].append(trial)
        candidates = [
            Candidate(values_at(self._space, trials[0].point), trials)
            for trials in by_point.values()
            if any(trial.env_steps and trial.status != "failed" for trial in trials)
        ]

        def order(candidate: Candidate) -> tuple[bool, bool, float]:
            is_cut_short = any(trial.status != "finished" for trial in candidate.trials)
            return candidate.score is None, is_cut_short, -merit(candidate.score)

        return sorted(candidates, key=order)


def _limit_pythons_exit() -> None:
    """Exit with status 1 after a second. At exit PyArrow waits for every open request, and lets no thread run."""
    faulthandler.dump_traceback_later(1, exit=True, file=os.open(os.devnull, os.O_WRONLY))

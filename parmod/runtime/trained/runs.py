"""Finds the jobs under folders, and the runs of studies and searches that failed before they had one."""

import functools
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.folder import RECORD, JobFolder, Summary
from parmod.runtime.config.job_config import HELD_OUT_LOSS, HELD_OUT_RETURN
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import IMPLIED, flat_settings
from parmod.runtime.trained.baselines import SUFFIX, Baseline
from parmod.runtime.trained.layouts import SEARCH, TRIAL, TRIALS, StudyRecord, is_trial_of, read_object
from parmod.utils.errors import UsageError, unknown
from parmod.utils.secrets import hidden

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    """A run that may have no job yet. The seeds of one combination in a study or a search have the same `setup`."""

    place: Path
    setup: str
    has_failed: bool = False


class Run:
    """One job among those that are compared. `place` is where it was found, which for a trial is above its folder."""

    def __init__(self, attempt: Attempt, folder: JobFolder) -> None:
        self.place, self.setup, self.folder = attempt.place, attempt.setup, folder
        self.summary: Summary = folder.summary()
        self.has_failed = self.summary.status == "failed" or (attempt.has_failed and self.summary.status == "stopped")
        self.identity = JobSpec.identity_of(self.summary.settings)
        self.settings = flat_settings(hidden(self.summary.settings))
        self.data: str = (self.summary.dataset or {}).get("sha256", "")
        self._record = folder.require_record()
        self.preset: list[str] | None = self._record["preset"]  # the settings that it gave, if that is known
        paths = self._record["given"].items()
        self.given = {path if owner in ("", "agent") else f"{owner}.{path}" for owner, own in paths for path in own}

    def complete_settings(self, of_others: Iterable[tuple[str, Any]]) -> None:
        """An old run lacks the settings that came later. It does not differ from a run that has their old values."""
        implied = self._record["settings"].get(IMPLIED, {}).values()
        for key, value in of_others:
            if key not in self.settings and any((key.rpartition(".")[2], value) in old.items() for old in implied):
                self.settings[key] = value

    @functools.cached_property
    def lines(self) -> list[dict[str, Any]]:
        return self.folder.read_metrics()

    @functools.cached_property
    def code(self) -> Any:
        """The digests of the user's code in its newest checkpoint."""
        newest = next(self.folder.checkpoints.newest_first(), None)
        return newest and newest.manifest.get("code")

    def curve(self, metric: str, axis: str = "env_steps") -> list[tuple[float, float]]:
        return [(line[axis], line[metric]) for line in self.lines if line.get(metric) is not None]


class Runs(list[Run]):
    """The runs that have a job. `unstarted` has those that failed before they had one."""

    def __init__(self, found: Collection[Run | Attempt | Path]) -> None:
        super().__init__(run for run in found if isinstance(run, Run))
        values = {repr(item): item for run in self for item in run.settings.items()}
        for run in self:
            run.complete_settings(values.values())
        self.unstarted = [attempt for attempt in found if isinstance(attempt, Attempt)]
        self.baselines = [Baseline.read(path) for path in found if isinstance(path, Path)]


def find_runs(places: Iterable[str | os.PathLike]) -> Runs:
    """The runs in `places`, each of which is a job, a trial, or a folder that holds some at any depth."""
    found: dict[Path, Run | Attempt | Path] = {}
    studies = functools.cache(_failed_and_outdated)
    for place in places:
        path = JobFolder(place).path
        runs = list(_runs_in(_attempt(path, studies(path.parent)[0]), set(), studies))
        if not runs:
            raise UsageError(f"There is no job in {os.fspath(place)}, or under it.")
        for run in runs:
            its_path = run if isinstance(run, Path) else run.folder.path if isinstance(run, Run) else run.place
            found.setdefault(its_path.resolve(), run)
    if not (result := Runs(found.values())):
        failed = len(result.unstarted)
        cause = f": all {failed} runs failed before they had one" if failed else ", only a function's scores"
        raise UsageError(f"There is no job there{cause}.")
    return result


def _failed_and_outdated(folder: Path) -> tuple[set[str], set[str]]:
    study = StudyRecord.read(folder)
    return set(study.failed), study.outdated()


def _attempt(place: Path, failed: Collection[str]) -> Attempt:
    if place.parent.name == TRIALS and (trial := read_object(place / TRIAL)):
        setup = ",".join(f"{key}={value}" for key, value in trial.get("values", {}).items())
        return Attempt(place, setup, trial.get("status") == "failed")
    return Attempt(place, re.sub(r"(^|,)seed=\d+$", "", place.name), place.name in failed)


def _runs_in(
    attempt: Attempt, visited: set[Path], studies: Callable[[Path], tuple[set[str], set[str]]]
) -> Iterator[Run | Attempt | Path]:
    """A path is that of a baseline's file."""
    place = attempt.place
    if (real := place.resolve()) in visited:
        return
    visited.add(real)
    yield from [place] if place.name.endswith(SUFFIX) and place.is_file() else sorted(place.glob(f"[!.]*{SUFFIX}"))
    if ((folder := JobFolder.to_read(place)).path / RECORD).is_file() and folder.read_record():
        yield Run(attempt, folder)
    elif attempt.has_failed:
        yield attempt
    elif (place / TRIALS).is_dir():  # a search's `best` is a copy of a trial
        yield from _runs_in(Attempt(place / TRIALS, ""), visited, studies)
    elif place.is_dir():
        names = {path.name for path in place.glob("[!.]*") if path.is_dir()}
        if place.name == TRIALS and (search := read_object(place.parent / SEARCH)):
            names = {name for name in names if is_trial_of(search.get("id", ""), name)}
        failed, outdated = studies(place)
        if waiting := sorted(outdated - failed):
            logger.warning("Left out %d old runs that are yet to be overwritten, such as %s.", len(waiting), waiting[0])
        for name in sorted((names - outdated) | failed):
            inner = _attempt(place / name, failed)
            yield from [inner] if name in outdated else _runs_in(inner, visited, studies)


def held_out_metrics(runs: Iterable[Run]) -> list[str]:
    """Those that rank runs without an env, with the one first that is meant where all runs have both."""
    by_return = any(run.settings["best_by"] == HELD_OUT_RETURN for run in runs)
    return [HELD_OUT_RETURN] * by_return + [HELD_OUT_LOSS]


def reductions_of(metrics: Iterable[str]) -> list[str]:
    """The settings that say what these metrics mean."""
    return [f"log_info.{name.partition('/')[2]}" for name in metrics if name.startswith(("info/", "eval_info/"))]


def require_metric(runs: list[Run], metric: str) -> None:
    if not any(run.curve(metric) for run in runs):
        kind, _, key = metric.partition("/")
        if any(name in run.settings for name in reductions_of([metric]) for run in runs):
            when = "an evaluation" if kind == "eval_info" else "training"
            raise UsageError(f"No run has logged {metric}, because no episode of {when} has had {key!r} in its info.")
        raise UsageError(unknown("metric", metric, {name for run in runs for line in run.lines for name in line}))


def differing(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same in all tables."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if len({repr(table.get(key)) for table in tables}) > 1]

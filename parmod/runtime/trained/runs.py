"""Finds jobs under folders, and sorts them into groups that differ only in their seed."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.folder import RECORD, JobFolder, Summary
from parmod.runtime.config.job_config import AFFECT_LEARNING, JobConfig
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import flat_settings
from parmod.runtime.loop import code_digests
from parmod.utils.errors import UsageError, unknown
from parmod.utils.settings import fields_of

logger = logging.getLogger(__name__)
_DEFINE_EVALUATION = {"eval_env", "eval_env_kwargs", "eval_max_steps"}
_NOT_OF_A_GROUP = fields_of(JobConfig).keys() - (AFFECT_LEARNING - {"seed", "threads"}) - _DEFINE_EVALUATION


class Run:
    """`place` is where it was found, which for a Tune trial lies above its folder."""

    def __init__(self, place: Path, folder: JobFolder) -> None:
        self.place, self.folder = place, folder
        self.summary: Summary = folder.summary()
        self.identity = JobSpec.identity_of(self.summary.settings)
        self.settings = flat_settings(self.summary.settings)
        self.data: str = (self.summary.dataset or {}).get("sha256", "")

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


@dataclass
class Group:
    label: str
    runs: list[Run]


def find_runs(places: Iterable[str | os.PathLike]) -> list[Run]:
    """Each place is a job, a Tune trial, or a folder with such at any depth."""
    found: dict[Path, Run] = {}
    for place in places:
        if not (runs := _runs_in(JobFolder(place).path, set())):
            raise UsageError(f"There is no job in {os.fspath(place)}, or under it.")
        for run in runs:
            found.setdefault(run.folder.path.resolve(), run)
    return list(found.values())


def _runs_in(place: Path, visited: set[Path]) -> list[Run]:
    if not place.is_dir() or place.resolve() in visited:
        return []
    visited.add(place.resolve())
    if ((folder := JobFolder.to_read(place)).path / RECORD).is_file() and folder.read_record():
        return [Run(place, folder)]
    inner = place / "trials" if (place / "trials").is_dir() else place  # a search's `best` is a copy of a trial
    return [run for path in sorted(inner.glob("[!.]*")) for run in _runs_in(path, visited)]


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


def differing(tables: list[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if len({repr(table.get(key)) for table in tables}) > 1]


def group_runs(runs: list[Run], also: Collection[str] = ()) -> list[Group]:
    """By what they learn and what they are evaluated on, and `also` by those job settings."""

    names = _names_of_data(runs)

    def describe(run: Run) -> dict[str, Any]:
        own = {
            key: value
            for key, value in run.settings.items()
            if key in also or key.partition(".")[0] not in _NOT_OF_A_GROUP
        }
        own |= {"dataset": names[run.data]} if run.data else {}
        return own | ({"init_from": True} if run.summary.init_from else {})

    alike = _gathered((describe(run), run) for run in runs)
    parts = [part for own, members in alike for part in _split_repeats(own, members)]
    groups = []
    for own, members in parts:
        kin = [other for other, theirs in parts if theirs[0].identity == members[0].identity]
        shown = {key: own[key] for key in differing([own, *kin]) if key in own}
        label = ", ".join([members[0].identity, *(f"{key}={_shown(value)}" for key, value in shown.items())])
        groups.append(Group(label, members))
        codes = [run.code for run in members if run.code]
        if edited := sorted({name for code in codes for name in code_digests.edited(codes[0], code)}):
            logger.warning("The runs of %s were not all trained with the same code of %s.", label, " and ".join(edited))
    return groups


def _names_of_data(runs: list[Run]) -> dict[str, str]:
    """By hash, since a file may have moved or been written anew."""
    names = {run.data: Path(run.settings["dataset"]).name for run in runs if run.data}
    uses = Counter(names.values())
    return {digest: name if uses[name] == 1 else f"{name} ({digest[:8]})" for digest, name in names.items()}


def _repeats_a_seed(runs: list[Run]) -> bool:
    return len({run.settings["seed"] for run in runs}) < len(runs)


def _split_repeats(own: dict[str, Any], runs: list[Run]) -> list[tuple[dict[str, Any], list[Run]]]:
    """Runs with one seed are no samples of one thing. What differs is another setting, or else their code."""
    if not _repeats_a_seed(runs):
        return [(own, runs)]
    keys = [key for key in differing([run.settings for run in runs]) if key not in ("seed", "store", "policy_store")]
    common = os.path.commonpath([run.place.parent for run in runs])
    by_settings = [{key: run.settings.get(key) for key in keys} for run in runs]
    by_folder: list[dict[str, Any]] = [{"folder": os.path.relpath(run.place.parent, common)} for run in runs]
    for marks in (by_settings, by_folder):
        parts = _gathered((own | mark, run) for mark, run in zip(marks, runs, strict=True))
        if not any(_repeats_a_seed(members) for _, members in parts):
            return parts
    names = ", ".join(run.place.name for run in runs[:5])
    logger.warning("Runs with the same settings repeat a seed, so they may not be independent: %s.", names)
    return [(own, runs)]


def _gathered(described: Iterable[tuple[dict[str, Any], Run]]) -> list[tuple[dict[str, Any], list[Run]]]:
    alike: dict[str, tuple[dict[str, Any], list[Run]]] = {}
    for own, run in described:
        alike.setdefault(repr(sorted(own.items(), key=str)), (own, []))[1].append(run)
    return list(alike.values())


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_shown, value))}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)

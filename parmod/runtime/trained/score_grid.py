"""Methods by envs: each env's scores on one scale, and pooled over the envs (Agarwal et al., 2021)."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parmod.runtime.trained.run_groups import Group, given_by_env
from parmod.runtime.trained.statistics import pooled_improvement, pooled_iqm
from parmod.utils.errors import UsageError, unknown

Range = tuple[float, float]  # the scores that count as 0 and as 1
CHANCES = ("improvement", "improvement_low", "improvement_high")


def score_ranges(scores: Mapping[Group, np.ndarray], sign: int, given: Mapping[str, Range]) -> dict[str, Range]:
    """By task. `given` has them by name or pattern, of which the last wins. Others span the worst and best score."""
    ranges = {}
    for task in dict.fromkeys(group.task for group in scores):
        merits = sign * np.concatenate([sample for group, sample in scores.items() if group.task == task])
        ranges[task] = float(sign * merits.min()), float(sign * merits.max())
    for pattern, (worst, best) in given.items():
        if not (tasks := [task for task in ranges if _matches(task, pattern)]):
            raise UsageError(unknown("env in --range:", pattern, ranges))
        if sign * (best - worst) <= 0:
            raise UsageError(f"--range {pattern} takes the worse score and then the better, not {worst:g},{best:g}.")
        ranges |= dict.fromkeys(tasks, (worst, best))
    return ranges


def _matches(task: str, pattern: str) -> bool:
    env = task.partition(", ")[0]
    return task == pattern or fnmatch.fnmatchcase(env, pattern) or fnmatch.fnmatchcase(env, f"{pattern}-v[0-9]*")


def normalised(scores: np.ndarray, worst: float, best: float) -> np.ndarray:
    return (scores - worst) / (best - worst) if best != worst else np.full(scores.shape, 0.5)


def grid(
    scores: Mapping[Group, np.ndarray],
    merits: Mapping[Group, np.ndarray],
    ranges: Mapping[str, Range],
    candidates: Sequence[Group],
) -> dict[str, Any]:
    """A method is pooled only if it has a score on every task. The first such of the `candidates` is the baseline."""
    cells = {(group.method, group.task): group for group in scores}

    def on_every_task(method: str) -> list[Group]:
        groups = [cells[method, task] for task in ranges if (method, task) in cells]
        return groups if len(groups) == len(ranges) else []

    baseline = next((group for group in candidates if on_every_task(group.method)), candidates[0]).method
    rows = []
    for method in dict.fromkeys(group.method for group in scores):
        row: dict[str, Any] = {"method": method} | dict.fromkeys(("iqm", "low", "high", *CHANCES))
        if groups := on_every_task(method):
            samples = [normalised(scores[group], *ranges[group.task]) for group in groups]
            row |= zip(("iqm", "low", "high"), pooled_iqm(samples), strict=True)
        if groups and method != baseline and (others := on_every_task(baseline)):
            pairs = [(merits[group], merits[other]) for group, other in zip(groups, others, strict=True)]
            row |= zip(CHANCES, pooled_improvement(pairs), strict=True)
        rows.append(row | {"given_by_env": given_by_env([group for group in scores if group.method == method])})
    return {"ranges": ranges, "baseline": baseline, "methods": rows}

"""One score for each run, and one row of statistics for each group of runs."""

import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parmod.runtime.config.constraints import confirmed
from parmod.runtime.config.job_config import KEEPS_LIMITS
from parmod.runtime.trained.run_groups import Group, function_groups, group_runs, has_played_alike
from parmod.runtime.trained.runs import Run, Runs, held_out_metrics, reductions_of, require_metric
from parmod.runtime.trained.score_grid import CHANCES, Range, grid, score_ranges
from parmod.runtime.trained.statistics import improvement, interquartile_mean, iqm_interval
from parmod.utils.errors import UsageError, unknown

logger = logging.getLogger(__name__)
_FEW_RUNS, ALIKE_STEPS = 5, 0.9


def compare(
    found: Runs,
    metric: str | None = None,
    *,
    at: int | None = None,
    last: int = 1,
    better: str | None = None,
    baseline: str | None = None,
    ranges: Mapping[str, Range] | None = None,
) -> dict[str, Any]:
    """A run's score is the mean of its `last` values of the metric, by its end or by `at` steps.

    With constraints, only evaluations that confirmed them count. A run without one has no score, and loses to others.
    With several envs there is also a `grid`, whose scores are normalised by their `ranges`.
    """
    runs = _far_enough(found, at)
    metric = metric or default_metric(runs)
    require_metric(runs, metric)
    over_limits = {run for run in runs if _has_never_kept_limits(run, metric, at)}
    runs = _keep(
        runs, [run for run in runs if run not in over_limits], "no evaluation that confirmed their constraints"
    )
    values = {run: _last_values(run, metric, at, last) for run in runs}
    where = "their last evaluation" if metric.startswith("eval_") else "their metrics"
    cause = f"no finite {metric} in {where}" + (f" by {at:,} steps" if at else "")
    runs = _keep(runs, [run for run in runs if values[run]], cause)
    better = better or _default_direction(runs, metric)

    scored = set(runs)
    failed = {run for run in found if run.has_failed or (run in values and _lines_of(run, metric, at))} - scored
    counted = scored | failed | over_limits
    attempted = group_runs([run for run in found if run in counted], _score_settings(metric, at, last))
    breaches = {group.label: count for group in attempted if (count := len(over_limits.intersection(group.runs)))}
    failures = _failures(attempted, failed, found)
    kept = (dataclasses.replace(group, runs=[run for run in group.runs if run in scored]) for group in attempted)
    trained = [group for group in kept if group.runs]
    scores = {
        group: np.array([np.mean([value for _, value in values[run]]) for run in group.runs]) for group in trained
    }
    scores |= {group: np.array([score]) for group, score in function_groups(found.baselines, trained, metric).items()}
    sign = 1 if better == "max" else -1
    merits = {group: np.append(sign * scores[group], [-math.inf] * breaches.get(group.label, 0)) for group in scores}

    is_grid = len({group.task for group in trained}) > 1
    if ranges and not is_grid:
        raise UsageError("--range is for pooling several envs, and these runs have one.")
    candidates = [*_chosen_baselines(list(scores), baseline, is_grid=is_grid), *trained]
    reached, rows = {run: values[run][-1][0] for run in runs}, []
    for group, sample in scores.items():
        base = next(other for other in [*candidates, group] if _is_rival(group, other, metric))
        chances = (None, None, None) if base is group else improvement(merits[group], merits[base])
        row = _row(group, sample, reached) | {"failed": len(failures.get(group.label, ())), "baseline": base.label}
        rows.append(row | dict(zip(CHANCES, chances, strict=True)))
    _warn_of_weak_scores(trained, reached, at)

    names = {group.label: _names(group) for group in attempted}
    lacking = [label for label in {**failures, **breaches} if all(label != group.label for group in trained)]
    result = {"metric": metric, "better": better, "groups": rows, "failed": sum(map(len, failures.values()))}
    result |= {"failures": failures} | ({"over_limits": breaches} if breaches else {})
    result["unscored"] = [names.get(label, {"label": label, "method": label, "env": ""}) for label in lacking]
    if is_grid:
        result["grid"] = grid(
            scores, merits, score_ranges(scores, sign, ranges or {}), candidates[: 1 if baseline else None]
        )
    return result


def _names(group: Group) -> dict[str, Any]:
    return {"label": group.label, "method": group.method, "env": group.task}


def _row(group: Group, scores: np.ndarray, reached: Mapping[Run, int]) -> dict[str, Any]:
    low, high = (None, None) if group.function else iqm_interval(scores).tolist()
    row = _names(group) | {"runs": len(group.runs), "iqm": float(interquartile_mean(scores)), "low": low, "high": high}
    row |= {"preset": group.had_preset, "scores": scores.tolist(), "folders": [str(run.place) for run in group.runs]}
    row |= {"env_steps": [reached[run] for run in group.runs]}
    return row | ({"episodes": group.function.scores.get("episodes")} if group.function else {})


def _warn_of_weak_scores(groups: list[Group], reached: dict[Run, int], at: int | None) -> None:
    for task in dict.fromkeys(group.task for group in groups):
        runs = [run for group in groups if group.task == task for run in group.runs]
        fewest, most = min(map(reached.__getitem__, runs)), max(map(reached.__getitem__, runs))
        if (at or len({run.settings["steps"] for run in runs}) == 1) and fewest < ALIKE_STEPS * most:
            logger.warning("The scores are from unequal steps, %s to %s, where the runs logged them.", fewest, most)
    if (count := min(len(group.runs) for group in groups)) < _FEW_RUNS:
        logger.info("With only %d run%s in a group, its interval is too narrow.", count, "s" * (count > 1))


def _needs_limits_kept(run: Run, metric: str) -> bool:
    """Whether the run has constraints, and the metric is a score and no cost or diagnostic."""
    keys = [name.removeprefix("constraints.") for name in run.settings if name.startswith("constraints.")]
    is_score = metric.startswith(("eval_", "episode_")) and metric != KEEPS_LIMITS
    return bool(keys) and is_score and metric.partition("/")[2] not in keys


def _has_never_kept_limits(run: Run, metric: str, at: int | None) -> bool:
    return _needs_limits_kept(run, metric) and not confirmed(_lines_of(run, KEEPS_LIMITS, at))


def default_metric(runs: list[Run]) -> str:
    for name in ("eval_return", *held_out_metrics(runs)):
        if all(run.curve(name) for run in runs):
            return name
    return "eval_return" if any(run.data for run in runs) else "episode_return"


def _default_direction(runs: list[Run], metric: str) -> str:
    """Lower is better for a held-out loss, and for what all runs minimise to pick their best checkpoint."""
    criteria = {(run.settings["best_by"].removeprefix("eval_"), run.settings["best_mode"]) for run in runs}
    is_minimised = criteria == {(metric.removeprefix("eval_").removeprefix("episode_"), "min")}
    is_held_out_loss = "heldout_" in metric and metric.endswith("loss")
    return "min" if is_minimised or is_held_out_loss else "max"


def _score_settings(metric: str, at: int | None, last: int) -> list[str]:
    """The job settings that change what this score means, and so must be equal within a group."""
    names = reductions_of([metric])
    if at is None:
        names.append("steps")
    if last > 1:
        names.append("eval_every" if "eval_" in metric or "heldout_" in metric else "log_every")
    return names


def _failures(groups: list[Group], failed: set[Run], found: Runs) -> dict[str, list[str]]:
    """The folders of the runs that failed, by their group's label. One without a job goes with its other seeds."""
    failures = defaultdict[str, list[str]](list)
    labels = {(run.place.parent, run.setup): group.label for group in groups for run in group.runs}
    for group in groups:
        for run in group.runs:
            if run in failed:
                failures[group.label].append(str(run.place))
    for attempt in found.unstarted:
        label = labels.get((attempt.place.parent, attempt.setup), attempt.setup or attempt.place.parent.name)
        failures[label].append(str(attempt.place))
    return dict(failures)


def _lines_of(run: Run, metric: str, at: int | None) -> list[dict[str, Any]]:
    """The lines of metrics that measured `metric`, with or without a finite result."""
    keys = {metric, "eval_length"} if "eval_" in metric else {metric}
    until = math.inf if at is None else _round_up(run, at)
    return [line for line in run.lines if keys & line.keys() and line["env_steps"] <= until]


def _last_values(run: Run, metric: str, at: int | None, last: int) -> list[tuple[int, float]]:
    """`(env_steps, value)` pairs. There are none if the newest line has no value, as after a NaN."""
    lines: list[Any] = _lines_of(run, metric, at)
    if metric.startswith("eval_") and _needs_limits_kept(run, metric):
        lines = confirmed(lines)
    if not lines or lines[-1].get(metric) is None:
        return []
    return [(line["env_steps"], line[metric]) for line in lines[-last:] if line.get(metric) is not None]


def _chosen_baselines(groups: list[Group], wanted: str | None, *, is_grid: bool) -> list[Group]:
    """Those that go before a task's first group: the one that is named, or its whole method, and then any functions."""
    functions = [group for group in groups if group.function]
    if not wanted:
        return functions
    method = _find_method(groups, wanted) if is_grid else None
    return [*([group for group in groups if group.method == method] or [_find_group(groups, wanted)]), *functions]


def _is_rival(group: Group, other: Group, metric: str) -> bool:
    """Only scores on one task are compared, and held-out ones only on one dataset."""
    if "heldout_" in metric:
        return group.runs[0].data == other.runs[0].data
    pairs = [
        (one.function, rival.runs[0]) for one, rival in ((group, other), (other, group)) if one.function and rival.runs
    ]
    return group.task == other.task and all(has_played_alike(*pair) for pair in pairs)


def _round_up(run: Run, steps: int) -> int:
    """`steps`, rounded up to the end of a round, which is where a job logs."""
    size = run.settings["workers"] * run.settings["envs_per_worker"] * run.settings["rollout_steps"]
    return -(-steps // size) * size


def _reached(run: Run) -> int:
    return run.lines[-1]["env_steps"] if run.lines else 0


def _far_enough(runs: list[Run], at: int | None) -> list[Run]:
    """The runs that have finished, or reached `at` steps. One that is part way would count as a bad one."""
    if at is not None:
        return _keep(runs, [run for run in runs if _reached(run) >= at], f"fewer than {at:,} steps")
    finished = [run for run in runs if run.summary.status == "finished"]
    reached = min(filter(None, map(_reached, runs)), default=0)
    advice = f" To compare them on the way, add --at {reached}." if reached else ""
    return _keep(runs, finished, "not finished", advice)


def _keep(runs: list[Run], kept: list[Run], cause: str, advice: str = "") -> list[Run]:
    """Returns `kept`, and warns of the other runs."""
    if not kept:
        raise UsageError(f"There is nothing to compare: the runs have {cause}.{advice}")
    stays = set(kept)
    if left_out := [run.place.name for run in runs if run not in stays]:
        names = ", ".join(left_out[:5]) + (", ..." if left_out[5:] else "")
        logger.warning("Left out %d of %d runs, which have %s: %s.%s", len(left_out), len(runs), cause, names, advice)
    return kept


def _find_method(groups: list[Group], wanted: str) -> str:
    exact = [group for group in groups if group.method == wanted]
    methods = list(dict.fromkeys(group.method for group in exact or _matching(groups, wanted)))
    if len(methods) > 1:
        raise UsageError(f"--baseline {wanted} fits several methods: {'; '.join(methods)}.")
    return methods[0]


def _find_group(groups: list[Group], wanted: str) -> Group:
    if len(matches := _matching(groups, wanted)) > 1:
        raise UsageError(f"--baseline {wanted} fits several groups: {'; '.join(match.label for match in matches)}.")
    return matches[0]


def _matching(groups: list[Group], wanted: str) -> list[Group]:
    """The groups that `wanted` names: by their label, by a folder of their runs, or by some parts of their label."""
    folder, words = Path(wanted).expanduser().absolute(), {word.strip() for word in wanted.split(", ")}

    def parts_of(group: Group) -> set[str]:
        return {*group.label.split(", "), *group.method.split(", "), group.label.partition(" on ")[0]}

    for matches in (
        [group for group in groups if group.label == wanted],
        [group for group in groups if any(run.place.is_relative_to(folder) for run in group.runs)],
        [group for group in groups if words <= parts_of(group)],
    ):
        if matches:
            return matches
    raise UsageError(unknown("baseline", wanted, [group.label for group in groups]))

"""One score for each run, and one row of statistics for each group of runs."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from parmod.runtime.trained.runs import Group, Run, group_runs, reductions_of, require_metric
from parmod.runtime.trained.statistics import improvement, interquartile_mean, iqm_interval
from parmod.utils.errors import UsageError, unknown

logger = logging.getLogger(__name__)
_FEW_RUNS, _ALIKE_STEPS = 5, 0.9


def compare(
    runs: list[Run],
    metric: str | None = None,
    *,
    at: int | None = None,
    last: int = 1,
    better: str | None = None,
    baseline: str | None = None,
) -> dict[str, Any]:
    """A run's score is the mean of its `last` values of the metric, by its end or by `at` steps."""
    runs = _far_enough(runs, at)
    usual = (name for name in ("eval_return", "heldout_loss") if all(run.curve(name) for run in runs))
    metric = metric or next(usual, "eval_return" if any(run.data for run in runs) else "episode_return")
    require_metric(runs, metric)
    values = {run: _last_values(run, metric, at, last) for run in runs}
    where = "their last evaluation" if metric.startswith("eval_") else "their metrics"
    cause = f"no finite {metric} in {where}" + (f" by {at:,} steps" if at else "")
    runs = _keep(runs, [run for run in runs if values[run]], cause)
    criteria = {(run.settings["best_by"].removeprefix("eval_"), run.settings["best_mode"]) for run in runs}
    is_least_best = criteria == {(metric.removeprefix("eval_").removeprefix("episode_"), "min")}
    is_held_out_loss = "heldout_" in metric and metric.endswith("loss")
    better = better or ("min" if is_least_best or is_held_out_loss else "max")
    groups = group_runs(runs, reductions_of([metric]) + (["steps"] if at is None else []))
    scores = {id(group): np.array([np.mean([y for _, y in values[run]]) for run in group.runs]) for group in groups}
    chosen = [_find_group(groups, baseline)] if baseline else []
    rows = []
    for group in groups:
        own, sign = scores[id(group)], 1 if better == "max" else -1
        rival = next(other for other in chosen + groups if _task(other, metric) == _task(group, metric))
        low, high = iqm_interval(own).tolist()
        chances = (None,) * 3 if rival is group else improvement(sign * own, sign * scores[id(rival)])
        row = {"label": group.label, "runs": len(own), "iqm": float(interquartile_mean(own)), "low": low, "high": high}
        row |= dict(zip(("improvement", "improvement_low", "improvement_high"), chances, strict=True))
        row |= {"baseline": rival.label, "scores": own.tolist(), "folders": [str(run.place) for run in group.runs]}
        rows.append(row | {"env_steps": [values[run][-1][0] for run in group.runs]})
    steps = [own[-1][0] for own in values.values() if own]
    if (at or len({run.settings["steps"] for run in runs}) == 1) and min(steps) < _ALIKE_STEPS * max(steps):
        logger.warning(
            "The scores are from unequal steps, %s to %s, where the runs logged them.", min(steps), max(steps)
        )
    if (fewest := min(len(group.runs) for group in groups)) < _FEW_RUNS:
        logger.info("With only %d run%s in a group, its interval is too narrow.", fewest, "s" * (fewest > 1))
    return {"metric": metric, "better": better, "groups": rows}


def _last_values(run: Run, metric: str, at: int | None, last: int) -> list[tuple[int, float]]:
    """With their steps. An evaluation that lacks the metric, as after a NaN, does not give way to an earlier one."""
    marks = {metric, "eval_length"} if metric.startswith("eval_") else {metric}
    until = math.inf if at is None else _round_up(run, at)
    lines = [line for line in run.lines if marks & line.keys() and line["env_steps"] <= until]
    if not lines or lines[-1].get(metric) is None:
        return []
    return [(line["env_steps"], line[metric]) for line in lines[-last:] if line.get(metric) is not None]


def _task(group: Group, metric: str) -> str:
    """Scores compare only within one."""
    return group.runs[0].data if "heldout_" in metric else group.runs[0].settings["env"]


def _round_up(run: Run, steps: int) -> int:
    """To the end of the round that reaches them, where the job logs."""
    size = run.settings["workers"] * run.settings["envs_per_worker"] * run.settings["rollout_steps"]
    return -(-steps // size) * size


def _reached(run: Run) -> int:
    return run.lines[-1]["env_steps"] if run.lines else 0


def _far_enough(runs: list[Run], at: int | None) -> list[Run]:
    """A run that is part way would count as a bad one."""
    if at is not None:
        return _keep(runs, [run for run in runs if _reached(run) >= at], f"fewer than {at:,} steps")
    finished = [run for run in runs if run.summary.status == "finished"]
    reached = min(filter(None, map(_reached, runs)), default=0)
    return _keep(runs, finished, "not finished", f" To compare them on the way, add --at {reached}." * bool(reached))


def _keep(runs: list[Run], kept: list[Run], cause: str, advice: str = "") -> list[Run]:
    if not kept:
        raise UsageError(f"There is nothing to compare: the runs have {cause}.{advice}")
    if left_out := [run.place.name for run in runs if run not in kept]:
        names = ", ".join(left_out[:5]) + (", ..." if left_out[5:] else "")
        logger.warning("Left out %d of %d runs, which have %s: %s.%s", len(left_out), len(runs), cause, names, advice)
    return kept


def _find_group(groups: list[Group], wanted: str) -> Group:
    """By its label, by settings from it, or by a folder of its runs."""
    folder, words = Path(wanted).expanduser().absolute(), {word.strip() for word in wanted.split(", ")}
    for matches in (
        [group for group in groups if group.label == wanted],
        [group for group in groups if any(run.place.is_relative_to(folder) for run in group.runs)],
        [group for group in groups if words <= {*group.label.split(", "), group.label.partition(" on ")[0]}],
    ):
        if len(matches) > 1:
            raise UsageError(f"--baseline {wanted} fits several groups: {'; '.join(own.label for own in matches)}.")
        if matches:
            return matches[0]
    raise UsageError(unknown("baseline", wanted, [group.label for group in groups]))

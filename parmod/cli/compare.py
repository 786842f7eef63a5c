"""The verb compare: a row for each group of runs, or with several envs a grid of methods by envs."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

from parmod.cli import tables
from parmod.cli.job_arguments import runs_of
from parmod.cli.labels import renamer, runs_in_words
from parmod.runtime.trained import comparison
from parmod.runtime.trained.score_grid import CHANCES, Range
from parmod.system.files import json_text
from parmod.utils.errors import UsageError
from parmod.utils.settings import convert

_COLUMNS = ("label", "runs", "iqm", "low", "high", *CHANCES, "baseline")
_CELL_COLUMNS = ("iqm", "low", "high", "runs", "preset")
_POOLED_COLUMNS = ("iqm", "low", "high", *CHANCES)
_PRESET_MARKS = {True: "†", False: "", None: "?"}
_PRESET_NOTES = {
    True: "† had a preset: settings that were tuned for that env.",
    None: "? began before jobs recorded their presets.",
}
Row = dict[str, Any]
Rename = Callable[[str], str]


class Table(NamedTuple):
    shown: list[list[Any]]
    numbers: list[list[Any]]
    notes: list[str]


def compare(arguments: Namespace) -> None:
    tables.check_suffix(arguments.out)
    at, last = convert("--at", arguments.at, int | None), convert("--last", arguments.last, int)
    if last < 1 or (at is not None and at < 1):
        raise UsageError("--at and --last must be at least 1.")
    if len(arguments.metric) > 1:
        raise UsageError("A table has one --metric. Run compare once for each.")
    options = {"at": at, "last": last, "better": arguments.better, "baseline": arguments.baseline}
    result = comparison.compare(runs_of(arguments), *arguments.metric, ranges=_ranges(arguments.range), **options)
    everyone = result["groups"] + result["unscored"]
    rename = renamer(arguments.label, [group[key] for key in ("method", "env") for group in everyone])
    table = (_grid if "grid" in result else _list)(result, rename)
    notes = table.notes + _shared_notes(result, rename)
    if arguments.json:
        print(json_text(result), file=arguments.stdout)
    else:
        tables.print_table(table.shown, notes)
    if arguments.out:
        tables.write_table(arguments.out, numbers=table.numbers, shown=table.shown, notes=notes, data=result)


def _ranges(texts: list[str]) -> dict[str, Range]:
    ranges = {}
    for text in texts:
        pattern, _, ends = text.rpartition("=")
        if len(parts := ends.split(",")) != 2:
            raise UsageError(f"--range takes two scores, as in 0,1000 or Pendulum-v1=-1200,-150, not {text!r}.")
        worst, best = (convert("--range", part, float) for part in parts)
        if not math.isfinite(best - worst):
            raise UsageError(f"--range takes finite scores, not {text!r}.")
        ranges[pattern or "*"] = worst, best
    return ranges


def _left_out(result: Row) -> dict[str, dict[str, int]]:
    """The numbers of runs without a score, by cause and label."""
    counts = {"failed": {label: len(folders) for label, folders in result["failures"].items()}}
    return counts | ({"over_limits": result["over_limits"]} if "over_limits" in result else {})


def _chance_headers(result: Row) -> list[str]:
    return [f"P({'higher' if result['better'] == 'max' else 'lower'} than baseline)", "95% interval"]


def _chance_cells(row: Row, *, is_baseline: bool, has_interval: bool) -> list[str]:
    if row["improvement"] is None:
        return ["baseline" * is_baseline, ""]
    ends = (round(row[end], 2) for end in CHANCES[1:])
    return [f"{row['improvement']:.2f}", tables.interval(*ends) * has_interval]


def _list(result: Row, rename: Rename) -> Table:
    groups, metric, counts = result["groups"], result["metric"], _left_out(result)
    causes = [cause for cause, by_label in counts.items() if by_label]

    def name_of(group: Row) -> str:
        new_names = rename(group["method"]), rename(group["env"])
        return group["label"] if new_names == (group["method"], group["env"]) else " on ".join(filter(None, new_names))

    header = ["group", "runs", *(cause.replace("_", " ") for cause in causes), f"IQM of {metric}", "95% interval"]
    shown: list[list[Any]] = [[*header, *_chance_headers(result)]]
    numbers: list[list[Any]] = [[*_COLUMNS, "metric", *counts, "preset"]]
    for group in groups + result["unscored"]:
        label, runs = group["label"], group.get("runs", 0)
        row = [name_of(group) + _PRESET_MARKS[group.get("preset", False)], "" if "episodes" in group else runs]
        row += [counts[cause].get(label, 0) for cause in causes]
        if "iqm" in group:
            row += [group["iqm"], tables.interval(group["low"], group["high"]) * (runs > 1)]
            row += _chance_cells(group, is_baseline=True, has_interval=runs > 1)
        shown.append(row + [""] * (len(shown[0]) - len(row)))
        left_out = (by_label.get(label, 0) for by_label in counts.values())
        values = group | {"label": name_of(group), "runs": runs}
        numbers.append([*map(values.get, _COLUMNS), metric, *left_out, group.get("preset")])
    return Table(shown, numbers, [])


def _estimate(row: Row | None, *, has_interval: bool, digits: int | None = None) -> str:
    if row is None or row["iqm"] is None:
        return ""
    iqm, low, high = (
        tables.cell(row[key]) if digits is None else f"{row[key]:.{digits}f}" for key in _CELL_COLUMNS[:3]
    )
    return f"{iqm} ({low} to {high})" if has_interval else iqm


def _grid(result: Row, rename: Rename) -> Table:
    grid, groups = result["grid"], result["groups"]
    envs, cells = list(grid["ranges"]), {(group["method"], group["env"]): group for group in groups}
    shown: list[list[Any]] = [["method", *map(rename, envs), "pooled", *_chance_headers(result)]]
    of_envs = [f"{rename(env)} {column}" for env in envs for column in _CELL_COLUMNS]
    numbers: list[list[Any]] = [["method", *of_envs, *(f"pooled {column}" for column in _POOLED_COLUMNS)]]
    for pooled in grid["methods"]:
        name, row = rename(pooled["method"]), [cells.get((pooled["method"], env)) for env in envs]
        varies = any(cell and cell["runs"] > 1 for cell in row)
        scores = [
            cell and _estimate(cell, has_interval=cell["runs"] > 1) + _PRESET_MARKS[cell["preset"]] for cell in row
        ]
        chances = _chance_cells(pooled, is_baseline=pooled["method"] == grid["baseline"], has_interval=varies)
        shown.append([name, *scores, _estimate(pooled, has_interval=varies, digits=2), *chances])
        values = [cell and cell[column] for cell in row for column in _CELL_COLUMNS]
        numbers.append([name, *values, *map(pooled.get, _POOLED_COLUMNS)])

    runs = runs_in_words([group["runs"] for group in groups if group["runs"]])
    scales = "; ".join(f"{rename(env)} {tables.interval(*ends)}" for env, ends in grid["ranges"].items())
    notes = [f"Interquartile means of {result['metric']} over {runs}, with 95% bootstrap intervals."]
    notes += [f"Pooled is that of all envs' runs together, with these ranges as 0 to 1: {scales}."]
    if lacking := [rename(pooled["method"]) for pooled in grid["methods"] if pooled["iqm"] is None]:
        notes += [f"Without a score on every env, these are neither pooled nor a baseline: {'; '.join(lacking)}."]
    for pooled in grid["methods"]:
        if pooled["given_by_env"]:
            notes += [f"{rename(pooled['method'])} was given other values by env: {', '.join(pooled['given_by_env'])}."]
    for cause, by_label in _left_out(result).items():
        if by_label:
            listed = "; ".join(f"{count} of {label}" for label, count in by_label.items())
            notes += [f"Runs without a score, {cause.replace('_', ' ')}: {listed}."]
    return Table(shown, numbers, notes)


def _shared_notes(result: Row, rename: Rename) -> list[str]:
    groups = result["groups"]
    notes = [note for kind, note in _PRESET_NOTES.items() if any(group["preset"] is kind for group in groups)]
    for method, episodes in dict.fromkeys(
        (group["method"], group["episodes"]) for group in groups if not group["runs"]
    ):
        notes += [f"{rename(method)} is a function, scored by its mean over {episodes} episodes of its own."]
    for env in dict.fromkeys(group["env"] for group in groups):
        steps = [max(group["env_steps"]) for group in groups if group["env"] == env and group["runs"]]
        if min(steps) < comparison.ALIKE_STEPS * max(steps):
            notes += [f"On {rename(env)}, the scores are from {min(steps):,} to {max(steps):,} steps. --at evens that."]
    return notes

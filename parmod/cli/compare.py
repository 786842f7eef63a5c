"""The verb compare."""

from argparse import Namespace
from typing import Any

from parmod.cli import tables
from parmod.cli.job_arguments import runs_of
from parmod.runtime.trained import comparison
from parmod.system.files import json_text
from parmod.utils.errors import UsageError
from parmod.utils.settings import convert

_COLUMNS = ("label", "runs", "iqm", "low", "high", "improvement", "improvement_low", "improvement_high", "baseline")


def compare(arguments: Namespace) -> None:
    tables.check_suffix(arguments.out)
    at, last = convert("--at", arguments.at, int | None), convert("--last", arguments.last, int)
    if last < 1 or (at is not None and at < 1):
        raise UsageError("--at and --last must be at least 1.")
    if len(arguments.metric) > 1:
        raise UsageError("A table has one --metric. Run compare once for each.")
    options = {"at": at, "last": last, "better": arguments.better, "baseline": arguments.baseline}
    result = comparison.compare(runs_of(arguments), *arguments.metric, **options)
    groups, metric = result["groups"], result["metric"]
    direction = "higher" if result["better"] == "max" else "lower"
    shown: list[list[Any]] = [
        ["group", "runs", f"IQM of {metric}", "95% interval", f"P({direction} than baseline)", "95% interval"]
    ]
    for group in groups:
        chance = "baseline" if group["improvement"] is None else f"{group['improvement']:.2f}"
        iqm_interval = tables.interval(group["low"], group["high"]) if group["runs"] > 1 else ""
        chance_interval = tables.interval(
            *(group[end] and round(group[end], 2) for end in ("improvement_low", "improvement_high"))
        )
        shown.append(
            [
                group["label"],
                group["runs"],
                group["iqm"],
                iqm_interval,
                chance,
                chance_interval if group["runs"] > 1 else "",
            ]
        )
    counts = {"failed": {label: len(folders) for label, folders in result["failures"].items()}}
    counts |= {"over_limits": result["over_limits"]} if "over_limits" in result else {}
    labels = [group["label"] for group in groups]
    unscored = dict.fromkeys(label for by_label in counts.values() for label in by_label if label not in labels)
    shown += [[label, 0, "", "", "", ""] for label in unscored]
    for name, by_label in reversed(counts.items()):
        if by_label:
            for row in shown:
                row.insert(2, name.replace("_", " ") if row is shown[0] else by_label.get(row[0], 0))
    if arguments.json:
        print(json_text(result), file=arguments.stdout)
    else:
        tables.print_table(shown)
    if arguments.out:
        numbers: list[list[Any]] = [[*_COLUMNS, "metric", *counts]]
        for group in groups + [{"label": label, "runs": 0} for label in unscored]:
            left_out = (by_label.get(group["label"], 0) for by_label in counts.values())
            numbers.append([*map(group.get, _COLUMNS), metric, *left_out])
        tables.write_table(arguments.out, numbers=numbers, shown=shown, data=result)

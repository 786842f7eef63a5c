"""The verb compare."""

from argparse import Namespace

from parmod.cli import tables
from parmod.cli.results import runs_of
from parmod.runtime.trained import comparing
from parmod.utils.errors import UsageError
from parmod.utils.files import json_text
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
    result = comparing.compare(runs_of(arguments), *arguments.metric, **options)
    groups, metric = result["groups"], result["metric"]
    direction = "higher" if result["better"] == "max" else "lower"
    shown = [["group", "runs", f"IQM of {metric}", "95% interval", f"P({direction} than baseline)", "95% interval"]]
    for own in groups:
        chance = "baseline" if own["improvement"] is None else f"{own['improvement']:.2f}"
        spread = tables.interval(own["low"], own["high"]) if own["runs"] > 1 else ""
        odds = tables.interval(*(own[end] and round(own[end], 2) for end in ("improvement_low", "improvement_high")))
        shown.append([own["label"], own["runs"], own["iqm"], spread, chance, odds if own["runs"] > 1 else ""])
    if arguments.json:
        print(json_text(result), file=arguments.stdout)
    else:
        tables.print_table(shown)
    if arguments.out:
        numbers = [[*_COLUMNS, "metric"], *([*(own[name] for name in _COLUMNS), metric] for own in groups)]
        tables.write_table(arguments.out, numbers=numbers, shown=shown, data=result)

"""The verb eval with --dataset: the estimates as a table and as a figure."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from parmod.cli import tables
from parmod.cli.job_arguments import open_trained
from parmod.cli.parser import assignments
from parmod.ope.verdict import LARGE_SHIFT, NAMES
from parmod.runtime.trained.log_evaluation import evaluate_job
from parmod.system.files import atomic_file, json_text
from parmod.utils.errors import UsageError

_FIGURES, _TABLES = (".png", ".svg", ".pdf"), (".csv", ".md", ".json")


def judge_on_log(arguments: Namespace) -> None:
    if unused := [flag for flag in ("env", "episodes", "video") if getattr(arguments, flag) is not None]:
        raise UsageError(f"With --dataset nothing is played, so --{unused[0]} has no say.")
    out = arguments.out and Path(arguments.out).expanduser()
    if out and out.suffix.lower() not in _FIGURES + _TABLES:
        raise UsageError(f"--out must end in {', '.join(_TABLES + _FIGURES)}, not {out.name!r}.")
    if out and out.resolve() == Path(arguments.dataset).expanduser().resolve():
        raise UsageError(f"--out would overwrite the log {arguments.dataset}.")
    report = evaluate_job(open_trained(arguments), arguments.dataset, assignments(arguments.set))
    numbers: list[tuple] = [(NAMES[name], *estimate.values()) for name, estimate in report["estimates"].items()]
    numbers.append(("logged", report["logged"], None, None))
    shown = [
        ("", "return", "95% interval"),
        *((name, value, tables.interval(low, high)) for name, value, low, high in numbers),
    ]
    if arguments.json:
        print(json_text(report), file=arguments.stdout)
    else:
        tables.print_table(shown)
        print(*_sentences(report), sep="\n")
    if out and out.suffix.lower() in _FIGURES:
        draw(report, out)
    elif out:
        tables.write_table(arguments.out, numbers=[("", "return", "low", "high"), *numbers], shown=shown, data=report)


def _sentences(report: dict[str, Any]) -> list[str]:
    basis = f"From {report['episodes']:,} episodes"
    if report["effective_episodes"] is not None:
        basis += f", which count as {report['effective_episodes']:,.1f} once they are weighted"
    lines = [
        f"{basis}." + f" The {report['left_out']:,} that the job trained on are left out." * bool(report["left_out"])
    ]
    if report["shift"] >= LARGE_SHIFT:
        lines.append("The policy would meet states and actions far from the logged ones, so FQE may be far off.")
    if report["probabilities"] == "estimated":
        lines.append(
            "The log has no probabilities, so they are estimated. That holds only if the observations have all that "
            "the logging policy went by, and nothing that came after the action."
        )
    difference = tables.interval(report["difference"]["low"], report["difference"]["high"])
    reason = report["cause"] or f"Its return differs from the logged one by {difference}."
    return [*lines, f"Verdict: {report['verdict']}. {reason}"]


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    estimates = {name: estimate for name, estimate in report["estimates"].items() if estimate["value"] is not None}
    figure = Figure((7, 1.4 + 0.45 * len(estimates)), dpi=120, layout="constrained")
    axes = figure.add_subplot()
    for place, (name, estimate) in enumerate(estimates.items()):
        colour = "#0072B2" if name == "dr" else "0.45"  # the one that decides
        if math.isfinite(estimate["low"]):
            axes.plot([estimate["low"], estimate["high"]], [place] * 2, color=colour, linewidth=2)
        else:
            axes.axhline(place, color=colour, linestyle=":")
        axes.plot(estimate["value"], place, "o", color=colour)
    axes.axvline(report["logged"], color="#D55E00", linestyle="--", label="logged return")
    axes.set_yticks(range(len(estimates)), [NAMES[name] for name in estimates])
    axes.set(xlabel="estimated return, with a 95% interval", ylim=(len(estimates) - 0.5, -0.5))
    axes.set_title(f"Verdict: {report['verdict']}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", frameon=False)
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix.lower()[1:])

"""The verb plot: learning curves, with runs grouped by their settings."""

import logging
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from parmod.cli.job_arguments import runs_of
from parmod.runtime.trained.run_groups import Group, group_runs
from parmod.runtime.trained.runs import held_out_metrics, reductions_of, require_metric
from parmod.runtime.trained.statistics import interquartile_mean, iqm_interval
from parmod.system.files import atomic_file
from parmod.utils.errors import UsageError
from parmod.utils.settings import convert

logger = logging.getLogger(__name__)
_POINTS, _RESAMPLES, _MOST_METRICS = 100, 1000, 24
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_AXES = {"steps": ("env_steps", "env steps"), "time": ("wall_s", "seconds")}
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42}  # journals refuse Type 3 fonts
Curve = tuple[np.ndarray, np.ndarray]


def aggregate(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid over the range that all runs cover, their interquartile mean there, and its 95% bootstrap interval."""
    last = min(x[-1] for x, _ in curves)
    grid = np.unique(np.linspace(min(max(x[0] for x, _ in curves), last), last, _POINTS))
    values = np.array([np.interp(grid, *_downsampled(x, y, last)) for x, y in curves])
    return grid, interquartile_mean(values), iqm_interval(values, _RESAMPLES)


def _downsampled(x: np.ndarray, y: np.ndarray, last: float) -> Curve:
    """Averages neighbours, so that the grid does not pick single noisy lines out of a long run."""
    groups = np.array_split(np.arange(len(x)), len(x) // max(int((x <= last).sum()) // _POINTS, 1))
    return np.array([x[group].mean() for group in groups]), np.array([y[group].mean() for group in groups])


def smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """The trailing moving average over up to `window` values."""
    ends, sums = np.arange(1, len(values) + 1), np.cumsum([0.0, *values])
    starts = np.maximum(ends - min(window, len(values)), 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def _curves(group: Group, metric: str, axis: str, window: int) -> list[Curve]:
    points = [np.array(curve, float).T for run in group.runs if (curve := run.curve(metric, axis))]
    if missing := len(group.runs) - len(points):
        logger.warning("%d of the %d runs of %s have no %s.", missing, len(group.runs), group.label, metric)
    return [(x, smoothed(y, window) if window > 1 else y) for x, y in points]


def plot(arguments: Namespace) -> None:
    out, (axis, axis_label) = Path(arguments.out), _AXES[arguments.x]
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--out must end in .png, .svg or .pdf, not {out.name!r}.")
    if (window := convert("--smooth, a count of logged values,", arguments.smooth, int)) < 1:
        raise UsageError(f"--smooth must be at least 1, not {window}.")
    runs = runs_of(arguments)
    logged = {name for run in runs for line in run.lines for name in line}
    typed = [name.strip() for text in arguments.metric for name in ([text] if text in logged else text.split(","))]
    default = ["episode_return"]
    if any(run.settings.get("dataset") for run in runs):  # they play no training episodes
        default = ["eval_return" if "eval_return" in logged else held_out_metrics(runs)[0]]
    metrics = list(dict.fromkeys(typed or default))
    if len(metrics) > _MOST_METRICS:
        raise UsageError(f"A figure has room for {_MOST_METRICS} metrics, not {len(metrics)}.")
    for metric in metrics:
        require_metric(runs, metric)
    groups = group_runs(runs, reductions_of(metrics))

    import matplotlib
    from matplotlib.figure import Figure

    columns = min(len(metrics), 2 if len(metrics) == 4 else 3)
    rows = -(-len(metrics) // columns)
    with matplotlib.rc_context(_STYLE):
        size = (7, 4) if len(metrics) == 1 else (4.5 * columns, 3.2 * rows)
        figure, lines = Figure((size[0], size[1] + 0.2 * len(groups)), dpi=120, layout="constrained"), {}
        drawn = defaultdict[int, set[int]](set)  # how many runs of each group the panels show
        for place, metric in enumerate(metrics, 1):
            axes = figure.add_subplot(rows, columns, place)
            for index, group in enumerate(groups):
                if curves := _curves(group, metric, axis, window):
                    lines[index] = _draw(axes, curves, index)
                    drawn[index].add(len(curves))
            _label(axes, axis_label, metric)
        labels = [f"{groups[index].label} ({_runs_in_words(drawn[index])})" for index in sorted(lines)]
        figure.legend([lines[index] for index in sorted(lines)], labels, loc="outside lower center", frameon=False)
        notes = ["Interquartile mean over seeds, with a 95% bootstrap interval"] * (max(map(max, drawn.values())) > 1)
        notes += [f"Each run is smoothed over {window} values"] * (window > 1)
        if notes:
            figure.suptitle(". ".join(notes), fontsize="medium", wrap=True)
        with atomic_file(out) as file:
            figure.savefig(file, format=out.suffix.lower()[1:])
    print(f"Wrote {out}")


def _runs_in_words(counts: set[int]) -> str:
    fewest, most = min(counts), max(counts)
    return f"{fewest} to " * (fewest < most) + f"{most} run{'s' * (most > 1)}"


def _draw(axes: Any, curves: list[Curve], index: int) -> Any:
    grid, mean, (low, high) = aggregate(curves)
    colour, style = _COLOURS[index % len(_COLOURS)], ("-", "--", ":")[index // len(_COLOURS) % 3]
    axes.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(grid, mean, style, color=colour, marker="o" if len(grid) == 1 else None)[0]


def _label(axes: Any, axis_label: str, metric: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set(xlabel=axis_label, ylabel=metric if "/" in metric else metric.replace("_", " "), xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)

"""The verb plot: learning curves, with a panel for each env and metric, and a colour for each method."""

import logging
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from parmod.cli.job_arguments import runs_of
from parmod.cli.labels import renamer, runs_in_words
from parmod.runtime.trained.comparison import default_metric
from parmod.runtime.trained.run_groups import Group, function_groups, group_runs
from parmod.runtime.trained.runs import Runs, reductions_of, require_metric
from parmod.runtime.trained.statistics import interquartile_mean, iqm_interval
from parmod.system.files import atomic_file
from parmod.utils.errors import UsageError
from parmod.utils.settings import convert

logger = logging.getLogger(__name__)
_POINTS, _RESAMPLES, _MOST_METRICS, _MOST_PANELS = 100, 1000, 24, 120
_INCHES, _FONT_SIZES = (1, 50), (4, 40)
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_AXES = {"steps": ("env_steps", "env steps"), "time": ("wall_s", "seconds")}
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42}  # journals refuse Type 3 fonts
Curve = tuple[np.ndarray, np.ndarray]


def aggregate(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid over the range that all runs cover, their interquartile mean there, and its 95% bootstrap interval."""
    last = min(x[-1] for x, _ in curves)
    first, logged = min(max(x[0] for x, _ in curves), last), np.unique(np.concatenate([x for x, _ in curves]))
    grid = logged[(first <= logged) & (logged <= last)]
    grid = grid if len(grid) <= _POINTS else np.linspace(first, last, _POINTS)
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
    out = Path(arguments.out).expanduser()
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--out must end in .png, .svg or .pdf, not {out.name!r}.")
    if (window := convert("--smooth, a count of logged values,", arguments.smooth, int)) < 1:
        raise UsageError(f"--smooth must be at least 1, not {window}.")
    size, font_size = _size(arguments.size), _within("--font-size", arguments.font_size, *_FONT_SIZES)
    runs = runs_of(arguments)
    metrics = _metrics(arguments.metric, runs)
    groups = group_runs(runs, reductions_of(metrics))
    functions = {metric: function_groups(runs.baselines, groups, metric) for metric in metrics}
    everyone = [*groups, *(group for of_metric in functions.values() for group in of_metric)]
    methods, tasks = (list(dict.fromkeys(getattr(group, part) for group in everyone)) for part in ("method", "task"))
    if (count := len(metrics) * len(tasks)) > _MOST_PANELS:
        raise UsageError(f"A figure has room for {_MOST_PANELS} panels, not {count}. Plot fewer envs or metrics.")
    rename = renamer(arguments.label, methods + tasks)

    import matplotlib
    from matplotlib.figure import Figure

    rows, columns = _layout(len(metrics), len(tasks))
    with matplotlib.rc_context(_STYLE | {"font.size": font_size}):
        width, height = (7, 4) if count == 1 else (4.5 * columns, 3.2 * rows)
        figure = Figure(size or (width, height + 0.2 * len(methods)), dpi=200, layout="constrained")
        lines, drawn = dict[str, Any](), defaultdict[str, set[int]](set)  # by method; how many runs the panels show
        for place, (metric, task) in enumerate(((metric, task) for metric in metrics for task in tasks), 1):
            axes = figure.add_subplot(rows, columns, place)
            for group in groups:
                if group.task == task and (curves := _curves(group, metric, _AXES[arguments.x][0], window)):
                    lines[group.method] = _draw(axes, curves, methods.index(group.method))
                    drawn[group.method].add(len(curves))
            for group, score in functions[metric].items():
                if group.task == task:
                    colour = _COLOURS[methods.index(group.method) % len(_COLOURS)]
                    lines[group.method] = axes.axhline(score, color=colour, linestyle="-.", linewidth=1)
            _label(axes, arguments, metric, rename(task))
            if (place - 1) % columns and task != tasks[0]:  # the panel to its left has the same
                axes.set_ylabel("")
        _add_legend(figure, {method: lines[method] for method in methods if method in lines}, drawn, rename)
        notes = ["Interquartile mean over seeds, with a 95% bootstrap interval"] * (max(map(max, drawn.values())) > 1)
        notes += [f"Each run is smoothed over {window} values"] * (window > 1)
        if title := ". ".join(notes) if arguments.title is None else arguments.title:
            figure.suptitle(title, fontsize="medium", wrap=True)
        with atomic_file(out) as file:
            figure.savefig(file, format=out.suffix.lower()[1:])
    print(f"Wrote {out}")


def _within(flag: str, text: str, low: float, high: float) -> float:
    if not low <= (number := convert(flag, text, float)) <= high:
        raise UsageError(f"{flag} must be from {low} to {high}, not {text}.")
    return number


def _size(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    if len(sides := re.split(r"[xX,]", text)) != 2:
        raise UsageError(f"--size takes a width and a height in inches, as in 6.75x2.5, not {text!r}.")
    width, height = (_within("Each side of --size, in inches,", side.strip(), *_INCHES) for side in sides)
    return width, height


def _metrics(texts: list[str], runs: Runs) -> list[str]:
    logged = {name for run in runs for line in run.lines for name in line}
    typed = [name.strip() for text in texts for name in ([text] if text in logged else text.split(","))]
    metrics = list(dict.fromkeys(typed or [default_metric(runs)]))
    if len(metrics) > _MOST_METRICS:
        raise UsageError(f"A figure has room for {_MOST_METRICS} metrics, not {len(metrics)}.")
    for metric in metrics:
        require_metric(runs, metric)
    return metrics


def _layout(metrics: int, tasks: int) -> tuple[int, int]:
    """Rows and columns. A few tasks share a row for each metric."""
    count = metrics * tasks
    columns = tasks if metrics > 1 and 1 < tasks <= 4 else min(count, 2 if count == 4 else 3 if count <= 12 else 5)
    return -(-count // columns), columns


def _add_legend(figure: Any, lines: dict[str, Any], drawn: dict[str, set[int]], rename: Callable[[str], str]) -> None:
    """In as many columns as fit the figure's width."""
    labels = [rename(method) + (f" ({runs_in_words(drawn[method])})" if method in drawn else "") for method in lines]
    for columns in range(min(len(labels), 6), 0, -1):
        legend = figure.legend(list(lines.values()), labels, loc="outside lower center", ncols=columns, frameon=False)
        if columns == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return
        legend.remove()


def _draw(axes: Any, curves: list[Curve], index: int) -> Any:
    grid, mean, (low, high) = aggregate(curves)
    colour, style = _COLOURS[index % len(_COLOURS)], ("-", "--", ":")[index // len(_COLOURS) % 3]
    axes.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(grid, mean, style, color=colour, marker="o" if len(grid) == 1 else None)[0]


def _label(axes: Any, arguments: Namespace, metric: str, title: str) -> None:
    from matplotlib.ticker import EngFormatter

    of_metric = metric if "/" in metric else metric.replace("_", " ")
    xlabel = _AXES[arguments.x][1] if arguments.xlabel is None else arguments.xlabel
    axes.set(xlabel=xlabel, ylabel=of_metric if arguments.ylabel is None else arguments.ylabel, xlim=(0, None))
    axes.set_title(title, fontsize="medium")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)

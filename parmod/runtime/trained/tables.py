"""The metrics of many jobs as one pandas table."""

import os
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from parmod.runtime.trained.runs import differing, find_runs
from parmod.utils.errors import UsageError

if TYPE_CHECKING:
    import pandas


def results(*dirs: str | os.PathLike) -> "pandas.DataFrame":
    """A row for each line of metrics of each job in `dirs`, which are jobs, their summaries, or folders of jobs.

    `run` is the job's folder. Each setting that differs between the jobs is a column, such as `seed` or `lr`, and so
    are `agent` and `env`. A setting that has a metric's name gets the prefix `settings.`.
    """
    import pandas

    if not dirs:
        raise UsageError('results needs at least one folder, as in pm.results("runs").')
    runs = find_runs([path for given in dirs for path in (given if isinstance(given, (list, tuple)) else [given])])
    keys: list[str] = [key for key in ("agent", "env") if key in differing([run.settings for run in runs])]
    by_identity = defaultdict[str, list[dict[str, Any]]](list)
    for run in runs:
        by_identity[run.identity].append(run.settings)
    for tables in by_identity.values():  # one agent's settings are no variation of another's
        keys += differing(tables)
    shared = [key for key in runs[0].settings if all(key in run.settings for run in runs)]
    keys += differing([{key: run.settings[key] for key in shared} for run in runs])
    taken = {"run", *(name for run in runs for line in run.lines for name in line)}
    names = {key: f"settings.{key}" if key in taken else key for key in keys}
    rows = []
    for run in runs:
        run_columns = {"run": str(run.place)} | {name: run.settings.get(key) for key, name in names.items()}
        rows += [run_columns | line for line in run.lines]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=["run", *names.values()])

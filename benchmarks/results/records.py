"""The scores and curves of finished studies, as the rows of two CSV files."""

import json
import subprocess
from pathlib import Path

import pandas as pd

import parmod as pm
from benchmarks.results.suite import GREEDY, LINES, TRAINING, Case
from benchmarks.results.training import PARMOD, commits_file, folders
from parmod.cli.catalog import as_typed
from parmod.envs.factory import canonical_env_name
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.summaries import preset_settings
from parmod.runtime.trained.runs import Run, find_runs
from parmod.utils.settings import defaults_of

_KEY = ["agent", "env", "seed"]


class RecordError(Exception):
    pass


def compared(case: Case, out: Path, metric: str, last: int) -> dict[Path, float]:
    """Each run's score, by its folder. Runs whose settings differ would be several groups, and are refused."""
    command = [*PARMOD, "compare", *folders(case, out), "--metric", metric, "--last", str(last), "--json"]
    groups = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["groups"]
    if len(groups) > 1:
        raise RecordError(f"The runs in {out / case.name} differ in their settings. Delete that folder, and run again.")
    [group] = groups
    return {Path(folder).resolve(): score for folder, score in zip(group["folders"], group["scores"], strict=True)}


def changed_settings(case: Case, run: Run) -> str:
    """As --set takes them, without those that both the defaults and the presets would give."""
    agent = pm.lookup("module", case.agent)
    defaults = defaults_of(JobConfig) | defaults_of(agent.Config)
    of_job, of_agent = preset_settings(agent, canonical_env_name(case.env))
    tables = defaults, defaults | of_job | of_agent
    own = {key: as_typed(value) for key, value in run.settings.items() if key not in _KEY}
    changed = [key for key in own if any(own[key] != as_typed(table.get(key)) for table in tables)]
    return " ".join(f"{key}={own[key]}" for key in changed)


def read_study(case: Case, out: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    training, greedy = compared(case, out, TRAINING, LINES // 10), compared(case, out, GREEDY, 1)
    commits = " ".join(commits_file(case, out).read_text().split())
    scores, curves = [], []
    for run in find_runs(folders(case, out)):
        key, folder = {"agent": case.agent, "env": case.env, "seed": run.settings["seed"]}, run.place.resolve()
        machine = next(run.folder.checkpoints.newest_first()).manifest["machine"]
        scores.append(
            key
            | {"env_steps": run.summary.env_steps, TRAINING: training[folder], GREEDY: greedy[folder]}
            | {"wall_s": round(run.lines[-1]["wall_s"]), "commit": commits, "cpu": machine["cpu"]}
            | {"exact": run.summary.exact, "digest": run.summary.digest[:16], "settings": changed_settings(case, run)}
        )
        curves += [key | {"env_steps": steps, "return": value} for steps, value in run.curve(case.method.metric)]
    return pd.DataFrame(scores).round(1), pd.DataFrame(curves).round(1)


def read(path: Path) -> pd.DataFrame:
    # Or a hash of digits, perhaps with one "e", would be read as a number.
    return pd.read_csv(path, dtype={"commit": str, "digest": str}) if path.exists() else pd.DataFrame(columns=_KEY)


def rows_of(case: Case, table: pd.DataFrame) -> pd.DataFrame:
    return table[(table.agent == case.agent) & (table.env == case.env)]


def record(scores: pd.DataFrame, curves: pd.DataFrame, case: Case, data: Path) -> None:
    """Replaces the case's rows, and keeps those of the others."""
    data.mkdir(parents=True, exist_ok=True)
    for name, rows in ("scores.csv", scores), ("curves.csv", curves):
        old = read(data / name)
        others = old.drop(rows_of(case, old).index)
        table = pd.concat([others, rows]) if len(others) else rows
        table.sort_values(_KEY, kind="stable").to_csv(data / name, index=False)

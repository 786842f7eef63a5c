"""The verb tune."""

import functools
import json
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from parmod.cli.training import refuse_other_names, take_names
from parmod.runtime.job import Job
from parmod.runtime.plan import flatten
from parmod.runtime.stopping import EXIT_STOPPED
from parmod.runtime.tune.search import Outcome, run_search
from parmod.runtime.tune.space import SearchConfig, checked_space
from parmod.utils import files, settings
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.settings_files import read_settings

_TABLES = ("env_kwargs", "cpus", "gpus")


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def tune(arguments: Namespace) -> int:
    path = Path(arguments.file)
    table = read_settings(path)
    agent, env = take_names(table)
    if arguments.job is None and not (agent and env):
        raise UsageError(f"{path} must name an agent and an env.")
    search = settings.build(
        SearchConfig, {key: table.pop(key) for key in settings.fields_of(SearchConfig) if key in table}
    )
    in_file = {key: table.pop(key, None) for key in ("jobdir", "store", "policy_store")}
    folder = Path(arguments.jobdir or in_file["jobdir"] or Path("runs", path.stem)).absolute()
    job = arguments.job or Job(str(env), {"agent": str(agent)})
    refuse_other_names(job, agent, env, path)
    table = {"threads": job.given("threads", int, 1)} | table  # trials share the cores
    job = job.with_settings(**table, **({"ray_address": arguments.ray_address} if arguments.ray_address else {}))
    space = checked_space(search, job)
    outcome = run_search(job, search, space, arguments.store or in_file["store"] or folder, _report)

    _print_ranking(outcome, list(space))
    for values, error in outcome.failures:
        _report(f"warning: the trial with {values} failed: {error}")
    if not outcome.is_complete:
        _report("The search was stopped. Run it again to go on.")
        return EXIT_STOPPED
    if not outcome.ranking:
        raise ParmodError("Every trial failed.")
    best = outcome.ranking[0]
    names = {} if arguments.job else {"agent": agent, "env": env}
    given = {key: value for key, value in table.items() if value or key not in (*_TABLES, *job.modules)}
    _write_toml(folder / "best.toml", names | dict(flatten(settings.convert("", given, dict))) | best.values)
    if best.results[0].checkpoint:
        shutil.rmtree(folder / "best", ignore_errors=True)
        best.results[0].checkpoint.to_directory(str(folder / "best"))
    print(f"The best settings are in {folder / 'best.toml'}, and their best trial is in {folder / 'best'}.")
    return 0


def _print_ranking(outcome: Outcome, keys: list[str]) -> None:
    table = Table("rank", *keys, "return", "steps", "seeds", "best trial", box=None)
    for rank, candidate in enumerate(outcome.ranking, 1):
        values = [
            Text(f"{value:.3g}" if isinstance(value, float) else str(value)) for value in candidate.values.values()
        ]
        means = f"{candidate.mean('episode_return'):.1f}", f"{candidate.mean('env_steps'):,.0f}"
        table.add_row(str(rank), *values, *means, str(len(candidate.results)), Path(candidate.results[0].path).name)
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _write_toml(path: Path, values: dict[str, Any]) -> None:
    """Flat keys and JSON's numbers, strings and lists are all valid TOML."""
    dump = functools.partial(json.dumps, ensure_ascii=False)
    lines = [
        f"{key if key.isidentifier() else dump(key)} = {dump('none' if value is None else value)}\n"
        for key, value in values.items()
    ]
    with files.atomic_file(path) as file:
        file.write("".join(lines).encode())

"""The verb tune."""

import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from parmod.cli.training import refuse_other_names, take_names
from parmod.runtime.config.settings_files import read_settings, write_settings
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.views import given_settings
from parmod.tuning.search import Outcome, run_search
from parmod.tuning.space import SearchConfig, checked_space
from parmod.tuning.trainable import refuse_trackers
from parmod.utils import settings
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.signals import EXIT_STOPPED


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def tune(arguments: Namespace) -> int:
    path = Path(arguments.file)
    table = read_settings(path)
    agent, env = take_names(table)
    if arguments.job is None and not (agent and (env or "dataset" in table)):
        raise UsageError(f"{path} must name an agent, and an env or a dataset.")
    search = settings.build(
        SearchConfig, {key: table.pop(key) for key in settings.fields_of(SearchConfig) if key in table}
    )
    in_file = {key: table.pop(key, None) for key in ("jobdir", "store", "policy_store")}
    folder = Path(arguments.jobdir or in_file["jobdir"] or Path("runs", path.stem)).absolute()
    job = arguments.job or JobSpec(env or None, {"agent": str(agent)})
    refuse_other_names(job, agent, env, path)
    table = {"threads": job.given("threads", int, 1)} | table  # trials share the cores
    job = job.with_settings(**table, **({"ray_address": arguments.ray_address} if arguments.ray_address else {}))
    refuse_trackers(job)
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
    names = {} if arguments.job else {"agent": agent} | ({"env": env} if env else {})
    write_settings(folder / "best.toml", names | given_settings(job.with_settings(**best.values), table, best.values))
    if best.results[0].checkpoint and outcome.storage:
        outcome.storage.fetch(best.results[0].checkpoint, folder / "best")
    print(f"The best settings are in {folder / 'best.toml'}, and their best trial is in {folder / 'best'}.")
    return 0


def _print_ranking(outcome: Outcome, keys: list[str]) -> None:
    table = Table("rank", *keys, "return", "steps", "seeds", "best trial", box=None)
    for rank, candidate in enumerate(outcome.ranking, 1):
        values = [
            Text(f"{value:.3g}" if isinstance(value, float) else str(value)) for value in candidate.values.values()
        ]
        score = candidate.mean("episode_return")
        means = f"{score:.3g}" if 0 < abs(score) < 1 else f"{score:.1f}", f"{candidate.mean('env_steps'):,.0f}"
        table.add_row(str(rank), *values, *means, str(len(candidate.results)), Path(candidate.results[0].path).name)
    Console(width=None if sys.stdout.isatty() else 200).print(table)

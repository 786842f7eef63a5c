"""The verb tune."""

import statistics
import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from parmod.cli.studies import resume_advice
from parmod.cli.train import refuse_other_names, take_names
from parmod.runtime.config.settings_files import read_settings, write_settings
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.summaries import given_settings
from parmod.runtime.loop.session import StartOptions
from parmod.system.signals import EXIT_STOPPED
from parmod.tuning.best_folder import place_best
from parmod.tuning.job_trial import refuse_trackers
from parmod.tuning.search import Candidate, Search
from parmod.tuning.space import SearchConfig, checked_space, values_at
from parmod.utils import settings
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.secrets import hidden


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def tune(arguments: Namespace) -> int:
    path = Path(arguments.file)
    table = read_settings(path)
    agent, env = take_names(table)
    if arguments.job is None and not (agent and (env or {"dataset", "job.dataset"} & table.keys())):
        raise UsageError(f"{path} must name an agent, and an env or a dataset.")
    config = settings.build(
        SearchConfig, {key: table.pop(key) for key in settings.fields_of(SearchConfig) if key in table}
    )
    in_file = {key: table.pop(key, None) for key in ("jobdir", "store", "policy_store")}
    folder = Path(arguments.jobdir or in_file["jobdir"] or Path("runs", path.stem)).absolute()
    job = arguments.job or JobSpec(env or None, {"agent": str(agent)})
    refuse_other_names(job, agent, env, path)
    table = {"job.threads": job.given("threads", int, 1)} | table  # trials share the cores
    job = job.with_settings(**table, **({"job.ray_address": arguments.ray_address} if arguments.ray_address else {}))
    refuse_trackers(job)
    space = checked_space(config, job)
    search = Search(job, config, space, _report)
    options = StartOptions(allow_changes=arguments.allow_changes, overwrite=arguments.overwrite)
    with search.opened(arguments.store or in_file["store"] or folder, options):
        search.run()
        ranking = search.ranking()
        _print_ranking(ranking, list(space), search.criterion.metric)
        for trial in search.trials:
            if trial.status == "failed":
                _report(f"warning: the trial with {hidden(values_at(space, trial.point))} failed: {trial.error}")
        if not search.is_complete:
            _report(f"The search was stopped. {resume_advice(options)}")
            return EXIT_STOPPED
        if not ranking:
            raise ParmodError("Every trial failed.")
        if (best := ranking[0]).score is None:
            lacking = "kept the constraints" if search.has_constraints else f"a finite {search.criterion.metric}"
            raise ParmodError(f"No settings have {lacking} for each seed, so none are best.")
        names = {} if arguments.job else {"agent": agent} | ({"env": env} if env else {})
        chosen = given_settings(job.with_settings(**best.values), table, best.values)
        write_settings(folder / "best.toml", names | hidden(chosen))
        is_copy = place_best(search.storage, str(best.trials[0].saved_at), folder / "best")
    since = "" if is_copy else ", with your later work on it"
    print(f"The best settings are in {folder / 'best.toml'}, and their best trial is in {folder / 'best'}{since}.")
    return 0


def _print_ranking(ranking: list[Candidate], keys: list[str], metric: str) -> None:
    table = Table("rank", *keys, metric, "steps", "seeds", "best trial", box=None)
    for rank, candidate in enumerate(ranking, 1):
        values = [
            f"{value:.3g}" if isinstance(value, float) else str(value) for value in hidden(candidate.values).values()
        ]
        score, steps = candidate.score, statistics.fmean(trial.env_steps for trial in candidate.trials)
        shown = "-" if score is None else f"{score:.3g}" if 0 < abs(score) < 1 else f"{score:.1f}"
        cells = *values, shown, f"{steps:,.0f}", str(len(candidate.trials)), candidate.trials[0].name
        table.add_row(str(rank), *map(Text, cells))
    Console(width=None if sys.stdout.isatty() else 200).print(table)

"""The verb eval."""

import functools
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from parmod.cli import tables, verdicts, video
from parmod.cli.job_arguments import open_trained
from parmod.cli.parser import assignments
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.trained.evaluation import Evaluation, checked_episodes
from parmod.runtime.workers.limits import Cost
from parmod.system.files import json_text
from parmod.utils.errors import UsageError


def evaluate(arguments: Namespace) -> None:
    if arguments.dataset is not None:
        verdicts.judge_on_log(arguments)
        return
    tables.check_suffix(arguments.out)
    episodes = checked_episodes(20 if arguments.episodes is None else arguments.episodes)
    settings = assignments(arguments.set)
    if arguments.video:
        video.prepare_rendering(Path(arguments.video))
    evaluation = Evaluation(open_trained(arguments), episodes, arguments.env, settings)
    if arguments.video:
        _require_rendering(evaluation.resolved.for_evaluation()[0])
        with video.recording(Path(arguments.video)) as record:
            scores = evaluation.play(record, render_mode="rgb_array")
    else:
        scores = evaluation.play()
    rows, means = _episode_table(scores)
    if arguments.json:
        print(json_text(scores), file=arguments.stdout)
    else:
        _print_summary(scores, episodes)
        tables.print_table([*rows, means])
    if arguments.out:
        tables.write_table(arguments.out, numbers=rows, shown=[*rows, means], data=scores)


def _episode_table(scores: dict[str, Any]) -> tuple[list[tuple], tuple]:
    """The header with a row for each episode, and the row of their means."""
    extra = {f"return/{agent}": returns for agent, returns in scores.get("agent_returns", {}).items()}
    extra |= {f"info/{key}": values for key, values in scores["info"].items()}
    episodes = enumerate(zip(scores["returns"], scores["lengths"], *extra.values(), strict=True), 1)
    rows = [("episode", "return", "length", *extra), *((number, *values) for number, values in episodes)]
    present = ([value for value in column if value is not None] for column in extra.values())
    extra_means = (fmean(values) if values else None for values in present)
    return rows, ("mean", scores["mean_return"], scores["mean_length"], *extra_means)


def _print_summary(scores: dict[str, Any], episodes: int) -> None:
    details = f", {scores['success_rate']:.0%} successful" if "success_rate" in scores else ""
    details += f", {cut} cut before their end" if (cut := scores.get("cut_episodes")) else ""
    print(
        f"Mean return {scores['mean_return']:.1f} ± {scores['std_return']:.1f} over {episodes} episodes{details}, "
        f"after {scores['env_steps']:,} steps of training"
    )
    for key, cost in scores.get("constraints", {}).items():
        verdict = {"unknown": "more episodes are needed to tell"}.get(cost["verdict"], cost["verdict"])
        print(f"Constraint on {key}: {Cost.of_description(cost)}, {verdict}")
    for kind in ("policy", "team"):
        if means := scores.get(f"{kind}_returns"):
            print(f"By {kind}: {', '.join(f'{name} {mean:.3g}' for name, mean in means.items())}")


def _require_rendering(resolved: ResolvedJob) -> None:
    make = functools.partial(resolved.make_env.vector, 1, 0) if resolved.config.vector else resolved.make_env
    try:
        make(render_mode="rgb_array").close()
    except TypeError as error:
        raise UsageError(f"For --video, the env or its factory must take render_mode: {error}") from error

"""The verbs that read a job: inspect and eval."""

import dataclasses
import json
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from parmod.cli import tables, video
from parmod.cli.parser import assignments
from parmod.runtime.checkpoints.backup_targets import summarise_store
from parmod.runtime.checkpoints.folder import RECORD, JobFolder
from parmod.runtime.config.spec import JobSpec
from parmod.stores import DataStore
from parmod.stores.backends import STORE_ROOT
from parmod.stores.deadlines import USUAL_SECONDS
from parmod.stores.parameters import is_url
from parmod.system.files import json_text
from parmod.utils.errors import UsageError

if TYPE_CHECKING:  # these load Gymnasium, which `inspect` does without
    from parmod.runtime.config.resolved import ResolvedJob
    from parmod.runtime.trained.runs import Runs
    from parmod.runtime.trained.trained_job import Trained


def folder_of(arguments: Namespace) -> Path | str:
    """A job script may leave the folder out."""
    return arguments.folder or arguments.job.folder


def runs_of(arguments: Namespace) -> "Runs":
    """A job script may leave the folders out, for its study or else its one job."""
    from parmod.runtime.trained.runs import find_runs

    if arguments.folders:
        return find_runs(arguments.folders)
    return find_runs([study if (study := arguments.job.study_folder).is_dir() else arguments.job.folder])


def store_at(place: str | Path, timeout: float = USUAL_SECONDS) -> DataStore | None:
    is_store = is_url(str(place)) or (Path(place, STORE_ROOT).is_dir() and not Path(place, RECORD).exists())
    return DataStore(place, timeout=timeout) if is_store else None


def known_job(arguments: Namespace, stored: dict[str, Any]) -> JobSpec | None:
    """The script's own job, or the one in an imported module that matches the folder."""
    if arguments.job:
        return arguments.job
    return next((job for job in arguments.imported_jobs if job.identity == JobSpec.identity_of(stored)), None)


def open_trained(arguments: Namespace) -> "Trained":
    from parmod.runtime.trained.trained_job import Trained

    folder = JobFolder.to_read(folder_of(arguments))
    job = known_job(arguments, folder.require_record()["settings"])
    return Trained.open(
        folder.path,
        best=arguments.best,
        checkpoint=arguments.checkpoint,
        job=job,
        needs_env=False,
        allow_changes=arguments.allow_changes,
    )


def _folder_facts(folder: JobFolder, *, verify: bool) -> dict[str, Any]:
    facts = dataclasses.asdict(folder.summary())
    if verify:
        verified = [
            one for one in map(folder.checkpoints.verify, folder.checkpoints.newest_first()) if not one.was_pruned
        ]
        facts["problems"] = list(dict.fromkeys(problem for checkpoint in verified for problem in checkpoint.problems))
    return facts


def inspect(arguments: Namespace) -> int:
    store = store_at(folder_of(arguments))
    if store and arguments.verify:
        raise UsageError("--verify checks a local folder. A store's files are checked as they are fetched.")
    if store:
        facts = dataclasses.asdict(summarise_store(store))
    else:
        facts = _folder_facts(JobFolder.to_read(folder_of(arguments)), verify=arguments.verify)
    if arguments.json:
        print(json_text(facts), file=arguments.stdout)
    else:
        shown = {"job": JobSpec.identity_of(facts.pop("settings"))} | facts
        for name, value in shown.items():
            if value is not None:
                print(f"{name:13}{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
    return 1 if facts.get("problems") else 0


def evaluate(arguments: Namespace) -> None:
    from parmod.runtime.trained.evaluation import Evaluation, checked_episodes

    tables.check_suffix(arguments.out)
    episodes, settings = checked_episodes(arguments.episodes), assignments(arguments.set)
    if arguments.video:
        video.prepare_rendering(Path(arguments.video))
    evaluation = Evaluation(open_trained(arguments), episodes, arguments.env, settings)
    if arguments.video:
        _require_rendering(evaluation.resolved.for_evaluation()[0])
        with video.recording(Path(arguments.video)) as record:
            scores = evaluation.play(record, render_mode="rgb_array")
    else:
        scores = evaluation.play()
    more = {f"return/{agent}": own for agent, own in scores.get("agent_returns", {}).items()}
    more |= {f"info/{key}": own for key, own in scores["info"].items()}
    columns = zip(range(1, episodes + 1), scores["returns"], scores["lengths"], *more.values(), strict=True)
    numbers = [("episode", "return", "length", *more), *columns]
    given = ([value for value in own if value is not None] for own in more.values())
    shown = [
        *numbers,
        ("mean", scores["mean_return"], scores["mean_length"], *(fmean(own) if own else None for own in given)),
    ]
    if arguments.json:
        print(json_text(scores), file=arguments.stdout)
    else:
        success = f", {scores['success_rate']:.0%} successful" if "success_rate" in scores else ""
        success += f", {cut} cut before their end" if (cut := scores.get("cut_episodes")) else ""
        print(
            f"Mean return {scores['mean_return']:.1f} ± {scores['std_return']:.1f} over {episodes} episodes{success}, "
            f"after {scores['env_steps']:,} steps of training"
        )
        for kind in ("policy", "team"):
            if means := scores.get(f"{kind}_returns"):
                print(f"By {kind}: {', '.join(f'{name} {mean:.3g}' for name, mean in means.items())}")
        tables.print_table(shown)
    if arguments.out:
        tables.write_table(arguments.out, numbers=numbers, shown=shown, data=scores)


def _require_rendering(resolved: "ResolvedJob") -> None:
    if resolved.config.vector:
        raise UsageError("--video needs single envs, and this job uses a vector env.")
    try:
        resolved.make_env(render_mode="rgb_array").close()
    except TypeError as error:
        raise UsageError(f"For --video, the env or its factory must take render_mode: {error}") from error

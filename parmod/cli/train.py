"""The verbs train and resume."""

import dataclasses
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from parmod.cli import studies
from parmod.cli.imported_classes import refuse_unregistered
from parmod.cli.job_arguments import folder_of, known_job, store_at
from parmod.cli.parser import FLAGS, added_modules, assignments
from parmod.cli.progress import progress_display
from parmod.datasets import tables
from parmod.envs.factory import canonical_env_name
from parmod.runtime.checkpoints.backup_targets import stored_job
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.job_config import first_store_timeout, job_keys
from parmod.runtime.config.settings_files import read_settings
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.interruptions import run_job
from parmod.runtime.loop.session import StartOptions
from parmod.runtime.trained.trained_job import job_for
from parmod.stores.mirror import Mirror
from parmod.system.signals import EXIT_STOPPED
from parmod.utils.errors import UsageError
from parmod.utils.settings import Untyped, convert


def _flag_settings(arguments: Namespace) -> dict[str, Any]:
    flags = {name: value for name in FLAGS if (value := getattr(arguments, name)) is not None}
    trackers = {"tracker": Untyped(",".join(arguments.tracker))} if arguments.tracker else {}
    if arguments.dataset and (len(arguments.dataset) > 1 or not arguments.dataset[0]):
        raise UsageError("--dataset takes one dataset. Join several into one first, as `minari combine` does.")
    dataset = {"dataset": arguments.dataset[0]} if arguments.dataset else {}
    jobdir = {} if arguments.jobdir is None else {"jobdir": arguments.jobdir}
    return assignments(arguments.set) | job_keys(flags | trackers | dataset) | jobdir


def take_names(table: dict[str, Any]) -> tuple[str | None, str | None]:
    """Remove and return a settings file's agent and env. `agent` may also be a table, with the agent's `name`."""
    agent = table.get("agent")
    agent = agent.pop("name", None) if isinstance(agent, dict) else table.pop("agent", None)
    env = table.pop("env", None)
    return agent and convert("agent", agent, str), env and convert("env", env, str)


def refuse_other_names(job: JobSpec, agent: str | None, env: str | None, path: object) -> None:
    """A file may repeat the names of a script's or a folder's job, but cannot change them."""
    names = {recipe.name.lower() for recipe in job.modules.values()}
    if agent and agent.lower() not in names:
        raise UsageError(f"{path} names the agent {agent!r}, but this job is {job.identity}.")
    if env and env != job.env_name and canonical_env_name(env) != job.env_name:
        raise UsageError(f"{path} names the env {env!r}, but this job is {job.identity}.")


def train(arguments: Namespace) -> int:
    table = read_settings(Path(arguments.config)) if arguments.config else {}
    agent, env = take_names(table)
    job, flags = arguments.job, _flag_settings(arguments)
    varied = studies.dimensions(arguments, flags)
    if job is None:
        agent, env = arguments.agent or agent, arguments.env or env
        if "agent" in varied and agent and not env:  # the one name that was typed
            agent, env = None, agent
        for key, name in (("agent", agent), ("env", env)):
            if name and name.lower() not in map(str.lower, varied.get(key, [name])):
                raise UsageError(f"--vary {key} leaves out {name}, which is named too. Add it there, or drop it.")
        agent, env = varied.get("agent", [agent])[0], varied.get("env", [env])[0]
        if not (agent and (env or {"dataset", "job.dataset"} & {*table, *flags, *varied})):
            raise UsageError(
                "Name an agent and an env, as in `parmod train ppo CartPole-v1`, or in a --config file. With "
                "--dataset, the env may be left out."
            )
        if env and env.lower().endswith((".npz", ".h5", ".hdf5", *tables.SUFFIXES)):
            raise UsageError(f"{env} is not an env. To learn from that file, write --dataset {env}.")
        refuse_unregistered(arguments, agent, env)
        job = JobSpec(env or None, {"agent": agent})
    else:
        refuse_other_names(job, agent, env, arguments.config)
    added = added_modules(arguments)
    for name in added.values():
        refuse_unregistered(arguments, name, None)
    job = job._with_modules(added).with_settings(**table).with_settings(**flags)
    if varied:
        return studies.train_study(job, varied, _start_options(job, arguments), arguments)
    return _run(job, arguments)


def resume(arguments: Namespace) -> int:
    place = arguments.folder or arguments.jobdir or folder_of(arguments)
    table = read_settings(Path(arguments.config)) if arguments.config else {}
    seconds = first_store_timeout([table, _flag_settings(arguments)]) / 2  # the job then makes a contact of its own
    if store := store_at(place, seconds):
        stored = stored_job(store)["record"]["settings"]
        job = job_for(stored, store.url, known_job(arguments, stored))
        job = job._with_job_settings(jobdir=None, store=place, seed=stored["job"]["seed"])
    else:
        folder = JobFolder(place)
        if arguments.jobdir and JobFolder(arguments.jobdir).path != folder.path:
            raise UsageError("A job resumes in its own folder. To resume it elsewhere, copy the folder there first.")
        stored = folder.require_record()["settings"]
        job = job_for(stored, folder.path, known_job(arguments, stored))
    agent, env = take_names(table)
    refuse_other_names(job, agent, env, arguments.config)
    table.pop("jobdir", None)
    return _run(job.with_settings(**table).with_settings(**_flag_settings(arguments)), arguments)


def _start_options(job: JobSpec, arguments: Namespace) -> StartOptions:
    """The options that the flags ask for. This also sets the job's mirror."""
    if arguments.mirror:
        job.mirror = Mirror(arguments.mirror, arguments.sync_command or Mirror.sync, arguments.delete_command)
    elif arguments.sync_command or arguments.delete_command:
        raise UsageError("--sync-command and --delete-command need --mirror TARGET.")
    max_minutes = convert("--max-minutes", arguments.max_minutes, float | None)
    flags = arguments.allow_changes, arguments.init_from, arguments.skip_lost_segments
    return StartOptions(max_minutes, *flags, owns_process=True, overwrite=getattr(arguments, "overwrite", False))


def _run(job: JobSpec, arguments: Namespace) -> int:
    options = _start_options(job, arguments)
    if submission := os.environ.get("PARMOD_OVERWRITE_ONCE"):  # its first start may have ended before it began
        record = JobFolder(job.folder).read_record()
        is_due = record is not None and record.get("submission") != submission
        options = dataclasses.replace(options, overwrite=options.overwrite or is_due, submission=submission)
    with progress_display(quiet=arguments.quiet) as show:
        summary = run_job(job, options, show)
    if not arguments.quiet:
        print(f"{summary.status.capitalize()} at {summary.env_steps:,} steps, in {summary.jobdir}")
    return 0 if summary.status == "finished" else EXIT_STOPPED

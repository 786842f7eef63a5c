"""A study: every combination of some settings' values, each an ordinary job in a folder named after them."""

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import gymnasium as gym

from parmod.runtime.checkpoints.folder import RECORD, JobFolder
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec, module
from parmod.runtime.loop.code_digests import Digests, code_digests
from parmod.runtime.loop.resuming import job_to_overwrite, resolve_for_resume
from parmod.runtime.loop.session import StartOptions
from parmod.runtime.loop.tracking import require_trackers
from parmod.runtime.placements.fork_server import ForkServer
from parmod.runtime.placements.rpc import CodeBundle
from parmod.stores import StoreError
from parmod.stores.mirror import Mirror
from parmod.stores.parameters import is_url
from parmod.utils import devices, libraries
from parmod.utils.errors import UsageError
from parmod.utils.settings import guess_value
from parmod.utils.temporary import temporary_name

logger = logging.getLogger(__name__)
_LONGEST_NAME = 120  # bytes, of the 255 that a file system allows


@dataclass
class StudyRun:
    name: str
    values: dict[str, Any]
    job: JobSpec
    config: JobConfig | None = None  # None if it cannot even be resolved, which running it will report
    code: Digests | None = None
    env_steps: int = 0
    status: str | None = None
    error: str = ""

    @property
    def steps(self) -> int:
        return self.config.steps if self.config else 0

    @property
    def folder(self) -> JobFolder:
        return JobFolder(self.job.folder)


class Study:
    """Refuses bad input in any combination before a run starts."""

    def __init__(self, job: JobSpec, varied: Mapping[str, list[Any]], options: StartOptions) -> None:
        if job.jobdir is None and varied.keys() & {"agent", "env"}:
            raise UsageError("With --vary agent or env, name the study's folder with --jobdir.")
        self.folder, self.options = JobFolder(job.study_folder).path, options
        if (self.folder / RECORD).exists():
            raise UsageError(
                f"{self.folder} holds one job, and a study needs a folder of its own. Choose another --jobdir."
            )
        job = job.with_settings(jobdir=self.folder)
        # Seeds vary slowest, so that a study which is cut short has some of every group.
        varied = {"seed": [job.given("seed", int, 0)]} | dict(varied)
        combinations = [dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())]
        self.runs = [StudyRun(run_name(values), values, job_of(job, values)) for values in combinations]
        name, count = Counter(run.name for run in self.runs).most_common(1)[0]
        if count > 1:
            raise UsageError(f"A value is given twice, so two runs would be {name}.")
        records = [None if options.overwrite else run.folder.read_record() for run in self.runs]
        libraries.use_onednn(next((record.get("onednn", "") for record in records if record), ""))
        ForkServer.shared()  # it imports TensorFlow while this process does
        self.bundle = _pack(job)  # before any env is built here, which may change the script's globals
        self._check(records)
        if options.overwrite:
            self._check_overwrite()
        if job.mirror:
            self._create(job.mirror)

    def _check(self, records: list[Any]) -> None:
        known: dict[str, tuple] = {}  # seeds resolve alike, and building an env may be slow
        for run, record in zip(self.runs, records, strict=True):
            stored = record and record["settings"] | {"job": record["settings"]["job"] | {"seed": 0, "store": None}}
            if (key := json.dumps([run.values | {"seed": 0}, stored])) not in known:
                resolved = _resolved(run, record, self.options)
                known[key] = (resolved.config, code_digests(resolved, ())) if resolved else (None, None)
            run.config, run.code = known[key]
            if run.config and record:
                run.env_steps = run.folder.summary().env_steps
                run.status = "finished" if record["status"] == "finished" and run.env_steps >= run.steps else None
            if run.config and run.config.placement != "ray" and run.status != "finished":
                for scope, device in run.config.devices.items():
                    devices.require(device, scope)

    def _check_overwrite(self) -> None:
        for run in self.runs:
            if job_to_overwrite(run.job, run.folder) and run.folder.is_in_use():
                raise UsageError(f"A job is running in {run.folder.path}. Stop it first.")
        names = {run.name for run in self.runs}
        if others := sorted(path.name for path in JobFolder(self.folder).study_runs() if path.name not in names):
            logger.warning(
                "--overwrite leaves %d runs that this command does not name, such as %s.", len(others), others[0]
            )

    def _create(self, mirror: Mirror) -> None:
        """By sending nothing. A transfer tool creates only the last folder of a target, which is the run's own."""
        (empty := temporary_name(self.folder / "empty")).mkdir(parents=True)
        try:
            mirror.push(str(empty))
        except StoreError as error:
            raise UsageError(str(error)) from None
        finally:
            empty.rmdir()


def clear_runs(runs: Iterable[StudyRun]) -> None:
    """Delete the old jobs of runs that have yet to start, or an interrupted study would keep them among the new."""
    for run in runs:
        if run.config and (folder := run.folder).read_record():
            folder.lock()
            with contextlib.ExitStack() as closing:
                closing.callback(folder.unlock)
                folder.clear()
                (folder.path / RECORD).unlink(missing_ok=True)


def job_of(study: JobSpec, combination: Mapping[str, Any]) -> JobSpec:
    name, values, job = run_name(combination), dict(combination), copy.copy(study)
    job.env = str(values.pop("env")) if "env" in values else job.env
    job.modules = {"agent": module(str(values.pop("agent")))} if "agent" in values else job.modules
    for key in ("store", "policy_store"):
        if url := job.given(key, str | None, None):
            values[key] = _beneath(url, name)
    job.mirror = job.mirror and dataclasses.replace(job.mirror, target=f"{job.mirror.target.rstrip('/')}/{name}")
    return job.with_settings(jobdir=study.folder / name, **values)


def _pack(job: JobSpec) -> CodeBundle:
    """With the Gymnasium id of its env, which may replace one that comes with Gymnasium."""
    own = {job.env_name: gym.registry[job.env_name]} if job.env_name in gym.registry else {}
    return CodeBundle.pack((job, own, sys.modules.get("ale_py")))  # which registers its ids when it is imported


def _resolved(run: StudyRun, record: Any, options: StartOptions) -> ResolvedJob | None:
    try:
        if record:
            resolved = resolve_for_resume(
                run.job, record["settings"], str(run.job.folder), allow_changes=options.allow_changes
            )
        else:
            resolved = resolve(run.job)
    except UsageError as error:
        raise UsageError(f"{run.name}: {error}") from error
    except Exception:  # the user's env failed with these values, which must not stop the other runs
        return None
    require_trackers(resolved.config)
    return resolved


def run_name(values: Mapping[str, Any]) -> str:
    """Such as "lr=0.001,seed=0", whatever the order of the flags and however a number is spelled."""
    pairs = [
        (key, _spelled(guess_value(str(values[key])))) for key in sorted(values, key=lambda key: (key == "seed", key))
    ]
    exact = ",".join(f"{key}={text}" for key, text in pairs)
    safe = ",".join("=".join(re.sub(r"[^\w.+-]", "_", part) for part in pair) for pair in pairs).lstrip(".-")
    if safe == exact and len(safe.encode()) <= _LONGEST_NAME:
        return safe
    head = safe.rpartition(",")[0].encode()[:_LONGEST_NAME].decode(errors="ignore")
    return f"{head}~{hashlib.sha256(repr(pairs[:-1]).encode()).hexdigest()[:8]},seed={values['seed']}"


def _spelled(value: Any) -> str:
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return "x".join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)


def _beneath(url: str, name: str) -> str:
    place, mark, options = url.partition("?") if is_url(url) else (url, "", "")
    return f"{place.rstrip('/')}/{quote(name, '=,+') if url.startswith('file://') else name}{mark}{options}"

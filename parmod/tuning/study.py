"""A study: every combination of some settings' values, each an ordinary job in a folder named after them."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import gymnasium as gym

from parmod.runtime.checkpoints.folder import RECORD, JobFolder
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import IMPLIED, learning_settings
from parmod.runtime.loop.code_digests import Digests, code_digests
from parmod.runtime.loop.resume_checks import (
    FinishedJobError,
    edits_since,
    job_to_overwrite,
    require_allowed,
    require_same_results,
    resolve_for_resume,
)
from parmod.runtime.loop.session import StartOptions
from parmod.runtime.loop.tracker_processes import require_trackers
from parmod.runtime.placements.fork_server import ForkServer
from parmod.runtime.placements.rpc import CodeBundle
from parmod.runtime.trained.layouts import StudyRecord, standing_job
from parmod.stores import StoreError
from parmod.stores.mirror import Mirror
from parmod.stores.parameters import is_url
from parmod.system import devices, libraries
from parmod.system.temporary import temporary_name
from parmod.tuning.expected_code import expected_elsewhere
from parmod.tuning.run_names import labels_of, run_name
from parmod.utils.errors import UsageError
from parmod.utils.secrets import hidden

logger = logging.getLogger(__name__)


@dataclass
class StudyRun:
    name: str
    values: dict[str, Any]
    job: JobSpec
    config: JobConfig | None = None  # None if it cannot even be resolved, which running it will report
    code: Digests | None = None
    digest: str = ""  # of all that the command asks of it
    env_steps: int = 0
    status: str | None = None
    error: str = ""
    overwrites: bool = False  # the job in its folder
    misses_changes: bool = False  # it had finished before they were allowed, and stays as it is

    @property
    def steps(self) -> int:
        return self.config.steps if self.config else 0

    @property
    def folder(self) -> JobFolder:
        return JobFolder(self.job.folder)


class Study:
    """A study's runs. Bad input in any combination is refused before one of them starts."""

    kept_old_runs = False  # since an overwrite failed before any new run had trained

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
        labels = [labels_of(key, values) for key, values in varied.items()]
        self.runs = []
        for values, shown in zip(itertools.product(*varied.values()), itertools.product(*labels), strict=True):
            combination, name = dict(zip(varied, values, strict=True)), run_name(dict(zip(varied, shown, strict=True)))
            if (self.folder / run_name(combination)).exists():  # an earlier release put secrets in names too
                name = run_name(combination)
            self.runs.append(StudyRun(name, combination, job_of(job, name, combination)))
        name, count = Counter(run.name for run in self.runs).most_common(1)[0]
        if count > 1:
            raise UsageError(f"A value is given twice, so two runs would be {name}.")
        self._record = StudyRecord.read(self.folder)
        for name in self._record.outdated():
            self._record.overwrites[name]["for"] = None
        for run in self.runs:
            run.overwrites = options.overwrite or self._record.holds_old_job(run.name)
        records = [None if run.overwrites else run.folder.read_record() for run in self.runs]
        libraries.use_onednn(next((record["onednn"] for record in records if record), ""))
        if not options.allow_changes:
            _pass_on_settings(self.runs, records)
        ForkServer.shared()  # it imports TensorFlow while this process does
        self.bundle = _pack(job, self.runs)  # before any env is built here, which may change the script's globals
        self._resolved: dict[str, tuple[ResolvedJob, Digests] | None] = {}  # building an env may be slow
        for run, record in zip(self.runs, records, strict=True):
            self._check(run, record)
        self._plan_overwrites()
        if missing := [run for run in self.runs if run.misses_changes]:
            if all(run.status == "finished" for run in self.runs):
                raise UsageError(missing[0].error)
            logger.info("%d runs had finished before the change, and stay as they are.", len(missing))
        if job.mirror:
            self._create_in_mirror(job.mirror)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Keep the study's record while it runs. An overwrite is written first, so that it resumes after a kill."""
        record, names = self._record, {run.name for run in self.runs}
        record.failed = [name for name in record.failed if name not in names]
        record.write()
        yield
        outdated = record.outdated()
        for run in self.runs:
            has_result = run.folder.read_record() and run.folder.summary().status == "finished"
            if run.status == "failed" and (run.name in outdated or not has_result):
                record.failed.append(run.name)
        if not outdated and all(run.status in ("finished", "failed") for run in self.runs):
            self.kept_old_runs = any(map(record.holds_old_job, names))
            record.overwrites = {}
        record.write()

    def _check(self, run: StudyRun, record: Any) -> None:
        stored = record and record["settings"] | {"job": record["settings"]["job"] | {"seed": 0, "store": None}}
        if (key := json.dumps([run.values | {"seed": 0}, stored])) not in self._resolved:  # seeds resolve alike
            resolved = _resolved(run, record, self.options)
            self._resolved[key] = (resolved, code_digests(resolved, ())) if resolved else None
        if (known := self._resolved[key]) is None:
            return
        resolved, code = known
        run.config, run.code = resolved.config, expected_elsewhere(code, resolved)
        wanted = [learning_settings(resolved.stored()), run.steps, code, hidden(self.options.init_from)]
        run.digest = hashlib.sha256(json.dumps(wanted, default=str).encode()).hexdigest()[:16]
        if record:
            run.env_steps = run.folder.summary().env_steps
            run.status = "finished" if record["status"] == "finished" and run.env_steps >= run.steps else None
            self._check_resume(run, resolved, code)
        if run.config.placement != "ray" and run.status != "finished":
            for scope, device in run.config.devices.items():
                devices.require(device, scope)

    def _check_resume(self, run: StudyRun, resolved: ResolvedJob, code: Digests) -> None:
        newest, options = next(run.folder.checkpoints.newest_first(), None), self.options
        if newest is None or not newest.manifest:
            return
        edits = edits_since(newest.manifest, code, options.init_from)
        if not options.allow_changes:
            require_allowed(edits, str(run.folder.path), allow_changes=False)
        if run.status == "finished":
            config = dataclasses.replace(resolved.config, seed=run.values["seed"])
            resolved = dataclasses.replace(resolved, config=config, jobdir=run.folder.path)
            try:
                require_same_results(resolved, newest, code, edits)
            except FinishedJobError as error:
                if not options.allow_changes:
                    raise
                run.misses_changes, run.error = True, str(error)

    def _plan_overwrites(self) -> None:
        overwrites = self._record.overwrites
        for run in self.runs:
            if run.overwrites and not self.options.overwrite and overwrites[run.name]["for"] not in (None, run.digest):
                del overwrites[run.name]  # nothing has been replaced yet, and this command asks for something else
                run.overwrites = False
                self._check(run, run.folder.read_record())
            if run.overwrites and job_to_overwrite(run.job, run.folder) and run.folder.is_in_use():
                raise UsageError(f"A job is running in {run.folder.path}. Stop it first.")
        if not self.options.overwrite:
            return
        self._record.overwrites = {name: overwrites[name] for name in self._record.outdated()}
        for run in self.runs:
            self._record.overwrites.setdefault(run.name, {"id": standing_job(run.folder), "for": run.digest})
        names = {run.name for run in self.runs}
        if others := sorted(path.name for path in JobFolder(self.folder).study_runs() if path.name not in names):
            logger.warning(
                "--overwrite leaves %d runs that this command does not name, such as %s.", len(others), others[0]
            )

    def _create_in_mirror(self, mirror: Mirror) -> None:
        """Create the study's folder in the mirror, since a transfer tool creates only a target's last folder."""
        (empty := temporary_name(self.folder / "empty")).mkdir(parents=True)
        try:
            mirror.push(str(empty))
        except StoreError as error:
            raise UsageError(str(error)) from None
        finally:
            empty.rmdir()


def _pass_on_settings(runs: list[StudyRun], records: list[Any]) -> None:
    """A run that has yet to begin takes the settings of its group, whatever the defaults have become since.

    An earlier release's settings follow from no job's length, so those of the same agent and env will do as well.
    """
    of_group, of_agent = dict[str, Any](), dict[str, Any]()
    keys = [(repr(run.values | {"seed": 0}), repr([run.values.get(key) for key in ("agent", "env")])) for run in runs]
    for (group, agent), record in zip(keys, records, strict=True):
        if record:
            of_group.setdefault(group, record["settings"])
        if record and IMPLIED in record["settings"]:
            of_agent.setdefault(agent, record["settings"])
    for (group, agent), run, record in zip(keys, runs, records, strict=True):
        if not (record or run.overwrites):
            run.job._earlier = of_group.get(group) or of_agent.get(agent)


def job_of(study: JobSpec, name: str, combination: Mapping[str, Any]) -> JobSpec:
    values = dict(combination)
    job = study._with_others(**{key: str(values.pop(key)) for key in ("agent", "env") if key in values})
    of_job = {"seed": values.pop("seed")}
    for key in ("store", "policy_store"):
        if url := job.given(key, str | None, None):
            of_job[key] = _subfolder_url(url, name)
    job.mirror = job.mirror and dataclasses.replace(job.mirror, target=f"{job.mirror.target.rstrip('/')}/{name}")
    return job.with_settings(**values)._with_job_settings(jobdir=study.folder / name, **of_job)


def _pack(job: JobSpec, runs: list[StudyRun]) -> CodeBundle:
    """The job's code and its envs' Gymnasium ids, which may replace those that come with Gymnasium."""
    names = [one.env_name for one in {id(run.job.env): run.job for run in runs}.values()]
    env_ids = {name: gym.registry[name] for name in names if name in gym.registry}
    return CodeBundle.pack((job, env_ids, sys.modules.get("ale_py")))  # which registers its ids when it is imported


def _resolved(run: StudyRun, record: Any, options: StartOptions) -> ResolvedJob | None:
    try:
        if record:
            place, given = str(run.job.folder), record["given"]
            resolved = resolve_for_resume(
                run.job, record["settings"], place, allow_changes=options.allow_changes, given=given
            )
        else:
            resolved = resolve(run.job)
    except UsageError as error:
        raise UsageError(f"{run.name}: {error}") from error
    except Exception:  # the user's env failed with these values, which must not stop the other runs
        return None
    require_trackers(resolved.config)
    return resolved


def _subfolder_url(url: str, name: str) -> str:
    place, mark, options = url.partition("?") if is_url(url) else (url, "", "")
    return f"{place.rstrip('/')}/{quote(name, '=,+') if url.startswith('file://') else name}{mark}{options}"

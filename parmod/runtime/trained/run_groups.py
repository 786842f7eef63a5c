"""Sorts runs into groups that differ only in their seed."""

import functools
import itertools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config.job_config import AFFECT_LEARNING, JobConfig
from parmod.runtime.loop import code_digests
from parmod.runtime.loop.teachers import teacher_digest
from parmod.runtime.trained.baselines import ENDLESS, Baseline, played_env
from parmod.runtime.trained.runs import Run, differing
from parmod.stores.parameters import is_url
from parmod.system.files import sha256_of_bytes
from parmod.utils.secrets import hidden
from parmod.utils.settings import fields_of

logger = logging.getLogger(__name__)
_DEFINE_EVALUATION = {"eval_env", "eval_env_kwargs", "eval_max_steps", "eval_episodes", "eval_policies"}
_IGNORED_SETTINGS = fields_of(JobConfig).keys() - (AFFECT_LEARNING - {"seed", "threads"}) - _DEFINE_EVALUATION
_DEFINE_TASK = {"env_kwargs", "dataset", *_DEFINE_EVALUATION} - {"eval_episodes"}  # where there are several envs
Traits = dict[str, Any]  # the settings that a group's runs share, and whatever else sets it apart
Part = tuple[Traits, list[Run]]


@dataclass(eq=False)
class Group:
    """A `task` is the env, and among several envs also its arguments. Groups of one `method` differ only by task."""

    label: str
    runs: list[Run]
    method: str
    task: str
    traits: Traits
    function: Baseline | None = None  # which stands here in place of runs

    @property
    def had_preset(self) -> bool | None:
        """None if that is not known."""
        presets = [run.preset for run in self.runs]
        return any(presets) or (None if None in presets else False)


def group_runs(runs: list[Run], also: Collection[str] = ()) -> list[Group]:
    """Groups by the settings of learning and evaluation, the dataset, the teacher, the code and the settings `also`."""
    teachers = {run: _teacher(run.summary.init_from) for run in runs if run.summary.init_from}
    teacher_names = _unique_names(dict(reversed(teachers.values())))
    data_names = _unique_names({run.data: Path(run.settings["dataset"]).name for run in runs if run.data})

    limits = {run.settings["eval_max_steps"] for run in runs}
    are_limits_alike = limits == {None, ENDLESS} and not any(map(_may_be_endless, runs))

    def traits_of(run: Run) -> Traits:
        traits = {
            key: value
            for key, value in run.settings.items()
            if key in also or key.partition(".")[0] not in _IGNORED_SETTINGS
        }
        traits |= {"eval_max_steps": None} if are_limits_alike else {}
        traits |= {"dataset": data_names[run.data]} if run.data else {}
        return traits | ({"init_from": teacher_names[teachers[run][0]]} if run in teachers else {})

    parts = _partition((traits_of(run), run) for run in runs)
    for split in (_split_by_code, _split_repeats):
        parts = [smaller for part in parts for smaller in split(*part)]
    return _named(parts)


def _named(parts: list[Part]) -> list[Group]:
    traits, identities = [part[0] for part in parts], [part[1][0].identity for part in parts]
    envs = [its_traits["env"] for its_traits in traits]
    modules = [identity.removesuffix(f" on {env}") for identity, env in zip(identities, envs, strict=True)]
    task_keys = _DEFINE_TASK if len(set(envs)) > 1 else set()
    of_task = [{key: value for key, value in one.items() if key.partition(".")[0] in task_keys} for one in traits]
    of_method = [{key: value for key, value in one.items() if key.partition(".")[0] not in task_keys} for one in traits]
    tasks = _told_apart(envs, of_task)
    names = zip(_told_apart(identities, traits), _told_apart(modules, of_method, tasks), tasks, strict=True)
    return [
        Group(label, runs, method, task, shared)
        for (label, method, task), (shared, runs) in zip(names, parts, strict=True)
    ]


def _told_apart(names: list[str], tables: list[Traits], places: list[str] | None = None) -> list[str]:
    """Each name with the traits that differ among those of that name, within any one of the `places`."""
    rivals = defaultdict[tuple[str, str], list[Traits]](list)
    for name, place, table in zip(names, places or names, tables, strict=True):
        rivals[name, place].append(table)
    varied = defaultdict[str, set[str]](set)
    for (name, _), of_rivals in rivals.items():
        varied[name].update(differing(of_rivals))
    return [
        ", ".join([name, *(f"{key}={_format(value)}" for key, value in table.items() if key in varied[name])])
        for name, table in zip(names, tables, strict=True)
    ]


def function_groups(baselines: list[Baseline], groups: list[Group], metric: str) -> dict[Group, float]:
    """The score of each saved function on each task whose runs are evaluated on what it has played."""
    found, taken = dict[tuple[str, str, str], tuple[Baseline, float]](), {group.method for group in groups}
    for baseline in baselines:
        alike = [group for group in groups if has_played_alike(baseline, group.runs[0])]
        if not alike:
            _warn_of_other_env(baseline, groups)
        for group in alike:
            if (score := baseline.score(metric, group.runs[0].settings)) is not None:
                name = f"{baseline.name} (function)" if baseline.name in taken else baseline.name
                found[name, group.task, repr(sorted(baseline.played.items()))] = baseline, score
    names, tasks = [key[0] for key in found], [key[1] for key in found]
    methods = _told_apart(names, [baseline.played for baseline, _ in found.values()], tasks)
    return {
        Group(f"{method} on {task}", [], method, task, {}, baseline): score
        for method, task, (baseline, score) in zip(methods, tasks, found.values(), strict=True)
    }


def has_played_alike(baseline: Baseline, run: Run) -> bool:
    has_other_code = not run.settings["eval_env"] and code_digests.edited(run.code, baseline.code)
    return played_env(run.settings) == baseline.played and not has_other_code


def _warn_of_other_env(baseline: Baseline, groups: list[Group]) -> None:
    of_runs = [played_env(group.runs[0].settings) for group in groups]
    nearest = min(of_runs, key=lambda played: (played["env"] != baseline.played["env"], played != baseline.played))
    its, theirs = (
        ", ".join(f"{key}={_format(value)}" for key, value in one.items()) for one in (baseline.played, nearest)
    )
    cause = "the env's code or a partial's arguments differ" if its == theirs else f"it played {its}, and they {theirs}"
    logger.warning("Left out %s, which was not evaluated as the runs were: %s.", baseline.name, cause)


def given_by_env(groups: list[Group]) -> list[str]:
    """Of one method's groups: the settings that its author gave, and that are not the same on all tasks."""
    given = {key for group in groups for run in group.runs for key in run.given} - {"steps"} | {"init_from"}
    differences = differing([group.traits for group in groups])
    return [key for key in differences if key in given and key.partition(".")[0] not in _DEFINE_TASK]


def _may_be_endless(run: Run) -> bool:
    """Whether one of the run's evaluations took enough steps for an episode to have reached `ENDLESS`."""
    return any(length * run.settings["eval_episodes"] >= ENDLESS for _, length in run.curve("eval_length"))


def _short_digest(value: Any) -> str:
    return sha256_of_bytes(repr(value).encode())[:8]


def _teacher(origin: dict[str, Any]) -> tuple[str, str]:
    """A digest of a run's `init_from`, which ignores the teacher's seed, and a name for it."""
    source = origin["source"]
    path, _, taken = source.rpartition(":")
    if not (path and taken.strip().partition("/")[0] in origin["scopes"]):
        path, taken = source, ""
    kind = origin.get("teacher") or _teacher_in(path, origin["digest"])
    name = Path(hidden(path)).name + f":{taken}" * bool(taken)
    return _short_digest([kind, origin["scopes"], taken.partition("/")[2]]), name


def _teacher_in(path: str, digest: str) -> str:
    """The teacher's digest, for a run that did not record it. Without the checkpoint, that of its weights."""
    checkpoints = [] if is_url(path) else JobFolder.to_read(path).checkpoints.newest_first()
    for checkpoint in checkpoints:
        if checkpoint.manifest.get("digest") == digest:
            return teacher_digest(checkpoint.manifest)
    return digest


def _unique_names(names: dict[str, str]) -> dict[str, str]:
    """Adds the digest to a name that several digests share, as when a file was written anew."""
    uses = Counter(names.values())
    return {digest: name if uses[name] == 1 else f"{name} ({digest[:8]})" for digest, name in names.items()}


def _split_by_code(traits: Traits, runs: list[Run]) -> list[Part]:
    """Splits runs whose code was edited. Digests that differ only by the version of Python or parmod do not count."""
    digests = {run: _short_digest(code_digests.likeness(run.code)) for run in runs}
    pairs = itertools.combinations({digests[run]: run.code for run in runs if run.code}.values(), 2)
    if not any(code_digests.edited(*pair) or code_digests.has_other_eval_env(*pair) for pair in pairs):
        return [(traits, runs)]
    return _partition((traits | {"code": digests[run]}, run) for run in runs)


def _repeats_a_seed(runs: list[Run]) -> bool:
    return len({run.settings["seed"] for run in runs}) < len(runs)


def _split_repeats(traits: Traits, runs: list[Run]) -> list[Part]:
    """Splits a group that has a seed twice, since such runs are not independent samples.

    It tries their other settings, then their folders. Exact copies count once, and what remains is numbered.
    """
    if not _repeats_a_seed(runs):
        return [(traits, runs)]
    keys = [key for key in differing([run.settings for run in runs]) if key not in ("seed", "store", "policy_store")]
    common = os.path.commonpath([run.place.parent for run in runs])
    by_settings = [{key: run.settings.get(key) for key in keys} for run in runs]
    by_folder: list[Traits] = [{"folder": os.path.relpath(run.place.parent, common)} for run in runs]
    for extra_traits in (by_settings, by_folder):
        parts = _partition((traits | extra, run) for extra, run in zip(extra_traits, runs, strict=True))
        if not any(_repeats_a_seed(members) for _, members in parts):
            return parts
    originals = list({(run.settings["seed"], run.summary.digest): run for run in runs}.values())
    if len(originals) < len(runs):
        logger.info("Runs with the same seed and digest count once, which leaves %d of %d.", len(originals), len(runs))
        return _split_repeats(traits, originals)
    repeats = defaultdict[int, Any](functools.partial(itertools.count, 1))
    return _partition((traits | {"repeat": next(repeats[run.settings["seed"]])}, run) for run in runs)


def _partition(described: Iterable[tuple[Traits, Run]]) -> list[Part]:
    alike: dict[str, Part] = {}
    for traits, run in described:
        alike.setdefault(repr(sorted(traits.items())), (traits, []))[1].append(run)
    return list(alike.values())


def _format(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_format, value))}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)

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
from parmod.runtime.trained.runs import Run, differing
from parmod.stores.parameters import is_url
from parmod.system.files import sha256_of_bytes
from parmod.utils.secrets import hidden
from parmod.utils.settings import fields_of

logger = logging.getLogger(__name__)
_DEFINE_EVALUATION = {"eval_env", "eval_env_kwargs", "eval_max_steps", "eval_episodes", "eval_policies"}
_IGNORED_SETTINGS = fields_of(JobConfig).keys() - (AFFECT_LEARNING - {"seed", "threads"}) - _DEFINE_EVALUATION
_ENDLESS = 30_000  # no evaluation episode is cut before this with eval_max_steps=none. It was that setting's default.
Traits = dict[str, Any]  # the settings that a group's runs share, and whatever else sets it apart
Part = tuple[Traits, list[Run]]


@dataclass(eq=False)
class Group:
    label: str
    runs: list[Run]


def group_runs(runs: list[Run], also: Collection[str] = ()) -> list[Group]:
    """Groups by the settings of learning and evaluation, the dataset, the teacher, the code and the settings `also`."""
    teachers = {run: _teacher(run.summary.init_from) for run in runs if run.summary.init_from}
    teacher_names = _unique_names(dict(reversed(teachers.values())))
    data_names = _unique_names({run.data: Path(run.settings["dataset"]).name for run in runs if run.data})

    limits = {run.settings["eval_max_steps"] for run in runs}
    are_limits_alike = limits == {None, _ENDLESS} and not any(map(_may_be_endless, runs))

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
    by_identity = defaultdict[str, list[Traits]](list)
    for traits, members in parts:
        by_identity[members[0].identity].append(traits)
    varied = {identity: set(differing(tables)) for identity, tables in by_identity.items()}
    groups = []
    for traits, members in parts:
        identity = members[0].identity
        shown = [f"{key}={_format(value)}" for key, value in traits.items() if key in varied[identity]]
        groups.append(Group(", ".join([identity, *shown]), members))
    return groups


def _may_be_endless(run: Run) -> bool:
    """Whether one of the run's evaluations took enough steps for an episode to have reached `_ENDLESS`."""
    return any(length * run.settings["eval_episodes"] >= _ENDLESS for _, length in run.curve("eval_length"))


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

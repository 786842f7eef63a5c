"""Which settings a job's author gave, so that one that is taken out again does not live on in the stored ones."""

from collections.abc import Mapping, Sequence

from parmod.runtime.config.job_config import AFFECT_LEARNING, AFFECT_SCORES
from parmod.runtime.config.setting_layers import JOB
from parmod.runtime.config.stored_settings import Stored
from parmod.utils.update_rate import PER_ROUND, PER_STEP

Given = Mapping[str, Sequence[str]]  # dotted paths, by owner
_DEFINE_THE_JOB = {*AFFECT_LEARNING, *AFFECT_SCORES, "dataset"} - {"threads"}  # whose default is the machine's
_DERIVED = {PER_STEP: PER_ROUND, "best_by": "best_mode"}


def joined(first: Given, second: Given) -> Given:
    return {owner: sorted({*first.get(owner, ()), *second.get(owner, ())}) for owner in [*first, *second]}


def taken_out(before: Given, now: Given) -> list[tuple[str, str]]:
    """The owner and the name of each setting that has lost its value, or an entry of its table."""
    lost = {(owner, path) for owner in before for path in set(before[owner]) - set(now.get(owner, ()))}
    names = {(owner, path.partition(".")[0]) for owner, path in lost}
    names |= {(owner, _DERIVED[name]) for owner, name in names if name in _DERIVED}
    return sorted((owner, name) for owner, name in names if owner != JOB or name in _DEFINE_THE_JOB)


def with_values_of(fresh: Stored, stored: Stored, names: Sequence[tuple[str, str]]) -> Stored:
    def changed(owner: str, old: dict, new: dict) -> dict:
        return old | {name: value for name, value in new.items() if (owner, name) in names}

    modules = {
        scope: module | {"config": changed(scope, module["config"], fresh["modules"].get(scope, module)["config"])}
        for scope, module in stored["modules"].items()
    }
    return stored | {"job": changed(JOB, stored["job"], fresh["job"]), "modules": modules}

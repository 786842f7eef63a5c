"""What identifies a search, and whether a command may resume the stored one."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from parmod.runtime.checkpoints import migrate
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import learning_settings
from parmod.runtime.loop import code_digests
from parmod.runtime.loop.session import StartOptions
from parmod.tuning.search_state import Definition, SearchState
from parmod.tuning.space import SearchConfig, Space
from parmod.tuning.trials import Criterion
from parmod.tuning.tune_trials import upgraded_definition
from parmod.utils.errors import UsageError
from parmod.utils.secrets import hidden
from parmod.utils.settings import as_strict_json

AFRESH = "another --jobdir or --store, or replace that search with --overwrite"
_DEFINE_SCORES = ("eval_env", "eval_env_kwargs", "eval_episodes", "eval_max_steps", "eval_policies")


def _definition(job: JobSpec, search: SearchConfig, resolved: ResolvedJob) -> Definition:
    config, stored, criterion = resolved.config, resolved.stored(), Criterion.of(resolved.config)
    described = hidden(as_strict_json({key: value for key, value in vars(search).items() if key != "parallel"}))
    described |= {"job": job.identity, "steps": config.steps, "seed": config.seed}
    if config.dataset:
        from parmod.runtime.loop.job_datasets import open_dataset

        with contextlib.closing(open_dataset(resolved, config.dataset)) as dataset:
            described["dataset"] = dataset.digest
    scoring: dict[str, Any] = {"metric": criterion.metric, "mode": criterion.mode}
    if criterion.needs_evaluation:
        scoring |= {key: stored["job"][key] for key in _DEFINE_SCORES}
        scoring["reduction"] = config.log_info.get(criterion.metric.partition("/")[2])
    code = code_digests.code_digests(resolved, ())
    return described | as_strict_json({"scoring": scoring, "settings": learning_settings(stored), "code": code})


def _differences(stored: Definition, wanted: Definition) -> tuple[list[str], list[str]]:
    """The differences that make it another search, and the changes to the job that --allow-changes accepts."""
    codes = stored["code"], wanted["code"]
    stored, wanted = hidden(stored), hidden(wanted)
    others = [key for key in wanted if key not in ("settings", "code") and stored.get(key) != wanted[key]]
    before, now = stored["settings"], wanted["settings"]
    changes = [f"{key} from {before.get(key)} to {value}" for key, value in now.items() if before.get(key) != value]
    changes += map(code_digests.described, code_digests.edited(*codes))
    return others, changes + ["the code or data of its evaluation env"] * code_digests.has_other_eval_env(*codes)


@dataclass(frozen=True)
class Claim:
    job: JobSpec  # as the trials are to run it
    resolved: ResolvedJob
    definition: Definition
    changes: Sequence[str] = ()


def claim(state: SearchState, job: JobSpec, search: SearchConfig, space: Space, options: StartOptions) -> Claim:
    """Begins the search, or checks that it is the stored one."""
    resolved = resolve(job)
    wanted, stored = _definition(job, search, resolved), state.stored
    if stored is None or options.overwrite:
        state.begin(wanted)
        return Claim(job, resolved, wanted)
    if state.successor and not any(_differences(state.successor, wanted)):  # its overwrite was cut short
        return Claim(job, resolved, wanted)
    stored = upgraded_definition(stored, wanted, state.storage, space)
    earlier = stored.get("earlier") or stored["settings"]
    if stored.get("job") == job.identity and earlier.keys() != wanted["settings"].keys():
        job = job.with_settings()  # a search that was begun with other settings keeps the values that it had
        job._earlier = migrate.search_settings(earlier, resolved.modules)
        job._earlier["job"]["best_by"] = stored["scoring"]["metric"]  # whose default may be another now
        resolved = resolve(job)
        wanted = _definition(job, search, resolved) | {"earlier": hidden(earlier)}
        implied = as_strict_json(learning_settings(resolved.completed(job._earlier)))
        stored = stored | {"settings": implied | stored["settings"], "earlier": earlier}
    others, changes = _differences(stored, wanted)
    place = state.storage.root
    if others:
        raise UsageError(f"{place} holds another search, which differs in {', '.join(others)}. Choose {AFRESH}.")
    if changes and not options.allow_changes:
        raise UsageError(
            f"This would change what the search in {place} learns: {', '.join(changes)}. Add --allow-changes to resume "
            f"the trials that have not finished, or choose {AFRESH}."
        )
    state.drop_successor()
    return Claim(job, resolved, wanted, changes)

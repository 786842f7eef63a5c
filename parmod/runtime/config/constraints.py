"""The setting constraints: its limits by key, and the jobs that can keep them."""

import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from parmod.runtime.config.job_config import CONSTRAINT_SETTINGS, EVAL_LIMIT, KEEPS_LIMITS, JobConfig
from parmod.runtime.config.stored_settings import Stored, flatten
from parmod.utils import caller
from parmod.utils.errors import UsageError
from parmod.utils.settings import convert

_PROBES, _EVALUATIONS = 200, 20  # in a job
_EVAL_EPISODES = 30


def completed(config: JobConfig, given: Collection[str], *, is_new: bool) -> JobConfig:
    """With a number for each dotted key, sorted. Intervals are stored, so that more steps later do not change them."""
    limits = {key: convert(f"constraints.{key}", limit, float | None) for key, limit in flatten(config.constraints)}
    constraints = {key: limit for key, limit in sorted(limits.items()) if limit is not None}
    for key, limit in constraints.items():
        if not math.isfinite(limit):
            raise UsageError(f"constraints.{key} must be a finite number, not {limit}.")
    for name in CONSTRAINT_SETTINGS[1:]:
        if name in given and not constraints and getattr(config, name) != getattr(JobConfig, name):
            raise UsageError(f"The job has no constraints, so {name} is not used.")
    config = dataclasses.replace(config, constraints=constraints)
    if not constraints:
        return config
    # Only an evaluation can confirm a checkpoint, and near a limit the returns differ little.
    implied: dict[str, Any] = {"eval_every": min(config.eval_every, max(config.steps // _EVALUATIONS, 1))}
    implied |= {"eval_episodes": max(config.eval_episodes, _EVAL_EPISODES)}
    implied = {name: value for name, value in implied.items() if is_new and name not in given}
    return dataclasses.replace(config, probe_every=config.probe_every or max(config.steps // _PROBES, 1), **implied)


def require_reductions(config: JobConfig) -> None:
    for key in config.constraints:
        if key not in config.log_info:
            hint = "".join(f" Or did you mean {near!r}?" for near in difflib.get_close_matches(key, config.log_info, 1))
            raise UsageError(
                f"constraints.{key} needs {key} in log_info, to say whether it limits an episode's sum, mean, last, "
                f"max or min, as in {caller.assignment(f'log_info.{key}', 'sum')}.{hint}"
            )


def require_support(config: JobConfig, modules: Mapping[str, Any], acting_scope: str) -> None:
    """`modules` are the job's ResolvedModules."""
    if not config.constraints:
        return
    if config.dataset or any(getattr(module.config, "prefill", None) for module in modules.values()):
        raise UsageError("constraints need each step's cost from the env, so they go with no dataset and no prefill.")
    if any(module.is_called for module in modules.values()):
        raise UsageError("constraints are for one policy that picks every action, and not for teams or delegates.")
    if config.eval_max_steps:
        raise UsageError(
            "eval_max_steps would hide an episode's later costs from constraints. Give the env a TimeLimit."
        )
    require_reductions(config)
    if isinstance(factory := modules[acting_scope].factory, type):
        require_penalty(factory)


def require_penalty(agent: type) -> None:
    if not getattr(agent, "applies_penalty", False):
        raise UsageError(
            f"{agent.__name__} does not take constraints. PPO, SAC, DQN and every other pm.OnPolicyAgent or "
            "pm.OffPolicyAgent do. Another agent must learn from `info.penalty(batch)`, and set applies_penalty = True."
        )


def confirmed(lines: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The lines of metrics whose evaluations confirmed limits that are no looser than those of the last one."""
    evaluations = [line for line in lines if KEEPS_LIMITS in line]
    limits = {name: limit for line in evaluations[-1:] for name, limit in line.items() if name.startswith(EVAL_LIMIT)}
    return [line for line in evaluations if line[KEEPS_LIMITS] and all(line[name] <= limits[name] for name in limits)]


def require_same_costs(before: Stored, config: JobConfig, place: str) -> None:
    """A limit may change at a resume. The costs may not, as buffers and waiting steps hold them."""
    old = {key: before["job"]["log_info"].get(key) for key in before["job"]["constraints"]}
    if old != {key: config.log_info.get(key) for key in config.constraints}:
        costs = " and ".join(f"the {reduction} of {key}" for key, reduction in old.items()) or "nothing"
        raise UsageError(
            f"The job in {place} has constraints on {costs}, and only their limits can change. For others, start a "
            f"new job from its weights with {caller.option('init_from')}."
        )

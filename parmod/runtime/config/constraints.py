"""The setting constraints: its limits by key, and the jobs that can keep them."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.stored_settings import Stored, flatten
from parmod.utils import caller
from parmod.utils.errors import UsageError
from parmod.utils.settings import convert

_PROBES, _EVALUATIONS = 200, 10  # in a job
_EVAL_EPISODES = 30
_NEED_CONSTRAINTS = ("probe_every", "probe_share", "confirm_episodes")


def completed(config: JobConfig, given: Collection[str], *, is_new: bool) -> JobConfig:
    """With a number for each dotted key, sorted. Intervals are stored, so that more steps later do not change them."""
    limits = {key: convert(f"constraints.{key}", limit, float | None) for key, limit in flatten(config.constraints)}
    constraints = {key: limit for key, limit in sorted(limits.items()) if limit is not None}
    for key, limit in constraints.items():
        if not math.isfinite(limit):
            raise UsageError(f"constraints.{key} must be a finite number, not {limit}.")
    for name in _NEED_CONSTRAINTS:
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
            total, average = (caller.assignment(f"log_info.{key}", reduction) for reduction in ("sum", "mean"))
            raise UsageError(
                f"constraints.{key} may limit an episode's total or its average per step. Say which, with {total} or "
                f"{average}."
            )


def require_support(config: JobConfig, modules: Mapping[str, Any], acting_scope: str) -> None:
    """`modules` are the job's ResolvedModules."""
    if not config.constraints:
        return
    if config.dataset or any(getattr(module.config, "prefill", None) for module in modules.values()):
        raise UsageError("constraints need each step's cost from the env, so they go with no dataset and no prefill.")
    if any(module.is_called for module in modules.values()):
        raise UsageError("constraints are for one policy that picks every action, and not for teams or delegates.")
    require_reductions(config)
    if isinstance(factory := modules[acting_scope].factory, type):
        require_penalty(factory)


def require_penalty(agent: type) -> None:
    if not getattr(agent, "applies_penalty", False):
        raise UsageError(
            f"{agent.__name__} does not take constraints. PPO, SAC, DQN and every other pm.OnPolicyAgent or "
            "pm.OffPolicyAgent do. Another agent must learn from `info.penalty(batch)`, and set applies_penalty = True."
        )


def require_same_costs(before: Stored, config: JobConfig, place: str) -> None:
    """A limit may change at a resume. The costs may not, as buffers and waiting steps hold them."""
    old = {key: before["job"]["log_info"].get(key) for key in before["job"]["constraints"]}
    if old != {key: config.log_info.get(key) for key in config.constraints}:
        costs = " and ".join(f"the {reduction} of {key}" for key, reduction in old.items()) or "nothing"
        raise UsageError(
            f"The job in {place} has constraints on {costs}, and only their limits can change. For others, start a "
            f"new job from its weights with {caller.option('init_from')}."
        )

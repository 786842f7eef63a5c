"""The env that evaluation plays, which may differ from the training env in all but its spaces."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parmod.envs.factory import EnvMaker, canonical_env_name, is_registered
from parmod.runtime.config import clone_spaces
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.setting_layers import laid_over
from parmod.runtime.config.spec import JobSpec, eval_label
from parmod.runtime.config.table_spaces import TableInEnv
from parmod.utils import caller, nest
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Spec


class EvalEnv(NamedTuple):
    name: str
    make: EnvMaker
    spec: Spec


def eval_source(job: JobSpec, config: JobConfig) -> str | Callable[..., Any]:
    """The name or factory that `eval_env` stands for. A name that is only stored never causes an import."""
    name = str(config.eval_env)
    if job._eval_factory is not None and eval_label(job._eval_factory) == name:
        return job._eval_factory
    if job.given("eval_env", str | None, None) == name:
        return canonical_env_name(name)
    if not is_registered(name) and ":" in name:
        advice = caller.either(f"add --import {name}", "pass the job as job=")
        raise UsageError(
            f"The job evaluates on {name!r}, and a stored name may not run code. If it is yours, {advice}."
        )
    if not is_registered(name):
        raise UsageError(f"The job evaluates on {name!r}, which is not registered. {how_to_open()}")
    return name


def how_to_open() -> str:
    return caller.either(
        "Open it through its job script, or add --import MODULE for the module that registers or defines the job.",
        "Register it, or pass the job as job=.",
    )


def inherited(kwargs: Mapping[str, Any], make: EnvMaker) -> dict[str, Any]:
    """The training env's arguments that another env gets: a factory gets those that it takes and has not fixed."""
    if not callable(make.source):
        return dict(kwargs)
    parameters = inspect.signature(make.source).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    fixed = getattr(make.source, "keywords", {})  # a partial's
    return {key: value for key, value in kwargs.items() if (takes_any or key in parameters) and key not in fixed}


def probe_eval_env(name: str, make: EnvMaker, changes: Mapping[str, Any], config: JobConfig, trained: Spec) -> EvalEnv:
    """`changes` are laid over the maker's arguments. Builds one env, to see that the policy can play it."""
    make = dataclasses.replace(make, kwargs=laid_over(make.kwargs, changes))
    heeds_mask = trained._has_mask_in_obs or bool(config.dataset or trained._roster)
    spec = make.probe(
        1, vector=config.vector, obs_encoding=trained._encoding, heeds_obs_mask=heeds_mask, of_evaluation=True
    )
    if trained._table:
        TableInEnv(f"The evaluation env {name}", spec, trained)
    # A dataset may not have shown all of the env's actions, and a file states no spaces.
    elif not (config.dataset and clone_spaces.can_play(spec, trained, is_guessed=clone_spaces.is_file(config))):
        require_same_spaces(f"The evaluation env {name}", spec, trained, in_any_order=bool(config.dataset))
    return EvalEnv(name, make, spec)


def require_same_spaces(name: str, spec: Spec, trained: Spec, *, in_any_order: bool = False) -> None:
    """Only the bounds of an observation's Boxes may differ, as they often follow from the task."""
    if spec._roster or trained._roster:
        _require_same_agents(name, spec._roster, trained._roster)
        return
    if difference := spec._table and trained._table and spec._table.difference_from(trained._table):
        raise UsageError(f"{name} has other columns than this job's table: {difference}.")
    for kind, same_boxes in (("obs", False), ("action", True)):
        found, expected = _layout(getattr(spec, kind), same_boxes), _layout(getattr(trained, kind), same_boxes)
        if sorted(found) != sorted(expected) if in_any_order else found != expected:
            attribute = "observation_space" if kind == "obs" else "action_space"
            raise UsageError(
                f"{name} has the {attribute} {getattr(spec, attribute)}, but the policy is made "
                f"for {getattr(trained, attribute)}."
            )


def _require_same_agents(name: str, roster: Any, trained: Any) -> None:
    def described(of_env: Any) -> str:
        return f"the agents {', '.join(of_env.agents)}" if of_env else "a single agent"

    found, expected = described(roster), described(trained)
    if found != expected:
        raise UsageError(f"{name} has {found}, but the job is made for {expected}.")
    for agent in roster.agents:
        specs = Spec(roster.obs[agent], roster.action[agent]), Spec(trained.obs[agent], trained.action[agent])
        require_same_spaces(f"{name}, for {agent},", *specs)


def _layout(spaces: nest.Nest, same_boxes: bool) -> list[tuple]:
    def choices(space: Any) -> Any:
        if space.kind == "box" and not same_boxes:
            return None
        return [np.asarray(part).tolist() for part in (space.low, space.high, getattr(space.source, "start", 0))]

    return [(path, space.kind, space.shape, space.dtype, choices(space)) for path, space in nest.named_leaves(spaces)]

"""Plays a plain function in an env, as a job's evaluation would."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parmod.envs.episode_info import warn_of_missing_key
from parmod.modules.agent import Agent
from parmod.modules.context import Context
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.setting_layers import JOB
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import flat_settings
from parmod.runtime.trained.baselines import Baseline, played_env
from parmod.runtime.trained.function_policies import as_actions
from parmod.runtime.workers.evaluation import Evaluator
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec

_SETTINGS = ("env_kwargs", "eval_max_steps", "log_info", "seed", "preprocessors", "returns", "timeout_seconds")


class FunctionAgent(Agent):
    def __init__(self, function: Callable[..., Any], scope: str, spec: Spec) -> None:
        super().__init__(scope, spec)
        self._choose = functools.partial(function)  # which holds no state of the module's
        self._takes_mask = "mask" in inspect.signature(self._choose).parameters

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        obs = nest.map_nest(
            lambda space, part: part.copy() if space.kind == "box" else space.to_env(part), self.spec.obs, obs
        )
        answers = []
        for row in range(len(ctx.first)):
            mask = {"mask": None if ctx.mask is None else ctx.mask[row].copy()} if self._takes_mask else {}
            answers.append(self._choose(nest.rows_at(obs, row), **mask))
        return {"action": as_actions(self.spec, answers)}


def resolved_for(function: Callable[..., Any], env: Any, settings: Mapping[str, Any]) -> ResolvedJob:
    """A job in which the function is the agent."""

    def build(scope: str, spec: Spec) -> FunctionAgent:
        return FunctionAgent(function, scope, spec)

    resolved = resolve(JobSpec(env, {"agent": build}).with_settings(**settings))
    if unused := [path for path in resolved.given.get(JOB, ()) if path.partition(".")[0] not in _SETTINGS]:
        raise UsageError(f"{unused[0]} has no say in this evaluation. These have: {', '.join(_SETTINGS)}.")
    if resolved.team:
        raise UsageError(f"{resolved.env_name} has several agents, and a function plays an env with one.")
    return dataclasses.replace(resolved, jobdir=None)


def play(resolved: ResolvedJob, episodes: int, stream: str) -> dict[str, Any]:
    """One episode after the other, since the function may remember its last calls."""
    evaluator = Evaluator(resolved, episodes, stream)
    scores = evaluator.play({}, 0, [], in_turn=True)
    for key in sorted(resolved.config.log_info.keys() - evaluator.keys_seen):
        warn_of_missing_key(key, resolved.env_name, episodes)
    return scores


def save(resolved: ResolvedJob, name: str, scores: dict[str, Any], folder: str | os.PathLike) -> None:
    played = played_env(flat_settings(resolved.stored()))
    Baseline(name, played, scores, dict(resolved.config.log_info)).write(Path(folder).expanduser())

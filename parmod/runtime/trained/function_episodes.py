"""Plays a plain function in an env, as a job's evaluation would."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parmod.envs.episode_info import warn_of_missing_key
from parmod.envs.random_actions import uniform_actions
from parmod.modules.agent import Agent
from parmod.modules.context import Context
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.setting_layers import JOB
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import flat_settings
from parmod.runtime.loop import code_digests
from parmod.runtime.trained.baselines import Baseline, played_env
from parmod.runtime.trained.function_policies import as_actions
from parmod.runtime.workers.evaluation import Evaluator
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, Spec

_SETTINGS = ["env_kwargs", "eval_max_steps", "log_info", "seed", "timeout_seconds"]
_SETTINGS += ["preprocessors", "returns", "vector"]


class FunctionAgent(Agent):
    """It asks the function about the one row that `row_in_turn` gives. The episodes of any other rows do not count."""

    row_in_turn: Callable[[], int]

    def __init__(self, function: Callable[..., Any], scope: str, spec: Spec) -> None:
        super().__init__(scope, spec)
        self._choose = functools.partial(function)  # which holds no state of the module's
        self._takes_mask = "mask" in inspect.signature(self._choose).parameters

    def act(self, obs: Nest, ctx: Context) -> dict[str, Any]:
        row = self.row_in_turn()
        mask = {"mask": None if ctx.mask is None else ctx.mask[row].copy()} if self._takes_mask else {}
        answer = self._choose(nest.rows_at(nest.map_nest(_as_the_env_gave, self.spec.obs, obs), row), **mask)
        action = as_actions(self.spec, [answer])
        if not all(nest.leaves(nest.map_nest(Space.holds, self.spec.action, action))):
            raise UsageError(f"The policy returned {answer!r:.200}, which is not in {self.spec.action_space}.")
        actions = nest.map_nest(lambda part: np.repeat(part, len(ctx.first), 0), action)
        if ctx.mask is not None and len(ctx.first) > 1:  # what is allowed there may not be in the others
            actions = uniform_actions(self.spec.action, ctx.rng, len(ctx.first), ctx.mask)
            for of_all, chosen in zip(nest.leaves(actions), nest.leaves(action), strict=True):
                of_all[row] = chosen[0]
        return {"action": actions}


def _as_the_env_gave(space: Space, part: np.ndarray) -> np.ndarray:
    return part.copy() if space.kind == "box" else space.to_env(part)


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
    evaluator.modules["agent"].row_in_turn = lambda: evaluator.row_in_turn
    scores = evaluator.play({}, 0, [], in_turn=True)
    for key in sorted(resolved.config.log_info.keys() - evaluator.keys_seen):
        warn_of_missing_key(key, resolved.env_name, episodes)
    return scores


def save(resolved: ResolvedJob, name: str, scores: dict[str, Any], folder: str | os.PathLike) -> None:
    played = played_env(flat_settings(resolved.stored()))
    code = code_digests.digests_of(
        code_digests.env_parts(resolved.env_name, resolved.make_env, vector=resolved.config.vector)
    )
    Baseline(name, played, scores, dict(resolved.config.log_info), code).write(Path(folder).expanduser())

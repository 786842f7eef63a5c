"""A job that is small enough for a test."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import parmod
from parmod.envs.random_actions import uniform_actions
from parmod.modules.agent import Agent
from parmod.modules.base import Batch, RoundInfo
from parmod.modules.context import Context
from parmod.runtime.config.spec import JobSpec, ModuleRecipe, module
from parmod.utils import nest
from parmod.utils.settings import fields_of

AnyJob = TypeVar("AnyJob", bound=JobSpec)
SMALL_JOB = {"workers": 1, "envs_per_worker": 4, "rollout_steps": 32, "eval_every": 0, "tensorboard": False}
_SMALL_MODULE = {"hidden": (32, 32), "batch_size": 32, "buffer_size": 20_000, "warmup_steps": 384}
_SMALL_MODULE |= {"updates_per_round": 32, "explore_steps": 4_000}
SIZES = {*_SMALL_MODULE, "updates_per_step"} - {"hidden"}  # the settings that decide how long a check takes


class RandomAgent(Agent):
    """Acts for a job that tests a module which is no agent."""

    def act(self, obs: nest.Nest, ctx: Context) -> dict[str, Any]:
        return {"action": uniform_actions(self.spec.action, ctx.rng, len(ctx.first))}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        pass

    def train(self) -> None:
        pass


def stand_in_job(subject: Any, env: str | Callable[..., Any], **settings: Any) -> "parmod.Job":
    """Returns a tiny job for testing a module.

    Its rounds are short, and the shared settings that the module was not given are small. `subject` is a name, a class,
    a factory or a `pm.module(...)`. It gets the scope "agent", or "module" if it is a class that cannot act.
    """
    return stand_in(parmod.Job, subject, env, None, **settings)


def stand_in(
    kind: type[AnyJob],
    subject: Any,
    env: str | Callable[..., Any],
    beside: Mapping[str, Any] | None,
    /,
    **settings: Any,
) -> AnyJob:
    """The checker runs a plain JobSpec itself. Only a user needs the Job that lies above this layer."""
    factory = (recipe := _as_recipe(subject)).factory
    small = _made_small(recipe, {key: settings.pop(key) for key in list(settings) if key in _fields_of(factory)})
    others = {scope: _made_small(_as_recipe(other), {}) for scope, other in (beside or {}).items()}
    is_agent = hasattr(factory, "act") or not isinstance(factory, type)
    modules = {"agent": small} if is_agent else {"agent": others.pop("agent", module(RandomAgent)), "module": small}
    job = kind(env, modules)._with_modules(others)
    job._is_stand_in = True
    return job._with_job_settings(**SMALL_JOB).with_settings(**settings)


def _as_recipe(subject: Any) -> ModuleRecipe:
    return subject if isinstance(subject, ModuleRecipe) else module(subject)


def _fields_of(factory: Any) -> Mapping[str, Any]:
    return fields_of(factory.Config) if hasattr(getattr(factory, "Config", None), "__dataclass_fields__") else {}


def _made_small(recipe: ModuleRecipe, settings: Mapping[str, Any]) -> ModuleRecipe:
    given, fields = dict(recipe.settings) | dict(settings), _fields_of(recipe.factory)
    unwanted = ["updates_per_round"] if "updates_per_step" in given else []
    sizes = {key: value for key, value in _SMALL_MODULE.items() if key in fields and key not in unwanted}
    return dataclasses.replace(recipe, settings=given, defaults=sizes)

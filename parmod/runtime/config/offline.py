"""What is different in the settings and the spaces of a job that learns from a dataset."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import gymnasium as gym

from parmod.datasets import tables
from parmod.datasets.sources import Source, findable, open_source
from parmod.datasets.tables.roles import Roles
from parmod.envs.masks import has_mask_in_obs
from parmod.envs.multi_agent.roster import Roster
from parmod.runtime.config.eval_env import require_same_spaces
from parmod.runtime.config.job_config import HELD_OUT_ACCURACY, HELD_OUT_LOSS, HELD_OUT_RETURN, JobConfig
from parmod.runtime.config.setting_layers import JOB, SettingLayers
from parmod.utils import caller, nest, settings
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Encoding, Spec, convert_space
from parmod.utils.update_rate import PER_ROUND, PER_STEP

_NEED_AN_ENV = {"env_kwargs", "vector", "preprocessors", "eval_env", "eval_env_kwargs", "log_info"}
_NEED_AN_ENV |= {"eval_episodes", "eval_max_steps", "returns"}
_NEED_WORKERS = ("lag", "mode", "replay_envs", "max_replay_steps")
_LEAST_BUFFER = 10_000  # a usual capacity might not fit in memory, where the dataset does


def is_off_policy(factory: Any) -> bool:
    return hasattr(factory, "draw_from_replay")


def add_implied(layers: SettingLayers, factories: Mapping[str, Any], *, has_env: bool) -> None:
    """Add the settings that a dataset implies. They override the presets, which are made for envs."""
    best = {} if has_env else {"best_by": HELD_OUT_LOSS}
    layers.add({"lag": 0, "mode": "lockstep"} | best, (JOB,))
    for scope, factory in factories.items():
        if is_off_policy(factory):
            layers.add({"warmup_steps": 0, "buffer_size": _LEAST_BUFFER}, (scope,), skip_unknown=True)


def check_settings(config: JobConfig, given: Collection[str], *, has_env: bool) -> None:
    """`given` are the job's settings that come from no preset."""
    if not config.dataset:
        if not has_env:
            raise UsageError(f"A job needs an env, or a {caller.option('dataset')} to learn from.")
        if config.holdout is not None:
            raise UsageError(f"holdout is for a job with a {caller.option('dataset')}.")
        return
    defaults = settings.defaults_of(JobConfig)
    changed = [name for name in given if getattr(config, name) != defaults[name]]
    for name in changed:
        if name in _NEED_WORKERS:
            raise UsageError(f"{name} is about collecting from envs, and this job learns from a dataset. Leave it out.")
        if name in _NEED_AN_ENV and not has_env:
            raise UsageError(f"{name} needs an env, and this job has only a dataset. Name the env beside the agent.")
    if config.best_by in (HELD_OUT_LOSS, HELD_OUT_RETURN) and not config.held_out_share(has_env=has_env) and has_env:
        raise UsageError(
            f"best_by={config.best_by} needs episodes that are held out. Add {caller.assignment('holdout', 0.1)}."
        )


def completed(config: JobConfig, given: Collection[str], best_by_before: str | None) -> JobConfig:
    """With a path that holds anywhere, and with the `best_mode` that suits a newly chosen held-out metric."""
    config = dataclasses.replace(config, columns=Roles.of(config.columns).stored())
    if not config.dataset:
        return config
    is_new = config.best_by != best_by_before and "heldout_" in f"{config.best_by} {best_by_before}"
    if is_new and "best_mode" not in given:
        is_loss = "heldout_" in config.best_by and config.best_by not in (HELD_OUT_ACCURACY, HELD_OUT_RETURN)
        config = dataclasses.replace(config, best_mode="min" if is_loss else "max")
    return dataclasses.replace(config, dataset=findable(str(config.dataset)))


def can_estimate_return(spec: Spec) -> bool:
    """Whether off-policy evaluation can stand in for an env as a job trains. Its model cannot read images."""
    return not (spec._roster or any(space.is_image for space in nest.leaves(spec.obs)))


def with_best_by(config: JobConfig, given: Collection[str], spec: Spec, lead: Any, *, is_new: bool) -> JobConfig:
    """Without an env, a new job of an agent that is meant to outdo its data goes by its estimated return."""
    if config.best_by == HELD_OUT_RETURN and (spec._roster or not hasattr(lead, "act")) and isinstance(lead, type):
        raise UsageError(f"best_by={HELD_OUT_RETURN} needs a job with one agent, which acts.")
    is_open = is_new and config.best_by == HELD_OUT_LOSS and not {"best_by", "best_mode"}.intersection(given)
    if is_open and getattr(lead, "maximises_return", False) and can_estimate_return(spec):
        return dataclasses.replace(config, best_by=HELD_OUT_RETURN, best_mode="max")
    return config


def _narrowed(space: gym.Space, wanted: Nest) -> gym.Space:
    """Without the keys that an env has filtered out of its observations."""
    if isinstance(space, gym.spaces.Dict) and isinstance(wanted, dict):
        return gym.spaces.Dict([(key, _narrowed(part, wanted[key])) for key, part in space.items() if key in wanted])
    return space


def _refuse_text(source: Source, space: gym.Space, column: str) -> None:
    if isinstance(space, (gym.spaces.Dict, gym.spaces.Tuple)):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            _refuse_text(source, part, f"{column}/{key}")
    elif isinstance(space, gym.spaces.Text):
        advice = " Name an env that leaves it out, as gymnasium.wrappers.FilterObservation does."
        can_be_left_out = column.startswith("observations/")
        raise UsageError(f"{source.name}: the column {column} is text, which no agent reads.{advice * can_be_left_out}")


def spec_of_data(source: Source, config: JobConfig, encoding: Encoding = "bounds", wanted_obs: Nest = None) -> Spec:
    obs, action = source.spaces()
    obs = obs if source.team else _narrowed(obs, wanted_obs)
    _refuse_text(source, obs, "observations")
    _refuse_text(source, action, "actions")
    spaces = convert_space(obs, encoding=encoding), convert_space(action, keep_uint8=False, encoding=encoding)
    num_envs = config.workers * config.envs_per_worker
    if source.team:
        return _roster_of(source, *spaces).spec(num_envs)
    return Spec(*spaces, num_envs, _table=getattr(source, "schema", None))


def _roster_of(source: Source, obs: Nest, action: Nest) -> Roster:
    try:
        agents, takes_turns = source.team["agents"], bool(source.team["takes_turns"])
        observed, taken = ({agent: by_agent[agent] for agent in agents} for by_agent in (obs["agents"], action))
        masked = tuple(agent for agent in agents if agent in obs.get("masks", ()))
        return Roster(observed, taken, masked, obs.get("state"), takes_turns)
    except (KeyError, TypeError) as error:
        raise UsageError(f"{source.name} is marked as a multi-agent env's, but lacks its spaces: {error!r}.") from None


def spec_without_env(config: JobConfig, encoding: Encoding, frame: Any, *, is_strict: bool, is_new: bool) -> Spec:
    source = open_source(str(config.dataset), config.columns, config.info_keys, frame, is_strict=is_strict)
    spec = spec_of_data(source, config, encoding)
    if spec._table and not spec._table.obs:
        raise UsageError("No column is an observation unless columns.obs names it. Name what a policy may go by.")
    if is_new and hasattr(source, "refuse_wild_actions"):  # a stored job goes on with the bounds that it has
        source.refuse_wild_actions()
    return dataclasses.replace(spec, _has_mask_in_obs=is_strict and has_mask_in_obs(spec))


def source_for(name: str, spec: Spec, config: JobConfig, frame: Any = None, *, is_strict: bool = True) -> Source:
    """The dataset `name`, if any spaces that it states are those of `spec`."""
    source = open_source(name, config.columns, config.info_keys, frame, is_strict=is_strict)
    if source.states_its_spaces and (source.team or not spec._roster):  # or else its rows' agents are not yet known
        stated = spec_of_data(source, config, spec._encoding, spec.obs)
        require_same_spaces(f"The dataset {source.name}", stated, spec, in_any_order=True)
    return source


def checked_config(factory: Any, config: Any, given: Collection[str]) -> Any:
    """A module's config for a job with a dataset. Refuses settings that have no say there."""
    if is_off_policy(factory) and "warmup_steps" in given and config.warmup_steps:
        raise UsageError("warmup_steps counts random actions, and a job with a dataset takes none. Leave it out.")
    if prefill_of(factory, config):
        raise UsageError(f"prefill is for a job that learns from an env. Give it or {caller.option('dataset')}.")
    if {PER_STEP, PER_ROUND} <= settings.fields_of(type(config)).keys():  # the job's steps are updates now
        return dataclasses.replace(config, **{PER_STEP: None})
    return config


def require_data(modules: Iterable[Any]) -> None:
    """In a job without a dataset, refuses a module that learns only from recorded data."""
    for module in modules:
        if getattr(module.factory, "needs_dataset", False) and not prefill_of(module.factory, module.config):
            raise UsageError(
                f"{module.name} learns from recorded data. Give {caller.option('dataset')}, or set prefill to go on "
                "from such data in the env."
            )


def require_table(config: JobConfig, modules: Iterable[Any]) -> None:
    names = [config.dataset, *(prefill_of(module.factory, module.config) for module in modules)]
    if config.columns and not any(tables.is_table(name) for name in names if name):
        raise UsageError(f"columns is for a dataset that is a table: a DataFrame, or {', '.join(tables.SUFFIXES)}.")


def prefill_of(factory: Any, config: Any) -> str | None:
    """Another kind of module may have a setting of its own by that name."""
    from parmod.modules.off_policy import OffPolicyAgent

    return config.prefill if isinstance(config, OffPolicyAgent.Config) else None

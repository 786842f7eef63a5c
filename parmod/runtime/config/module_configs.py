"""Gathers a job's settings from all of their sources, and makes each module's config from them."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from parmod.datasets import tables
from parmod.envs.factory import EnvMaker, is_atari
from parmod.runtime.config import offline
from parmod.runtime.config.job_config import AFFECT_LEARNING, JOB_PREFIX, JobConfig
from parmod.runtime.config.setting_layers import JOB, SettingLayers
from parmod.runtime.config.spec import JobSpec, ModuleRecipe
from parmod.runtime.config.stored_settings import Stored, completed, flatten
from parmod.system.sources import is_users
from parmod.utils import findings, missing_secrets, registry, schedules, settings
from parmod.utils.errors import UsageError

_TABLE = "a table"  # what presets match in place of an env's name, in a job that has only that
# An env that is another's twin takes its presets.
_TWINS = {r"parmod/Tensor(\w+)": r"\1-v1", r"parmod/Batch(\w+)": r"\1-v5"}
_TWINS |= {r"gymnax/(\w+)-MinAtar.*": r"MinAtar/\1-v1", r"gymnax/(\w+-v\d).*": r"\1"}


def config_class(factory: Any) -> Any:
    declared = getattr(factory, "Config", None) or dataclasses.make_dataclass("Config", [], frozen=True)
    if not dataclasses.is_dataclass(declared):
        raise UsageError(f"{factory.__name__}.Config must be a dataclass: add @dataclass(frozen=True).")
    return declared


def add_presets(layers: SettingLayers, factory: Any, env_name: str, owners: tuple[str, ...]) -> None:
    names = [env_name, f"ALE/{env_name}"] if is_atari(env_name) else [env_name]  # for Atari's classic ids
    names += [match.expand(twin) for pattern, twin in _TWINS.items() if (match := re.fullmatch(pattern, env_name))]
    job_names = settings.fields_of(JobConfig).keys()
    # A built-in's preset means the job's `steps`, also for a subclass that has a setting of that name.
    borrowed = [name for name in job_names & settings.fields_of(config_class(factory)) if _is_borrowed(name)]
    for pattern, preset in getattr(factory, "presets", {}).items():
        if any(fnmatch.fnmatchcase(name, pattern) for name in names):
            preset = {JOB_PREFIX + key if key in borrowed else key: value for key, value in preset.items()}
            skipped = [key.removeprefix(JOB_PREFIX) for key in layers.add(preset, owners, skip_unknown=True)]
            layers.env_preset_layers |= set() if pattern in ("*", _TABLE) else {layers.count}
            if unused := [key for key in skipped if key not in job_names and not _is_borrowed(key)]:
                raise UsageError(f"The preset {pattern!r} of {owners[-1]} names {unused}, which it has no setting for.")


def _is_borrowed(key: str) -> bool:
    """Whether a built-in's preset has this key, which a user's module may have inherited or copied."""
    factories = (registry.lookup("module", name) for name in registry.names("module"))
    presets = (getattr(factory, "presets", {}) for factory in factories if not is_users(factory))
    return any(key in preset for by_pattern in presets for preset in by_pattern.values())


def layered(
    job: JobSpec,
    env_name: str,
    stored: Stored | None,
    recipes: Mapping[str, ModuleRecipe],
    leads: Sequence[str],
    copies: Mapping[str, str] | None = None,
) -> SettingLayers:
    """A key without a scope goes to the job or to the `leads`, and the first of those brings the job's presets.

    `copies` has the template of each module that is a copy of one. Until that is known, keys may be `deferred`.
    """
    classes = {scope: config_class(recipe.factory) for scope, recipe in recipes.items()}
    layers = SettingLayers({JOB: JobConfig} | classes, copies)
    layers.defers = copies is None
    if stored is None:
        factories = {scope: recipe.factory for scope, recipe in recipes.items()}
        is_on_a_table = job.env is None and tables.is_table(job.given_dataset or "")
        for scope, factory in factories.items():
            owners = (JOB, scope) if scope in leads[:1] else (scope,)
            add_presets(layers, factory, _TABLE if is_on_a_table else env_name, owners)
        if job.env is not None:
            source = env_name if isinstance(job.env, str) else job.env
            layers.add(EnvMaker.create(source, {}, ()).implied_settings(), (JOB,))
        if job.given_dataset:
            offline.add_implied(layers, factories, has_env=job.env is not None)
    if earlier := stored or job._earlier:
        earlier = completed(earlier, classes)
        for scope, module in earlier["modules"].items():
            given = _settings_in(job._author, [scope, module.get("copy_of", scope)])
            layers.add(missing_secrets.revealed(module["config"], given), (scope,), skip_unknown=True)
        of_job = {key: value for key, value in earlier["job"].items() if stored or key in AFFECT_LEARNING}
        layers.add(missing_secrets.revealed(of_job, _settings_in(job._author, [])), (JOB,), skip_unknown=True)
    layers.stored_layers = layers.count if earlier else 0
    for scope, recipe in recipes.items():
        layers.add(recipe.defaults, (scope,))
    layers.implied_layers = layers.count
    for scope, recipe in recipes.items():
        layers.add(recipe.settings, (scope,))
    for layer in job._layers:
        layers.add(layer, (JOB, *leads))
    return layers


def _settings_in(job: JobSpec | None, scopes: list[str]) -> Callable[[str], Any]:
    """Looks up what `job` gives for a dotted path, with one of the `scopes` before it or with none."""
    tables = [{scope: recipe.settings for scope, recipe in job.modules.items()}, *job._layers] if job else []
    given = {path.removeprefix(JOB_PREFIX): value for table in tables for path, value in flatten(table)}
    prefixes = [*(f"{scope}." for scope in scopes), ""]
    return lambda path: next((given[prefix + path] for prefix in prefixes if prefix + path in given), None)


def module_config(layers: SettingLayers, scope: str, factory: Any, job: JobConfig, columns: int, prefix: str) -> Any:
    """`columns` is the width of the module's batches, and `prefix` goes before its settings' names in messages."""
    given = layers.not_implied(scope)
    config = layers.module_config(scope, prefix, columns * job.rollout_steps)
    config = _with_schedule_length(config, job.steps, given)
    if hasattr(config, "previous_action"):  # only then is TensorFlow worth importing
        from parmod.modules.memory import warn_of_rounded_minibatches

        warn_of_rounded_minibatches(config, given, job.rollout_steps)
    return config


def _with_schedule_length(config: Any, steps: int, given: tuple[str, ...]) -> Any:
    """Lengths are stored with the job, so that more steps later stretch no schedule and no ramp."""
    if not isinstance(getattr(config, "schedules", None), dict):
        return config
    from parmod.modules.agent import Agent

    if not issubclass(type(config), Agent.Config):
        return config
    scheduled = schedules.given(config.schedules)
    lengths = schedules.ramp_lengths(steps).items()
    unset = {name: length for name, length in lengths if getattr(config, name, 0) is None}
    for name, text in scheduled.items():
        for ramp in schedules.RAMPS.get(name, ()):
            if ramp in given and getattr(config, ramp):
                findings.refuse_setting(ramp, f"{name} has a schedule, so {ramp} is not used.")
        if name in given and schedules.first_value(text) not in (None, getattr(config, name)):
            findings.refuse_setting(
                name, f"The schedule of {name} has a point at step 0, so its own value is not used."
            )
    if not scheduled and "schedule_steps" in given and config.schedule_steps:
        findings.refuse_setting("schedule_steps", "There are no schedules, so schedule_steps is not used.")
    unset |= {"schedule_steps": config.schedule_steps or steps} if scheduled else {}
    return dataclasses.replace(config, **unset) if unset else config

"""Parts of a job's settings, for people to read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from parmod.runtime.config.job_config import JOB_PREFIX, JobConfig
from parmod.runtime.config.module_configs import add_presets, config_class
from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.setting_layers import JOB, SettingLayers
from parmod.runtime.config.spec import JobSpec
from parmod.utils import settings


def preset_settings(factory: Any, env_name: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
    """The job's settings that an agent's presets give on an env, and the agent's own as a job would build them.

    Without an env, only the presets for every env apply. Settings that have no value yet are left out.
    """
    cls = config_class(factory)
    layers = SettingLayers({JOB: JobConfig, "agent": cls})
    add_presets(layers, factory, env_name, (JOB, "agent") if hasattr(factory, "act") else ("agent",))
    job, given = layers.job_config(), layers.given("agent")
    values = settings.defaults_of(cls) | given
    if values.keys() >= settings.fields_of(cls).keys():
        values = dataclasses.asdict(layers.module_config("agent", "", job.steps_per_round))
    return {name: getattr(job, name) for name in layers.given(JOB)}, values


def given_settings(job: JobSpec, *sources: Mapping[str, Any]) -> dict[str, Any]:
    """The job's stored values of the settings that `sources` name, under the keys that a settings file takes."""
    resolved = resolve(job)
    layers, owners = resolved.new_layers()
    for source in sources:
        layers.add(source, owners)
    stored = resolved.stored()
    shared = {name for scope in owners[1:] for name in stored["modules"][scope]["config"]}
    table = {JOB_PREFIX * (name in shared) + name: stored["job"][name] for name in layers.given(JOB)}
    taken = {*stored["job"], *stored["modules"], "env", "jobdir"}  # a file reads these as the job's
    for scope, module in stored["modules"].items():
        for name in layers.given(scope):
            is_bare = owners == (JOB, scope) and name not in taken
            table[name if is_bare else f"{scope}.{name}"] = module["config"][name]
    return table

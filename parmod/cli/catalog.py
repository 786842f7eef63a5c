"""The verb list."""

import textwrap
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from parmod.runtime.config.job_config import JobConfig
from parmod.utils import registry, settings
from parmod.utils.errors import UsageError, unknown

Row = tuple[str, str, str]


def describe_settings(config_class: Any, values: Mapping[str, Any] | None = None) -> list[Row]:
    """Each setting's name, value as it would be typed, and help. The values default to the declared ones."""
    values = settings.defaults_of(config_class) if values is None else values
    return [
        (name, as_typed(values[name]) if name in values else "(required)", field.metadata.get("help", ""))
        for name, field in settings.fields_of(config_class).items()
    ]


def describe_module(factory: Any, env_name: str = "") -> tuple[list[Row], list[Row]]:
    """The rows of a module's own settings under its presets, and those of the job's that the presets change."""
    from parmod.runtime.config.module_configs import config_class
    from parmod.runtime.config.summaries import preset_settings

    job, module = preset_settings(factory, env_name)
    changed = [row for row in describe_settings(JobConfig, job) if row[0] in job]
    return describe_settings(config_class(factory), module), changed


def as_typed(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}={as_typed(item)}" for key, item in value.items())
    if isinstance(value, (tuple, list)):
        return ",".join(map(as_typed, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _print_rows(rows: list[Row]) -> None:
    for name, value, summary in rows:
        print(f"{name:22}{value:12} {summary}")


def _show_module(name: str, env: str | None) -> None:
    from parmod.envs.factory import canonical_env_name

    env_name, factory = canonical_env_name(env) if env else "", registry.lookup("module", name)
    module_rows, job_rows = describe_module(factory, env_name)
    _print_rows(module_rows)
    if job_rows:
        print("\nIts presets also change these job settings:")
        _print_rows(job_rows)
    if not env and (patterns := [pattern for pattern in getattr(factory, "presets", {}) if pattern != "*"]):
        text = f"It has presets for {', '.join(patterns)}. `parmod list {name} ENV` shows the values on an env."
        print("\n" + textwrap.fill(text, 100, break_on_hyphens=False))


def show(arguments: Namespace) -> None:
    topic = arguments.topic and arguments.topic.lower()
    if arguments.env and not registry.canonical_name("module", topic):
        raise UsageError(f"{topic!r} takes no env. An agent or module does, as in `parmod list ppo CartPole-v1`.")
    if topic is None:
        for category in registry.categories():
            others = ["any Gymnasium id (parmod list env)"] if category == "env" else []
            print(f"{category + ':':14}{', '.join(registry.names(category) + others)}")
    elif topic in registry.categories():
        import gymnasium

        names = registry.names(topic) + (sorted(gymnasium.registry) if topic == "env" else [])
        print(textwrap.fill(", ".join(names), 100, break_on_hyphens=False))
    elif topic == "job":
        _print_rows(describe_settings(JobConfig))
        print("\nAn agent's presets override these. `parmod list AGENT [ENV]` shows which.")
    elif registry.canonical_name("module", topic):
        _show_module(topic, arguments.env)
    else:
        raise UsageError(unknown("topic", topic, [*registry.categories(), "job", *registry.names("module")]))

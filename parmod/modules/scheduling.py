"""Applies an agent's `schedules` to its config."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from parmod.utils import schedules
from parmod.utils.errors import UsageError


def parse(agent: Any) -> dict[str, schedules.Schedule]:
    config = agent.config
    for name, kind in (("schedules", Mapping), ("freeze", tuple | list | str)):
        if not isinstance(getattr(config, name), kind):
            raise UsageError(f"{type(agent).__name__}.Config gives {name} another meaning than parmod's. Rename yours.")
    initial_only = tuple(name for cls in type(agent).__mro__ for name in vars(cls).get("initial_only", ()))
    return schedules.parse_all(config.schedules, config, config.schedule_steps, initial_only)


def settings_in_charge(agent: Any) -> list[str]:
    """The scheduled settings, and the lengths of the ramps that they replace."""
    lengths = [schedules.RAMPS[name][0] for name in agent._parsed_schedules if name in schedules.RAMPS]
    return [*agent._parsed_schedules, *(name for name in lengths if hasattr(agent.config, name))]


def config_at(agent: Any, env_steps: int) -> Any:
    """A copy with each schedule's value at that step. The ramps that they replace get the length 0."""
    config, values = copy.copy(agent.config), {name: s.at(env_steps) for name, s in agent._parsed_schedules.items()}
    for name in settings_in_charge(agent):
        object.__setattr__(config, name, values.get(name, 0))
    return config


def follow(agent: Any, name: str) -> Any:
    """The setting's value, or, if it has a schedule, a function that reads its current value."""
    return partial(_current, agent, name) if name in agent._parsed_schedules else getattr(agent.config, name)


def _current(agent: Any, name: str) -> Any:
    return getattr(agent.config, name)

"""Schedules: a setting's value as a function of the job's env steps."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from parmod.utils import settings
from parmod.utils.errors import UsageError, unknown

_CURVES = ("linear", "cosine")
_FORMS = "linear:END, cosine:END, or points such as 0:1,100k:0.1"
# The agents' own ramps, which a schedule replaces. The first of each is its length.
RAMPS = {"lr": ("anneal_steps",), "epsilon": ("explore_steps", "final_epsilon"), "priority_beta": ("beta_steps",)}


def ramp_lengths(steps: int = 100_000) -> dict[str, int]:
    """Of the ramps whose length is left at none, in a job of so many steps."""
    steps = max(steps, 20_000)  # a shorter job is a trial, which may well be extended
    return {"anneal_steps": steps, "explore_steps": min(steps // 10, 250_000)}


class Schedule(NamedTuple):
    """Straight lines between points, or half a cosine between two. It stays level after the last."""

    steps: tuple[int, ...]
    values: tuple[float, ...]
    is_cosine: bool = False

    def at(self, step: int) -> float:
        if not self.is_cosine or step >= self.steps[-1]:
            return float(np.interp(step, self.steps, self.values))
        start, end = self.values
        return start + (end - start) * (1 - math.cos(math.pi * step / self.steps[-1])) / 2


class InForce(float):
    """A scheduled value among a round's metrics. The log gives the latest, and no mean."""


def given(table: Mapping[str, Any]) -> dict[str, Any]:
    """`none` takes out a schedule that an earlier layer of settings has set."""
    return {name.replace("-", "_"): text for name, text in table.items() if str(text).strip().lower() != "none"}


def first_value(text: Any) -> float | None:
    """The value of a schedule's point at step 0, if there is one."""
    try:
        step, value = _pairs(text)[0]
        return float(value) if float(step) == 0 else None
    except (IndexError, TypeError, ValueError):  # `parse_all` says what is wrong
        return None


def parse_all(table: Mapping[str, Any], config: Any, length: int, fixed: tuple[str, ...]) -> dict[str, Schedule]:
    """`fixed` names the settings that only the agent's __init__ reads."""
    if not (wanted := given(table)):
        return {}
    fields, kinds = settings.fields_of(config), typing.get_type_hints(type(config))
    allowed = [name for name in fields if kinds[name] is float and name not in fixed]
    for name in wanted.keys() - allowed:
        if name not in fields:
            raise UsageError(unknown("setting in schedules:", name, allowed))
        reason = "is used only to build the agent" if name in fixed else "is not declared as a float"
        raise UsageError(f"{name} {reason}, so it cannot have a schedule. These can: {', '.join(allowed)}.")
    starts = {name: object.__getattribute__(config, name) for name in wanted}  # past the watch on __init__'s reads
    return {name: _parse(fields[name], text, float(starts[name]), length) for name, text in wanted.items()}


def _parse(field: dataclasses.Field, text: Any, start: float, length: int) -> Schedule:
    label, pairs = f"schedules.{field.name}", _pairs(text)
    if not pairs or any(not isinstance(pair, (list, tuple)) or len(pair) != 2 for pair in pairs):
        raise UsageError(f"{label} must be {_FORMS}, not {text!r}.")
    heads = [str(head).strip().lower() for head, _ in pairs]
    if any(head[:1].isalpha() for head in heads) and (len(heads) > 1 or heads[0] not in _CURVES):
        raise UsageError(f"{label} must be {_FORMS}, not {text!r}.")
    values = [settings.convert(f"Each value of {label}", value, float) for _, value in pairs]
    # A rate that must start above 0 may still fall to it.
    low = field.metadata.get("low") if field.metadata.get("above") is None else field.metadata["above"]
    bounds = {"low": -math.inf if low is None else low, "high": field.metadata.get("high")}
    settings.check_range(f"Each value of {label}", values, bounds)
    if heads[0] in _CURVES:
        if not length:
            raise UsageError(f"Outside a job, {label} needs schedule_steps.")
        return Schedule((0, length), (start, values[0]), heads[0] == "cosine")
    steps = [settings.convert(f"Each step of {label}", step, int) for step, _ in pairs]
    if steps[0] < 0 or steps != sorted(set(steps)):
        raise UsageError(f"The steps of {label} must rise from 0 or more, not {text!r}. Each point is STEP:VALUE.")
    return Schedule((0, *steps), (start, *values)) if steps[0] else Schedule(tuple(steps), tuple(values))


def _pairs(text: Any) -> list[Any]:
    if isinstance(text, Mapping):
        return list(text.items())
    if isinstance(text, str):
        return [point.split(":") for point in text.split(",") if point.strip()]
    points = text if isinstance(text, (list, tuple)) else []
    return [point.split(":") if isinstance(point, str) else point for point in points]

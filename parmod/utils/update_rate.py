"""Gradient steps for each env step, which keep an algorithm the same whatever the shape of its rounds."""

import functools
from fractions import Fraction
from typing import Any

from parmod.utils import limits
from parmod.utils.settings import setting

PER_STEP, PER_ROUND = "updates_per_step", "updates_per_round"


def per_step_setting() -> float | None:
    summary = "gradient steps for each env step; whichever of this and `updates_per_round` is set later counts"
    return setting(None, summary, above=0, high=limits.UPDATES)


@functools.lru_cache
def _as_fraction(rate: float) -> Fraction:
    return Fraction(rate).limit_denominator(10**9)  # so that a sixth of 240 steps is 40 in every round


def updates_due(config: Any, env_steps: int, new_steps: int) -> int:
    """The gradient steps for the `new_steps` that end at `env_steps`. A fraction carries over to the next round."""
    rate = config.updates_per_step
    if rate is None:
        return config.updates_per_round
    updates, steps = _as_fraction(rate).as_integer_ratio()
    return env_steps * updates // steps - (env_steps - new_steps) * updates // steps

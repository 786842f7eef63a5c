"""What a search file adds to a job file: the method, and the space of settings."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from parmod.runtime.config.resolved import resolve
from parmod.runtime.config.spec import JobSpec
from parmod.utils import limits, settings
from parmod.utils.errors import UsageError
from parmod.utils.settings import setting


@dataclass(frozen=True)
class SearchConfig:
    method: Literal["grid", "random", "asha", "pbt"] = setting("grid", "how to search")
    space: dict[str, Any] = setting({}, "for each setting, a list of values or a table with low, high and log")
    samples: int | None = setting(
        None, "draws from the space; none is 8, or 1 where it is a grid alone", low=1, high=limits.TRIALS
    )
    seeds: int = setting(1, "seeds for each draw, counted from `seed`", low=1, high=limits.TRIALS)
    report_every: int | None = setting(None, "env steps between reports; none gives 20 reports", low=1)
    grace_steps: int | None = setting(None, "asha: env steps before any trial is stopped; none is an eighth", low=1)
    reduction: float = setting(2.0, "asha: 1 in this many trials passes each rung", above=1)
    perturb_every: int | None = setting(None, "pbt: env steps between exploits; none is a fifth", low=1)
    parallel: int | None = setting(None, "trials at a time; none fills the CPUs", low=1, high=limits.WORKERS)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError(f"A range needs low below high, and above 0 if it is logarithmic: {self}.")

    def draw(self, rng: np.random.Generator) -> float:
        low, high = self.low, self.high + self.whole
        if self.log:
            return self.clip(np.exp(rng.uniform(np.log(low), np.log(high))))
        return self.clip(int(rng.integers(int(low), int(high))) if self.whole else rng.uniform(low, high))

    def clip(self, value: float) -> float:
        return (int if self.whole else float)(min(max(value, self.low), self.high))


Space = dict[str, list[Any] | Range]
Point = dict[str, Any]  # a number from each range, and an index into each list, whose values may be secrets
_DEFAULT_SAMPLES = 8


def values_at(space: Space, point: Point) -> dict[str, Any]:
    return {key: axis[point[key]] if isinstance(axis, list) else point[key] for key, axis in space.items()}


def draw(dimension: list[Any] | Range, rng: np.random.Generator) -> float:
    return int(rng.integers(len(dimension))) if isinstance(dimension, list) else dimension.draw(rng)


def draw_points(search: SearchConfig, space: Space, first_seed: int) -> list[tuple[Point, int]]:
    """Each trial's point and seed. A stored search counts on the same draws, in the same order."""
    grid = {"seed": range(first_seed, first_seed + search.seeds)}
    if search.method in ("grid", "asha"):
        grid |= {key: range(len(axis)) for key, axis in space.items() if isinstance(axis, list)}
    drawn = [key for key in space if key not in grid]
    samples = search.samples or (_DEFAULT_SAMPLES if drawn else 1)
    if (count := samples * math.prod(map(len, grid.values()))) > limits.TRIALS:
        raise UsageError(f"A search may have {limits.TRIALS:,} trials, not {count:,}.")
    rng, keys, points = np.random.default_rng(first_seed), sorted(grid, reverse=True), []
    for _ in range(samples):
        sample = {key: draw(space[key], rng) for key in drawn}
        for indices in itertools.product(*(grid[key] for key in keys)):
            point = sample | dict(zip(keys, indices, strict=True))
            points.append(({key: point[key] for key in space}, int(point["seed"])))
    return points


def _dimensions(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any] | Range]]:
    for key, value in table.items():
        if isinstance(value, Mapping) and value.keys() & {"low", "high"}:
            yield prefix + key, settings.build(Range, value, f"space.{prefix}{key}.")
        elif isinstance(value, Mapping):
            yield from _dimensions(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value:
            yield prefix + key, value
        else:
            raise UsageError(f"space.{prefix}{key} must be a list of values, or a table with low and high.")


def checked_space(search: SearchConfig, job: JobSpec) -> Space:
    """Tries every listed value and both ends of every range on the job, so that no trial starts with a typo."""
    space = dict(_dimensions(search.space))
    if not space:
        raise UsageError("The search needs a [space] table, such as lr = [1e-4, 1e-3].")
    for key, dimension in space.items():
        if key.removeprefix("job.") in ("seed", "steps", "threads"):
            raise UsageError(f"{key} cannot be searched. For several seeds, set seeds = N.")
        if key.removeprefix("job.") in ("best_by", "best_mode"):
            raise UsageError(f"{key} cannot be searched, since the trials are ranked by it.")
        if isinstance(dimension, Range) and search.method == "grid":
            raise UsageError(
                f'space.{key} is a range, which a grid cannot cover. List values, or use method = "random".'
            )
        values = dimension if isinstance(dimension, list) else [dimension.low, dimension.high]
        for value in values:
            resolve(job.with_settings(**{key: value}))
        if isinstance(dimension, Range) and all(value == int(value) for value in values):
            space[key] = Range(dimension.low, dimension.high, dimension.log, _refuses(job, key, dimension.low + 0.5))
    return space


def _refuses(job: JobSpec, key: str, value: float) -> bool:
    try:
        resolve(job.with_settings(**{key: value}))
    except UsageError:
        return True
    return False

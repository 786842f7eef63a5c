"""Whether greedy episodes show that a policy keeps its job's constraints."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

CONFIDENCE = 2.0  # standard errors between a mean and its limit that settle on which side it lies
_ENOUGH_ALIKE = 300  # episodes of one cost, after which an event that none has met is rarer than 1%


class Cost(NamedTuple):
    """A constrained key's mean over some episodes, and its standard error."""

    limit: float
    mean: float
    error: float
    episodes: int

    @classmethod
    def of(cls, limit: float, values: Sequence[float | None]) -> "Cost":
        """The mean is NaN if no episode has a value, and the error is infinite if only one has."""
        given = np.array([value for value in values if value is not None], np.float64)
        error = float(given.std(ddof=1)) / math.sqrt(len(given)) if len(given) > 1 else math.inf
        return cls(limit, float(given.mean()) if len(given) else math.nan, error, len(given))

    def is_kept(self, errors: float = CONFIDENCE) -> bool:
        return self.mean + errors * self.error <= self.limit + self._rounding

    def is_broken(self, errors: float = CONFIDENCE) -> bool:
        return self.mean - errors * self.error > self.limit + self._rounding

    @property
    def _rounding(self) -> float:
        """A float32 cost that is exactly at its limit may round to just above."""
        return 1e-6 * abs(self.limit)

    def described(self) -> dict[str, Any]:
        is_kept = self.is_kept() and (self.error > self._rounding or self.episodes >= _ENOUGH_ALIKE)
        return self._asdict() | {"verdict": "kept" if is_kept else "broken" if self.is_broken() else "unknown"}

    def __str__(self) -> str:
        if not self.episodes:
            return "missing from the env's info"
        return f"{self.mean:.4g} ± {self.error:.2g} against a limit of {self.limit:g}"


def costs_in(info: Mapping[str, Sequence[Any]], limits: Mapping[str, float], given: Collection[str]) -> dict[str, Cost]:
    """`info` has each episode's values by key. A sum of none is 0, so only keys that the env has `given` count."""
    return {key: Cost.of(limit, info[key] if key in given else ()) for key, limit in limits.items()}

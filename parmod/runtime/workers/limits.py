"""Whether greedy episodes show that a policy keeps its job's constraints."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

CONFIDENCE = 2.0  # standard errors between a mean and its limit that settle on which side it lies
_ENOUGH_ALIKE = 300  # episodes of one cost, after which an event that none has met is rarer than 1%


class Cost(NamedTuple):
    """A constrained key's mean over some episodes, its standard error, and its highest value."""

    limit: float
    mean: float
    error: float
    highest: float
    episodes: int

    @classmethod
    def of(cls, limit: float, values: Sequence[float | None]) -> "Cost":
        """The mean is NaN if no episode has a value, and the error is infinite if only one has."""
        given = np.array([value for value in values if value is not None], np.float64)
        if not len(given):
            return cls(limit, math.nan, math.inf, math.nan, 0)
        error = float(given.std(ddof=1)) / math.sqrt(len(given)) if len(given) > 1 else math.inf
        return cls(limit, float(given.mean()), error, float(given.max()), len(given))

    @classmethod
    def of_description(cls, described: Mapping[str, Any]) -> "Cost":
        return cls._make(described[name] for name in cls._fields)

    def is_kept(self, errors: float = CONFIDENCE) -> bool:
        """Two more episodes like the worst count too (Agresti and Coull), as a few rare events understate the error."""
        unseen = 2 * (self.highest - self.mean) / max(self.episodes, 1)
        return self.mean + unseen + errors * self.error <= self.limit + self._rounding

    def is_broken(self, errors: float = CONFIDENCE) -> bool:
        return self.mean - errors * self.error > self.limit + self._rounding

    @property
    def _rounding(self) -> float:
        """A float32 cost that is exactly at its limit may round to just above."""
        return 1e-6 * abs(self.limit)

    @property
    def has_varied(self) -> bool:
        return self.highest - self.mean > 1e-9 * abs(self.mean)

    def described(self) -> dict[str, Any]:
        """Without any spread, a rare event may be unseen. One that counts 1 would show in 3 / limit episodes."""
        enough = max(_ENOUGH_ALIKE, 3 / self.limit if self.limit > 0 and not self.mean else 0)
        is_kept = self.is_kept() and (self.has_varied or self.episodes >= enough)
        return self._asdict() | {"verdict": "kept" if is_kept else "broken" if self.is_broken() else "unknown"}

    @property
    def estimate(self) -> str:
        """With the digits that its error leaves meaningful."""
        if not self.episodes:
            return "missing from the env's info"
        if not (self.has_varied and math.isfinite(self.error)):
            return f"{self.mean:.6g}"
        digits = max(1 - math.floor(math.log10(self.error)), 0)
        return f"{self.mean:.{digits}f} ± {self.error:.{digits}f}"

    def __str__(self) -> str:
        return f"{self.estimate} against a limit of {self.limit:g}"


def costs_in(info: Mapping[str, Sequence[Any]], limits: Mapping[str, float], given: Collection[str]) -> dict[str, Cost]:
    """`info` has each episode's values by key. A sum of none is 0, so only keys that the env has `given` count."""
    return {key: Cost.of(limit, info[key] if key in given else ()) for key, limit in limits.items()}

"""Lagrange multipliers, each moved by a PI controller (Stooke et al., 2020) that has no units.

The controller works on a multiplier's logarithm, in standard deviations of the reward for each one of the cost.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from parmod.runtime.workers.limits import CONFIDENCE

_INTEGRAL_GAIN = 0.08
_SMOOTHING = 0.5  # a probe's share of the smoothed error
_LARGEST_ERROR, _LARGEST_SMOOTHED = 10.0, 1.5
_LINEAR_BELOW, _LARGEST = 0.1, 1000.0  # of a multiplier without units
_RECENT_EPISODES = 50
# The aim leaves room for a confirmation's error, and for the noise of the probes that a policy follows.
_PROBES_FOLLOWED, _JITTER = 15, 1.5


@dataclass
class Spread:
    """Running moments of all values so far."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def add(self, values: np.ndarray) -> None:
        values = values.astype(np.float64)
        self.count += values.size
        share, shift = values.size / self.count, float(values.mean()) - self.mean
        self.variance += share * (float(values.var()) - self.variance + (1 - share) * shift**2)
        self.mean += share * shift

    @property
    def scale(self) -> float:
        """The standard deviation, or the size of a constant."""
        deviation = math.sqrt(self.variance)
        return deviation if deviation > 1e-6 * abs(self.mean) else abs(self.mean)


@dataclass
class Controller:
    """For one constraint. It sees the costs of greedy episodes, and aims a little under the limit."""

    multiplier: float = 0.0  # without units
    integral: float = 0.0
    error: float = 0.0
    episodes: int = 0
    squared_excess: float = 0.0  # the mean over all episodes
    lowest: float = math.inf
    highest: float = -math.inf
    recent: list[float] = field(default_factory=list)

    def update(self, costs: list[float], limit: float, confirming_episodes: int, proportional_gain: float) -> None:
        for cost in costs:
            self.episodes += 1
            self.squared_excess += ((cost - limit) ** 2 - self.squared_excess) / self.episodes
        self.lowest, self.highest = min(self.lowest, *costs), max(self.highest, *costs)
        self.recent = [*self.recent, *costs][-_RECENT_EPISODES:]
        room = max(limit - self.lowest, 0.0)
        errors = CONFIDENCE / math.sqrt(confirming_episodes) + _JITTER / math.sqrt(_PROBES_FOLLOWED * len(costs))
        margin = min(errors * self._deviation, room / 2)
        excess, unit = float(np.mean(costs)) - limit + margin, min(room, math.sqrt(self.squared_excess))
        error = min(max(excess / unit, -_LARGEST_ERROR), _LARGEST_ERROR) if unit else _LARGEST_SMOOTHED * (excess > 0)
        self.error += _SMOOTHING * (error - self.error)
        bounded = min(max(self.error, -_LARGEST_SMOOTHED), _LARGEST_SMOOTHED)
        self.integral = min(max(self.integral + _INTEGRAL_GAIN * bounded, 0.0), math.log1p(_LARGEST / _LINEAR_BELOW))
        self.multiplier = _LINEAR_BELOW * math.expm1(max(self.integral + proportional_gain * bounded, 0.0))

    @property
    def _deviation(self) -> float:
        """Of one policy's episodes. Differences between neighbours leave out the trend of learning."""
        return math.sqrt(np.mean(np.diff(self.recent) ** 2) / 2) if len(self.recent) > 1 else 0.0

    def episodes_to_meet_the_worst(self, limit: float) -> float:
        """If episodes like the worst so far alone broke the limit, so many would show one 95 times in 100."""
        room = limit - self.lowest
        return 3 * (self.highest - self.lowest) / room if room > 0 else 0.0

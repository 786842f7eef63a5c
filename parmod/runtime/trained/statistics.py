"""The statistics of Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice", for one task."""

import functools

import numpy as np

_RESAMPLES = 50_000
_MOST_NUMBERS = 5_000_000  # at once, which lowers the resamples of very many runs


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the first axis: the mean without the lowest and the highest quarter."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def _interval(estimates: np.ndarray) -> np.ndarray:
    return np.percentile(estimates, [2.5, 97.5], axis=0)


def _affordable(resamples: int, size: int) -> int:
    return min(resamples, max(_MOST_NUMBERS // size, 1_000))


@functools.lru_cache(4)
def _draws(count: int, resamples: int) -> np.ndarray:
    return np.random.default_rng(0).integers(count, size=(count, resamples))


@functools.lru_cache(4)
def _weights(counts: tuple[int, ...]) -> list[np.ndarray]:
    """For each of some groups, the share of each run in each resample. Most groups are of one size."""
    rng, resamples = np.random.default_rng(0), _affordable(_RESAMPLES, sum(counts))
    return [rng.multinomial(count, np.full(count, 1 / count), resamples) / count for count in counts]


def iqm_interval(values: np.ndarray, resamples: int = _RESAMPLES) -> np.ndarray:
    """The ends of the 95% percentile bootstrap interval, from resampling the first axis."""
    draws = _draws(len(values), _affordable(resamples, values.size))
    return _interval(interquartile_mean(np.sort(values, 0)[draws] if values.ndim == 1 else values[draws]))


def improvement(scores: np.ndarray, baseline: np.ndarray) -> tuple[float, float, float]:
    """The probability that a run scores above one of the baseline's, with ties as halves, and its 95% interval."""
    wins = (np.sign(np.subtract.outer(np.sort(scores), np.sort(baseline))) + 1) / 2
    ours, theirs = _weights(wins.shape)
    low, high = _interval(((ours @ wins) * theirs).sum(1)).round(12)
    return float(wins.mean()), float(low), float(high)

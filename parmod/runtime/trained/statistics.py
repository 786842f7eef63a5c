"""The statistics of Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice", for one task."""

import functools

import numpy as np

_RESAMPLES = 50_000
_MAX_ARRAY_SIZE = 5_000_000  # so very many runs get fewer resamples


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the first axis: the mean without the lowest and the highest quarter."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def _interval(estimates: np.ndarray) -> np.ndarray:
    return np.percentile(estimates, [2.5, 97.5], axis=0)


def _capped_resamples(resamples: int, size: int) -> int:
    return min(resamples, max(_MAX_ARRAY_SIZE // size, 1_000))


@functools.lru_cache(4)
def _bootstrap_indices(count: int, resamples: int) -> np.ndarray:
    return np.random.default_rng(0).integers(count, size=(count, resamples))


@functools.lru_cache(4)
def _bootstrap_weights(counts: tuple[int, ...]) -> list[np.ndarray]:
    """For each group, `[resamples, runs]`: each run's weight in each resample."""
    rng, resamples = np.random.default_rng(0), _capped_resamples(_RESAMPLES, sum(counts))
    return [rng.multinomial(count, np.full(count, 1 / count), resamples) / count for count in counts]


def iqm_interval(values: np.ndarray, resamples: int = _RESAMPLES) -> np.ndarray:
    """The ends of the 95% percentile bootstrap interval, from resampling the first axis."""
    draws = _bootstrap_indices(len(values), _capped_resamples(resamples, values.size))
    return _interval(interquartile_mean(np.sort(values, 0)[draws] if values.ndim == 1 else values[draws]))


def improvement(scores: np.ndarray, baseline: np.ndarray) -> tuple[float, float, float]:
    """The probability that a run scores above one of the baseline's, with ties as halves, and its 95% interval."""
    ours, theirs = np.sort(scores)[:, None], np.sort(baseline)
    wins = (ours > theirs) + (ours == theirs) / 2
    weights, baseline_weights = _bootstrap_weights(wins.shape)
    low, high = _interval(((weights @ wins) * baseline_weights).sum(1)).round(12)
    return float(wins.mean()), float(low), float(high)

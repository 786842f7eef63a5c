"""The statistics of Agarwal et al. (2021), "Deep RL at the edge of the statistical precipice"."""

import functools
from collections.abc import Sequence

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


def pooled_iqm(by_task: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The interquartile mean of all tasks' scores, and its 95% interval from resampling the runs within each task.

    Each task counts alike, and exactly a quarter is cut at each end, so the numbers of runs do not bias it.
    """
    scores, counts = np.concatenate(by_task), tuple(map(len, by_task))
    order, cut = np.argsort(scores, kind="stable"), 0.25

    def trimmed_mean(weights: np.ndarray) -> np.ndarray:
        mass_below = np.clip(np.cumsum(weights[..., order] / len(counts), -1), cut, 1 - cut)
        return np.diff(mass_below, prepend=cut) @ scores[order] / (1 - 2 * cut)

    low, high = _interval(trimmed_mean(np.concatenate(_bootstrap_weights(counts), 1)))
    return float(trimmed_mean(1 / np.repeat(counts, counts))), float(low), float(high)


def improvement(scores: np.ndarray, baseline: np.ndarray) -> tuple[float, float, float]:
    """The probability that a run scores above one of the baseline's, with ties as halves, and its 95% interval."""
    return pooled_improvement([(scores, baseline)])


def pooled_improvement(by_task: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float, float]:
    """The mean of that over tasks, each with its scores and its baseline's."""
    pairs = [(np.sort(scores)[:, None], np.sort(baseline)) for scores, baseline in by_task]
    wins = [(ours > theirs) + (ours == theirs) / 2 for ours, theirs in pairs]
    weights = _bootstrap_weights(tuple(count for table in wins for count in table.shape))
    resampled = zip(weights[::2], wins, weights[1::2], strict=True)
    low, high = _interval(np.mean([((ours @ table) * theirs).sum(1) for ours, table, theirs in resampled], 0)).round(12)
    return float(np.mean([table.mean() for table in wins])), float(low), float(high)

"""Per-decision importance sampling, its weighted form, and the weighted doubly robust estimator.

They follow Precup et al. (2000) and Thomas and Brunskill (2016). An episode that has ended keeps its last weight.
"""

from collections.abc import Iterator

import numpy as np

from parmod.ope.fqe import Values
from parmod.ope.log import Log

_RESAMPLES, _MOST_GROUPS, _LEAST_GROUPS, _MOST_CELLS = 2_000, 1_000, 20, 5_000_000
_LARGEST_EXPONENT = 300  # so that a squared weight is still finite


def cumulative_weights(log: Log, target: np.ndarray, logging: np.ndarray) -> np.ndarray:
    """For each row, the product of the two policies' ratios of probabilities over its episode so far."""

    def summed_so_far(values: np.ndarray) -> np.ndarray:
        sums = values.cumsum()
        return sums - (sums - values)[log.starts][log.episode]

    exponents = summed_so_far(np.log(np.where(target > 0, target / logging, 1.0)))
    is_possible = summed_so_far((target <= 0).astype(np.int64)) == 0
    return np.exp(exponents.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)) * is_possible


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


class WeightedSums:
    """Sums by group of episodes and by step, from which any resample's estimates follow.

    Each episode is a group of its own, unless there are very many.
    """

    def __init__(self, log: Log, weights: np.ndarray, values: Values) -> None:
        self._log, self._weights = log, weights
        self._count = min(len(log.lengths), _MOST_GROUPS, max(_MOST_CELLS // log.horizon, _LEAST_GROUPS))
        groups = np.random.default_rng(0).permutation(len(log.lengths)) % self._count
        self._cells = groups[log.episode] * log.horizon + log.time
        self._td_errors = td_errors = log.reward + np.append(values.v[1:], 0) * ~log.is_last - values.q
        self._total = self._by_step(weights, lasts=True)
        self._rewards, self._errors = self._by_step(weights * log.reward), self._by_step(weights * td_errors)
        by_episode = np.ones(len(groups)), log.returns, values.v[log.starts]
        self._episodes, self._returns, self._first_values = (np.bincount(groups, column) for column in by_episode)

    def _by_step(self, values: np.ndarray, *, lasts: bool = False) -> np.ndarray:
        """`[groups, horizon]`. With `lasts`, an episode's last value also counts in all later steps."""

        def summed(column: np.ndarray) -> np.ndarray:
            return np.bincount(self._cells, column, self._count * self._log.horizon).reshape(self._count, -1)

        sums = summed(values)
        if lasts:
            sums[:, 1:] += summed(values * self._log.is_last).cumsum(1)[:, :-1]
        return sums

    def effective_episodes(self) -> np.ndarray:
        """Kish's effective sample size at each step."""
        return _ratio(self._total.sum(0) ** 2, self._by_step(self._weights**2, lasts=True).sum(0))

    def estimates(self, counts: np.ndarray | None = None, steps: int | None = None) -> dict[str, np.ndarray]:
        """`counts[..., group]` says how often each is taken. DR corrects its model in the first `steps` only."""
        counts = np.ones(self._count) if counts is None else counts
        episodes, total, rewards = counts @ self._episodes, counts @ self._total, counts @ self._rewards
        corrections = _ratio(counts @ self._errors, total)[..., :steps].sum(-1)
        return {
            "logged": counts @ self._returns / episodes,
            "is": rewards.sum(-1) / episodes,
            "wis": _ratio(rewards, total).sum(-1),
            "dr": counts @ self._first_values / episodes + corrections,
        }

    def pooled_errors(self, *, of_difference: bool = False) -> dict[str, float]:
        """The standard errors if each step's noise were the same in all episodes, whatever their weight.

        A bootstrap knows only the noise that the few heavy episodes happened to show, which is mostly too little where
        the large outcomes are rare.
        """
        log = self._log
        shares = _ratio(self._weights, self._total.sum(0)[log.time]) - of_difference / len(log.lengths)
        counts, squared_shares = np.bincount(log.time), np.bincount(log.time, shares**2)

        def pooled(values: np.ndarray) -> float:
            centred = values - (np.bincount(log.time, values) / counts)[log.time]
            return float(np.sqrt(squared_shares @ (np.bincount(log.time, centred**2) / counts)))

        return dict.fromkeys(("is", "wis"), pooled(log.reward)) | {"dr": pooled(self._td_errors)}

    def resampled(self) -> dict[str, np.ndarray]:
        """The estimates of bootstrap resamples of the episodes."""
        found = list(map(self.estimates, self._resamples()))
        return {name: np.concatenate([part[name] for part in found]) for name in found[0]}

    def _resamples(self) -> Iterator[np.ndarray]:
        rng, size = np.random.default_rng(0), min(max(_MOST_CELLS // self._log.horizon, 1), _RESAMPLES)
        for _ in range(_RESAMPLES // size):
            draws = rng.integers(self._count, size=(size, self._count)) + self._count * np.arange(size)[:, None]
            yield np.bincount(draws.ravel(), minlength=draws.size).reshape(size, -1).astype(np.float64)

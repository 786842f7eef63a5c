"""Fitted Q evaluation (Le et al., 2019) of the undiscounted return, by ridge regression.

With k steps left, Q_k is the regression of r + V_k-1(s') on the features of (s, a). In fixed features each such
regression is the same linear map, so one pass over the log serves any horizon, and nothing depends on a learning rate.
The horizon is the longest episode's length. An episode that is shorter has terminated.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from parmod.ope.features import Features
from parmod.ope.log import Choices, Log, chunks
from parmod.utils.nest import Nest

_FOLDS, _FITTED_ROWS, _PROBED_ROWS, _PROBED_STARTS = 5, 100_000, 1_000, 4_000
_ITERATIONS = 1_000  # beyond so many steps to go, each adds the same
_PENALTIES, _WITHOUT_FOLDS = 10.0 ** np.arange(-6, 3.1, 0.5), 1e-2  # for each row
_LEAST_VARIANCE, _LARGEST_SHIFT, _LARGEST_WEIGHT = 1e-4, 1e12, 1e20
_STUDENT_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78}  # the 97.5% quantile, by the number of folds


class Values(NamedTuple):
    """`q` and `v` are each row's, from a model that has not seen its episode. `margin` is half the 95% interval.

    `shift` is the chi-square divergence, in the features, of the states and actions that the policy would meet from the
    logged ones (Duan and Wang, 2020). It is 0 for the logging policy, and says how far the model extrapolates.
    """

    q: np.ndarray
    v: np.ndarray
    estimate: float
    margin: float
    shift: float


class _Sums(NamedTuple):
    """What a linear regression needs of its rows. The first feature is 1."""

    xx: np.ndarray
    xy: np.ndarray


def _total(parts: Iterable[_Sums]) -> _Sums:
    return _Sums(*map(sum, zip(*parts, strict=True)))  # type: ignore[arg-type]


class _Ridge:
    """A regression for any penalty, which spares the first feature."""

    def __init__(self, sums: _Sums) -> None:
        self._count = max(sums.xx[0, 0], 1)
        x_mean, self._y_mean = sums.xx[1:, :1] / self._count, sums.xy[:1] / self._count
        eigenvalues, axes = np.linalg.eigh(sums.xx[1:, 1:] / self._count - x_mean @ x_mean.T)
        self._variances = eigenvalues.clip(0)
        self._axes = np.concatenate([-x_mean.T @ axes, axes])  # from the features to their centred components
        self._covariances = self._axes.T @ sums.xy / self._count

    def weights(self, penalty: float) -> np.ndarray:
        weights = self._axes / (self._variances + penalty) @ self._covariances
        weights[:1] += self._y_mean
        return weights

    def distance(self, features: np.ndarray) -> float:
        """Mahalanobis's from the fitted rows, squared."""
        return float(np.square(features @ self._axes) @ (1 / (self._variances + _LEAST_VARIANCE)))

    def errors(self, other: _Sums) -> np.ndarray:
        """The squared error on other rows for each of `_PENALTIES`, but for a constant."""
        shrunk = 1 / (self._variances + _PENALTIES[:, None])
        gains = (self._axes.T @ (other.xy - other.xx[:, :1] * self._y_mean) * self._covariances).sum(1)
        overlaps = self._axes.T @ other.xx @ self._axes * (self._covariances @ self._covariances.T)
        return (shrunk @ overlaps * shrunk).sum(1) - 2 * shrunk @ gains


def _cross_fitted(by_fold: Sequence[_Sums]) -> tuple[list[_Ridge], float]:
    """For each fold a regression on the others, and the penalty by which they predict it best."""
    if len(by_fold) == 1:
        return [_Ridge(by_fold[0])], _WITHOUT_FOLDS
    ridges = [_Ridge(_total(other for other in by_fold if other is not fold)) for fold in by_fold]
    errors = np.sum(list(map(_Ridge.errors, ridges, by_fold)), 0)
    return ridges, _PENALTIES[errors.argmin()]


def _sums(log: Log, features: Features, rows: np.ndarray, reward: np.ndarray) -> tuple[_Sums, _Sums]:
    """For the reward, and for the next features. What follows the horizon is unknown, and the second leaves it out."""
    totals = [0.0] * 4
    for chunk in chunks(rows):
        logged, target = features(np.append(chunk, min(chunk[-1] + 1, len(reward) - 1)))
        is_known = log.time[chunk] < log.horizon - 1
        known, at_horizon = logged[:-1][is_known], logged[:-1][~is_known]
        following = target[1:][is_known] * ~log.is_last[chunk[is_known], None]
        found = known.T @ known, at_horizon.T @ at_horizon, logged[:-1].T @ reward[chunk, None], known.T @ following
        totals = [total + part.astype(np.float64) for total, part in zip(totals, found, strict=True)]
    known, at_horizon, of_reward, of_following = map(np.asarray, totals)
    return _Sums(known + at_horizon, of_reward), _Sums(known, of_following)


def _weights_by_steps_left(of_reward: np.ndarray, transition: np.ndarray, horizon: int) -> np.ndarray:
    weights = np.zeros((min(horizon, _ITERATIONS) + 1, len(of_reward)))
    for left in range(1, len(weights)):
        weights[left] = (of_reward + transition @ weights[left - 1]).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    return weights.astype(np.float32)


def _predicted(features: np.ndarray, weights: np.ndarray, left: np.ndarray) -> np.ndarray:
    known = np.minimum(left, len(weights) - 1)
    return np.einsum("ij,ij->i", features, weights[known]) + (left - known) * (features @ (weights[-1] - weights[-2]))


def _transitions(
    log: Log, features: Features, of_reward: list[np.ndarray], by_fold: Sequence[_Sums], limit: float
) -> list[np.ndarray]:
    """For each fold, the map from a step's features to the policy's next ones.

    Off-policy iteration can diverge. So the penalty rises until the values are within what an episode could earn.
    """
    if log.horizon == 1:
        return [np.zeros_like(sums.xx) for sums in by_fold]
    ridges, least = _cross_fitted(by_fold)
    rows = np.random.default_rng(0).integers(len(log.reward), size=_PROBED_ROWS)
    probes, left = features(rows)[1], log.horizon - log.time[rows]
    for penalty in _PENALTIES[least <= _PENALTIES][::2]:
        transitions = [ridge.weights(penalty) for ridge in ridges]
        models = map(_weights_by_steps_left, of_reward, transitions, repeat(log.horizon))
        if all((np.abs(_predicted(probes, model, left)) <= limit).mean() >= 0.99 for model in models):
            break
    return transitions


def fitted_values(log: Log, target: Nest, choices: Choices | None) -> Values:
    """Its interval is a jackknife's over folds of episodes, so it knows of the model's noise, but not of its bias."""
    features, (fold_of, fitted) = Features(log, target, choices), log.folds(_FOLDS, _FITTED_ROWS)
    scale = float(np.abs(log.reward).max()) or 1.0
    reward = log.reward / np.float32(scale)
    limit = 4 * float(np.add.reduceat(np.abs(reward), log.starts).max()) + 1e-6
    for_rewards, for_transitions = zip(*(_sums(log, features, rows, reward) for rows in fitted), strict=True)
    ridges, penalty = _cross_fitted(for_rewards)
    of_reward = [ridge.weights(penalty)[:, 0] for ridge in ridges]
    transitions = _transitions(log, features, of_reward, for_transitions, limit)
    models = list(map(_weights_by_steps_left, of_reward, transitions, repeat(log.horizon)))
    (q, v), first_values = np.zeros((2, len(log.reward))), np.zeros((len(models), len(models)))
    for fold, weights in enumerate(models):
        for rows in chunks(np.flatnonzero(fold_of[log.episode] == fold)):
            left, (logged, expected) = log.horizon - log.time[rows], features(rows)
            q[rows], v[rows] = (_predicted(one, weights, left).clip(-limit, limit) for one in (logged, expected))
            is_first = log.time[rows] == 0
            first_values[fold] += [
                _predicted(expected[is_first], model, left[is_first]).clip(-limit, limit).sum() for model in models
            ]
    estimate = scale * float(v[log.starts].mean())
    margin = scale * _margin(first_values, np.bincount(fold_of))
    first = features(log.starts[:: len(log.starts) // _PROBED_STARTS + 1])[1].mean(0)
    shifts = list(map(_shift, ridges, repeat(first), transitions, repeat(log.horizon)))
    return Values(scale * q, scale * v, estimate, margin, float(np.median(shifts)))


def _shift(ridge: _Ridge, first: np.ndarray, transition: np.ndarray, horizon: int) -> float:
    """`first` are the mean features of the policy's first step."""
    total = expected = first.astype(np.float64)
    with np.errstate(all="ignore"):
        for _ in range(1, min(horizon, _ITERATIONS)):
            total = total + (expected := expected @ transition)
        return float(np.nan_to_num(ridge.distance(total / total[0]), nan=_LARGEST_SHIFT).clip(max=_LARGEST_SHIFT))


def _margin(first_values: np.ndarray, episodes: np.ndarray) -> float:
    """`first_values[fold, model]` sums V over the fold's first states."""
    if (count := len(episodes)) < 2:
        return np.inf
    left_out = (first_values.sum(0) - first_values.diagonal()) / (episodes.sum() - episodes)
    return _STUDENT_T[count] * float(np.sqrt((count - 1) * left_out.var()))

"""Estimates the logging policy's probabilities, for a log that lacks them, by multinomial logistic regression."""

from typing import Any

import numpy as np

from parmod.ope.features import StateFeatures
from parmod.ope.log import Choices, Log, chunks

_FOLDS, _FITTED_ROWS, _FITTED_CELLS = 3, 45_000, 1_500_000
_ITERATIONS = 50
_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)  # for each row
_FORBIDDEN = -1e4
_ROUNDING = 2e-6  # of float32, which could make the metric of collinear features indefinite, and the steps diverge


class _Data:
    def __init__(self, log: Log, choices: Choices) -> None:
        self._states, self._log = StateFeatures(log), log
        self.taken, self.labels = np.unique(choices.logged, return_inverse=True)
        self._has_masks = log.mask is not None and log.mask.shape[1] == choices.size - 1 and log.action.ndim == 1

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """The features, the labels, and what to add to the logits."""
        inputs, angles = self._states(rows)
        features = np.concatenate([np.ones_like(inputs[:, :1]), inputs, 0.3 * np.cos(angles)], 1)
        mask = self._log.mask
        offsets = np.float32(_FORBIDDEN) * ~mask[rows][:, self.taken] if mask is not None and self._has_masks else 0.0
        return features, self.labels[rows], offsets


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _likelihoods(weights: np.ndarray, features: np.ndarray, labels: np.ndarray, offsets: Any) -> np.ndarray:
    return _softmax(features @ weights + offsets)[np.arange(len(labels)), labels].clip(1e-12)


def _improved(weights: np.ndarray, data: tuple, penalty: float) -> np.ndarray:
    """Nesterov's steps, in the metric of Böhning's bound on the Hessian, which needs no learning rate."""
    features, labels, offsets = data
    gram = (features.T @ features).astype(np.float64) / len(features)
    penalties = np.append(0, np.full(len(gram) - 1, penalty)).astype(np.float32)
    inverse = np.float32(np.linalg.inv(gram / 2 + np.diag(penalties + _ROUNDING * np.trace(gram))))
    ahead = weights
    for step in range(_ITERATIONS):
        errors = _softmax(features @ ahead + offsets)
        errors[np.arange(len(labels)), labels] -= 1
        gradient = features.T @ errors / len(labels) + penalties[:, None] * ahead
        weights, before = ahead - (change := inverse @ gradient), weights
        if (change * gradient).sum() < 1e-6:
            break
        ahead = weights + step / (step + 3) * (weights - before)
    return weights


def estimated_probabilities(log: Log, choices: Choices) -> np.ndarray:
    """Of each logged action. Held-back episodes choose the penalty, and the last fit is on all."""
    data = _Data(log, choices)
    rows = log.folds(_FOLDS, min(_FITTED_ROWS, _FITTED_CELLS // len(data.taken)))[1]
    fitted, checked = data(np.concatenate(rows[1:] or rows)), data(rows[0])
    weights = np.zeros((fitted[0].shape[1], len(data.taken)), np.float32)
    weights[0] = np.log(np.bincount(data.labels))
    best = -np.inf, _PENALTIES[0], weights
    for penalty in _PENALTIES:
        weights = _improved(weights, fitted, penalty)
        if not (score := np.log(_likelihoods(weights, *checked)).mean()) > best[0]:
            break
        best = score, penalty, weights
    weights = _improved(best[2], data(np.concatenate(rows)), best[1])
    every_row = np.arange(len(log.reward))
    return np.concatenate([_likelihoods(weights, *data(chunk)) for chunk in chunks(every_row)], dtype=np.float64)

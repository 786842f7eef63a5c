"""Puts the estimators together, and says whether the policy is better than the one that made the log."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from parmod.ope.fqe import Values, fitted_values
from parmod.ope.importance import WeightedSums, cumulative_weights
from parmod.ope.log import Choices, Log
from parmod.ope.propensities import estimated_probabilities
from parmod.utils.nest import Nest

BETTER, WORSE, UNKNOWN = "better", "worse", "unknown"
NAMES = {"fqe": "FQE", "is": "IS", "wis": "weighted IS", "dr": "doubly robust"}
NEVER_LOGGED = "the log never has"
LEAST_EPISODES, _LEAST_FOR_AN_INTERVAL = 50, 5  # effective ones
LARGE_SHIFT = 100  # from about here on, FQE's errors are as large as the differences between policies
_NEGLIGIBLE = 0.01  # as a share of the policy's episodes


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """0 if it holds 0."""
        return int(self.low > 0) - int(self.high < 0)

    def minus(self, number: float) -> "Interval":
        return Interval(*(end - number for end in self))


def _interval(value: float, resamples: np.ndarray, error: float, tail: float = 0.025) -> Interval:
    """The percentile bootstrap's, or on each side the normal one with this standard `error`, if that is wider."""
    low, high = np.quantile(resamples, [tail, 1 - tail]).tolist()
    margin = NormalDist().inv_cdf(1 - tail) * error
    return Interval(value, min(low, value - margin), max(high, value + margin))


def _intervals(sums: WeightedSums, candidates: int) -> tuple[dict[str, Interval], dict[str, Interval]]:
    """Of each weighted estimate, and of its difference from the logged return, which has Bonferroni's correction."""
    found, resampled = {name: float(value) for name, value in sums.estimates().items()}, sums.resampled()
    estimates = {name: _interval(found[name], resampled[name], error) for name, error in sums.pooled_errors().items()}
    differences = {
        name: _interval(found[name] - found["logged"], resampled[name] - resampled["logged"], error, 0.025 / candidates)
        for name, error in sums.pooled_errors(of_difference=True).items()
    }
    if sums.effective_episodes()[-1] < _LEAST_FOR_AN_INTERVAL:
        for intervals in (estimates, differences):
            intervals |= {name: Interval(interval.value, -np.inf, np.inf) for name, interval in intervals.items()}
    return estimates, differences


def _as_dict(interval: Interval | None) -> dict[str, float | None]:
    return interval._asdict() if interval else dict.fromkeys(Interval._fields)


def _weighted(log: Log, choices: Choices, values: Values) -> tuple[np.ndarray, WeightedSums]:
    logging = estimated_probabilities(log, choices) if log.probability is None else log.probability
    weights = cumulative_weights(log, choices.probability, logging)
    return weights[log.is_last], WeightedSums(log, weights, values)


def estimated_return(log: Log, target: Nest) -> float:
    """One number to rank policies by: FQE, with the doubly robust correction for the steps that have enough weight.

    Later steps rest on the model alone, which may promise anything far from the data. So as the shift grows large,
    their share of the estimate falls to the return of a poor logged episode. `target` has the policy's action for each
    row, or for a Discrete action `[rows, actions + 1]` probabilities.
    """
    choices = Choices.of(log, target)
    values = fitted_values(log, target, choices)
    estimate, steps = values.estimate, 0
    if choices is not None and len(log.lengths) >= LEAST_EPISODES:
        sums = _weighted(log, choices, values)[1]
        steps = int(np.append(sums.effective_episodes() >= LEAST_EPISODES, False).argmin())
        estimate = float(sums.estimates(steps=steps)["dr"])
    doubt = np.mean(log.time >= steps) * values.shift**2 / (values.shift**2 + LARGE_SHIFT**2)
    return estimate - float(doubt * max(estimate - np.quantile(log.returns, 0.05), 0))


def judge(log: Log, target: Nest, candidates: int = 1) -> dict[str, Any]:
    """The report of an off-policy evaluation. If this log picked the policy among `candidates`, it asks for more."""
    choices, logged = Choices.of(log, target), float(log.returns.mean())
    values = fitted_values(log, target, choices)
    margin = values.margin if values.shift < LARGE_SHIFT else np.inf
    estimates = {"fqe": Interval(values.estimate, values.estimate - margin, values.estimate + margin)}
    weights: dict[str, Any] = dict.fromkeys(("effective_episodes", "mean_weight", "max_weight", "probabilities"))
    difference, cause = None, "The actions are continuous, so there are no importance weights to check FQE's model."
    if choices is not None:
        last, sums = _weighted(log, choices, values)
        weighted, differences = _intervals(sums, candidates)
        estimates |= weighted
        difference, effective = differences["dr"], float(sums.effective_episodes()[-1])
        weights = {"effective_episodes": effective, "mean_weight": float(last.mean()), "max_weight": float(last.max())}
        weights["probabilities"] = "estimated" if log.probability is None else "logged"
        cause = (
            _lack_of_coverage(log, choices, last, effective)
            or _disagreement(estimates, differences | {"fqe": estimates["fqe"].minus(logged)})
            or _lack_of_evidence(difference, log)
        )
    verdict = UNKNOWN if cause or not difference else BETTER if difference.sign > 0 else WORSE
    return {
        "verdict": verdict,
        "cause": cause or None,
        "estimates": {name: _as_dict(estimates.get(name)) for name in NAMES},
        "logged": logged,
        "difference": _as_dict(difference),
        "episodes": len(log.lengths),
        "shift": values.shift,
    } | weights


def _lack_of_coverage(log: Log, choices: Choices, weights: np.ndarray, effective: float) -> str:
    """`weights` are the whole episodes'. Their mean is the share of the policy's episodes that the log can hold."""
    count, start = len(weights), "The log does not cover the policy:"
    if count < LEAST_EPISODES:
        return f"There are {count} episodes to judge by, and a verdict needs {LEAST_EPISODES}."
    if (share := np.add.reduceat(choices.never_logged, log.starts).clip(max=1).mean()) > _NEGLIGIBLE:
        return f"{start} in {share:.0%} of the episodes it would take an action that {NEVER_LOGGED}."
    if effective < LEAST_EPISODES:
        return (
            f"{start} its {count:,} episodes count as {effective:.1f} once they are weighted, and a verdict needs "
            f"{LEAST_EPISODES}. The policy is too far from the logging one for a log of this size."
        )
    if abs(weights.mean() - 1) > max(3 * weights.std() / np.sqrt(count), _NEGLIGIBLE):
        kind = "estimated" if log.probability is None else "logged"
        reasons = "it takes actions where the logging policy never did, or " * bool(weights.mean() < 1)
        reasons += f"the {kind} probabilities are wrong, or an observation was recorded after the action"
        return f"{start} the mean weight is {weights.mean():.3g} and should be 1, so {reasons}."
    return ""


def _disagreement(estimates: dict[str, Interval], differences: dict[str, Interval]) -> str:
    """FQE's interval leaves out its bias, so it counts only where it says the opposite."""
    deciding = estimates["dr"]
    for name, estimate in estimates.items():
        rounding = 1e-6 * abs(deciding.value)
        is_apart = name != "fqe" and (
            estimate.low > deciding.high + rounding or estimate.high < deciding.low - rounding
        )
        if is_apart or differences[name].sign * differences["dr"].sign < 0:
            values = f"{NAMES[name]} gives {estimate.value:.4g}, and {NAMES['dr']} {deciding.value:.4g}"
            return f"The estimators disagree: {values}."
    return ""


def _lack_of_evidence(difference: Interval, log: Log) -> str:
    if difference.sign and abs(difference.value) > 1e-5 * np.abs(log.returns).mean():  # less is float32's rounding
        return ""
    return f"The difference from the logged return may be anything from {difference.low:.3g} to {difference.high:.3g}."

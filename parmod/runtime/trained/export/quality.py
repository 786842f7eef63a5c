"""Measures what an export has lost against `predict`, and refuses one that has lost too much."""

import functools
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from parmod.graphs.agreement import Arrays
from parmod.modules.distributions import centre_and_radius
from parmod.runtime.trained.export.arena import Arena, Outcome
from parmod.runtime.trained.export.formats import Model, in_batches
from parmod.runtime.trained.export.players import ExportPlayer, RandomPlayer, Sample, Sampler
from parmod.runtime.trained.export.policy_graph import PolicyGraph
from parmod.runtime.trained.export.stored_steps import stored_samples
from parmod.runtime.trained.trained_job import Trained
from parmod.runtime.workers.limits import CONFIDENCE
from parmod.utils import nest
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.spaces import Space

logger = logging.getLogger(__name__)
_TOLERANCE = 0.01  # of a Box's range
_LEAST_AGREEMENT_IN_FLOAT, _LEAST_AGREEMENT_IN_INT8, _LEAST_RETURN_KEPT = 0.99, 0.9, 0.95
_FEW_STEPS, _CALIBRATION_STEPS, _MANY_STEPS = 5_000, 20_000, 100_000
_FEWEST_TO_CALIBRATE = 200


@dataclass(frozen=True)
class Quality:
    """`return_kept` is 0 for random actions and 1 for `predict`'s. It is None where those two cannot be told apart."""

    agreement: float | None = None
    outcome: Outcome | None = None
    return_kept: float | None = None

    def described(self) -> dict[str, Any]:
        found = {"agreement": self.agreement} | (_described(self.outcome) if self.outcome else {})
        return found | ({} if self.return_kept is None else {"return_kept": self.return_kept})


def _described(outcome: Outcome) -> dict[str, Any]:
    costs = {key: cost.described() for key, cost in outcome.costs.items()}
    optional = {"cut_episodes": outcome.cut_episodes, "constraints": costs}
    return {"mean_return": float(outcome.returns.mean())} | {name: value for name, value in optional.items() if value}


def agreement_of(spaces: list[Space], expected: Arrays, actual: Arrays) -> float:
    """The share of rows with the same choices, and with every part of a Box within a hundredth of its range."""
    agrees = np.ones(len(expected[0]), bool)
    for space, wanted, got in zip(spaces, expected, actual, strict=True):
        reach: Any = 0
        if space.kind == "box":  # without bounds, the range is that of these actions, and at least 2
            reach = np.maximum(2 * centre_and_radius(space)[1].reshape(space.shape), np.ptp(wanted, 0))
        distance = np.abs(got.astype(np.float64) - wanted)
        agrees &= (distance <= _TOLERANCE * reach).reshape(len(agrees), -1).all(1)
    return float(agrees.mean())


def _is_clearly_positive(differences: np.ndarray) -> bool:
    error = differences.std(ddof=1) / math.sqrt(len(differences)) if len(differences) > 1 else 0.0
    return bool(differences.mean() > CONFIDENCE * error)


class Yardstick:
    """What `predict` does on real observations, and earns where there is an env. `episodes` is 0 to play none."""

    def __init__(self, trained: Trained, graph: PolicyGraph, episodes: int | None, *, for_int8: bool) -> None:
        self._trained, self._graph = trained, graph
        self._arena: Arena | None = None
        self._predicted: Outcome | None = None
        self._calibration: Sample | None = None
        if episodes != 0 and (trained.resolved.has_env or trained.resolved.config.eval_env):
            try:
                self._play_predict(episodes, for_int8=for_int8)
            except Exception as error:  # an export needs no env, and a user's may fail in any way where it is made
                self._arena = None
                logger.warning("The export's return is not measured, as the env cannot be played here: %s", error)
        if not self._arena:
            self._source, self._sample, self._calibration = self._stored_samples()

    def _play_predict(self, episodes: int | None, *, for_int8: bool) -> None:
        self._arena = arena = Arena(self._trained)
        pilot, calibrator, sampler = (Sampler(self._trained, self._graph) for _ in range(3))
        length = 0.0 if episodes else arena.play(pilot, 2, "length").mean_length
        if for_int8:
            arena.play(calibrator, episodes or arena.episodes_for(_CALIBRATION_STEPS, length), "int8")
        steps = _MANY_STEPS if for_int8 or self._trained.resolved.config.constraints else _FEW_STEPS
        self._episodes = episodes or arena.episodes_for(steps, length)
        self._predicted = self._play(sampler)
        self._source, self._sample, self._calibration = "env", sampler.sample(), calibrator.sample()

    def _stored_samples(self) -> tuple[str, Sample | None, Sample | None]:
        try:
            return stored_samples(self._trained, self._graph)
        except ParmodError as error:
            logger.warning("The export's agreement is not measured, as the job's steps cannot be read: %s", error)
            return "", None, None

    def _play(self, player: Any) -> Outcome:
        assert self._arena
        return self._arena.play(player, self._episodes, "measuring")

    @functools.cached_property
    def _random(self) -> Outcome:
        return self._play(RandomPlayer(self._trained))

    def calibration(self) -> Arrays:
        """Other observations than those that measure."""
        rows = self._calibration.rows if self._calibration else 0
        if self._calibration is None or rows < _FEWEST_TO_CALIBRATE:
            advice = (
                "Raise --episodes." if self._arena else "Export where the job's env can be played or its data read."
            )
            raise UsageError(
                f"--int8 needs {_FEWEST_TO_CALIBRATE} real observations to calibrate on, not {rows}. {advice}"
            )
        return self._calibration.inputs

    def described(self) -> dict[str, Any]:
        found: dict[str, Any] = {"observations": self._sample.rows if self._sample else 0}
        found |= {"source": self._source} if self._sample else {}
        return found | ({"episodes": self._episodes} | _described(self._predicted) if self._predicted else {})

    def require_limits(self) -> None:
        """Of the policy itself. Where it cannot be played, only the job's own confirmation can vouch for it."""
        checkpoint = self._trained.checkpoint
        best, limits = checkpoint.manifest["best"], self._trained.resolved.config.constraints
        is_best = bool(best) and best["round"] == checkpoint.round
        advice = "Export the best checkpoint with --best" if best and not is_best else "Train for more steps"
        advice += ", or accept another limit with --set constraints.KEY=LIMIT or =none."
        if self._predicted:
            _require_limits("This checkpoint", self._predicted, advice)
        elif limits and not (
            is_best and _are_no_tighter(limits, checkpoint.manifest["settings"]["job"]["constraints"])
        ):
            raise UsageError(f"Without the env, nothing shows that this checkpoint keeps its constraints. {advice}")

    def measure(self, model: Model) -> Quality:
        agreement = self._agreement(model)
        outcome = self._play(ExportPlayer(self._trained, self._graph, model.run)) if self._arena else None
        if model.is_int8:
            return Quality(agreement, outcome, self._require_enough_in_int8(agreement or 0.0, outcome))
        if agreement is not None and agreement < _LEAST_AGREEMENT_IN_FLOAT:
            raise UsageError(
                f"The {model.title} form takes predict's action on only {agreement:.1%} of real observations, so it is "
                "another policy. Make the agent's greedy_action or greedy_step do what a greedy act does, choose "
                "another --format, or use pm.load and predict."
            )
        return Quality(agreement, outcome)

    def _agreement(self, model: Model) -> float | None:
        if not self._sample:
            return None
        spaces, outputs = nest.leaves(self._trained.spec.action), map(model.run, in_batches(self._sample.inputs))
        actions = [np.concatenate(parts) for parts in zip(*outputs, strict=True)]
        return agreement_of(spaces, self._sample.actions, actions[: len(spaces)])

    def _require_enough_in_int8(self, agreement: float, outcome: Outcome | None) -> float | None:
        """Returns any share of the return that is kept. Other actions may be as good, so that decides where it can."""
        advice = "Export without --int8, or train a policy with normalize_obs and wider layers."
        if outcome and self._predicted:
            _require_limits("In int8, the policy", outcome, advice)
            if _is_clearly_positive(self._predicted.returns - self._random.returns):
                exported, predicted, random = (one.returns.mean() for one in (outcome, self._predicted, self._random))
                kept = float((exported - random) / (predicted - random))
                if kept < _LEAST_RETURN_KEPT and (
                    agreement < _LEAST_AGREEMENT_IN_INT8
                    or _is_clearly_positive(self._predicted.returns - outcome.returns)
                ):
                    raise UsageError(
                        f"In int8, the policy's return is {exported:.4g}, where predict's is {predicted:.4g} and that "
                        f"of random actions {random:.4g}. It keeps {kept:.1%} of the gain, and must keep "
                        f"{_LEAST_RETURN_KEPT:.0%}. {advice}"
                    )
                return kept
        elif self._trained.resolved.config.constraints:
            raise UsageError(f"Without the env, nothing shows that the policy keeps its constraints in int8. {advice}")
        if agreement < _LEAST_AGREEMENT_IN_INT8:
            raise UsageError(
                f"In int8, the policy takes predict's action on {agreement:.1%} of real observations. With no return "
                f"to judge it by, that must be {_LEAST_AGREEMENT_IN_INT8:.0%}. {advice}"
            )
        return None


def _require_limits(subject: str, outcome: Outcome, advice: str) -> None:
    for key, cost in outcome.costs.items():
        if cost.is_broken(1) or not math.isfinite(cost.error):
            episodes = len(outcome.returns)
            raise UsageError(
                f"{subject} does not keep its constraint on {key}: {cost} in {episodes} episodes. {advice}"
            )


def _are_no_tighter(limits: dict[str, float], confirmed: dict[str, float]) -> bool:
    return all(limit >= confirmed[key] for key, limit in limits.items())

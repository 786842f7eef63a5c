"""A job's constraints: each step's costs, the probes that move the multipliers, and the test of a checkpoint."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from parmod.envs.episode_info import EpisodeInfo
from parmod.modules.base import Batch
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.multipliers import Controller, Spread
from parmod.runtime.workers.evaluation import MAX_ENVS, Evaluator
from parmod.runtime.workers.limits import CONFIDENCE, Cost, costs_in
from parmod.runtime.workers.replicas import Weights
from parmod.system import devices
from parmod.utils.errors import NonFiniteError, UsageError
from parmod.utils.penalty import COSTS, Penalty
from parmod.utils.seeding import derive_seed

_MOST_PROBED = 30  # episodes
_FEWEST_CONFIRMING, _MOST_CONFIRMING, _CONFIRMING_STEPS = 30, 1_000, 30_000
_RUNNING: dict[str, Any] = {
    "last": lambda so_far, value: np.where(np.isnan(value), so_far, value),
    "max": np.fmax,
    "min": np.fmin,
}


def step_costs(
    values: np.ndarray, ended: np.ndarray, reduction: str, limit: float, so_far: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The costs for `[time, envs]` values of an info, in which NaN stands for none.

    For a last, highest or lowest value they are its changes, so that they sum to it. `so_far` is that of each episode
    under way, and is returned for the next batch.
    """
    if reduction not in _RUNNING:
        return np.where(np.isnan(values), limit if reduction == "mean" else 0.0, values), so_far
    costs = np.zeros(values.shape)
    for time, value in enumerate(values):
        running = _RUNNING[reduction](so_far, value)
        costs[time] = np.nan_to_num(running) - np.nan_to_num(so_far)
        so_far = np.where(ended[time], np.nan, running)
    return costs, so_far


@dataclasses.dataclass
class _Constraint:
    so_far: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))  # it takes the batches' width
    step_spread: Spread = dataclasses.field(default_factory=Spread)
    controller: Controller = dataclasses.field(default_factory=Controller)


class Constraints:
    """Exploration changes a policy's costs, so the multipliers follow greedy episodes, which are called probes."""

    def __init__(self, resolved: ResolvedJob) -> None:
        self._resolved, self._config, self._limits = resolved, resolved.config, resolved.config.constraints
        self._parts = {key: _Constraint() for key in self._limits}
        self._reward_spread = Spread()
        self._next_probe = getattr(resolved.modules[resolved.acting_scope].config, "warmup_steps", 0)
        self._steps_per_episode = math.inf  # in the last probe
        self._prober: Evaluator | None = None
        self._confirmer: Evaluator | None = None

    def with_costs(self, batch: Batch, env_steps: int) -> Batch:
        """The workers' batch, with costs in place of the infos' values."""
        ended, columns = batch["terminated"] | batch["truncated"], []
        self._reward_spread.add(batch["reward"])
        for (key, part), values in zip(self._parts.items(), np.moveaxis(batch[COSTS], -1, 0), strict=True):
            self._require_finite(key, values[~np.isnan(values)], env_steps)
            if part.so_far.shape != ended.shape[1:]:
                part.so_far = np.full(ended.shape[1], np.nan)
            costs, part.so_far = step_costs(values, ended, self._config.log_info[key], self._limits[key], part.so_far)
            part.step_spread.add(costs)
            columns.append(costs)
        return batch | {COSTS: np.stack(columns, -1).astype(np.float32)}

    def _require_finite(self, key: str, values: Any, env_steps: int) -> None:
        if not np.isfinite(values).all():
            raise NonFiniteError(f"{self._resolved.env_name} gave an infinite {key!r} near step {env_steps}.")

    @property
    def penalty(self) -> Penalty:
        reward_scale = self._reward_spread.scale or 1.0
        multipliers = (
            part.controller.multiplier * reward_scale / (part.step_spread.scale or 1.0) for part in self._parts.values()
        )
        return Penalty(tuple(multipliers), tuple(map(self._allowance, self._parts)))

    def _allowance(self, key: str) -> float:
        """Only a step above the policy's own mean raises it. With a lower allowance, to end an episode would pay."""
        if self._config.log_info[key] != "mean":
            return 0.0
        return max(self._limits[key], float(np.mean(self._parts[key].controller.recent or -math.inf)))

    def is_probe_due(self, env_steps: int) -> bool:
        return env_steps >= self._next_probe

    def probe(self, weights: Weights, env_steps: int, statistics: list) -> dict[str, float]:
        """Plays the training env, so that an evaluation env stays held out. Returns the metrics."""
        config = self._config
        assert config.probe_every
        interval = max(config.probe_every, config.steps_per_round)
        count = int(np.clip(interval * config.probe_share / self._steps_per_episode, 1, _MOST_PROBED))
        count -= count % MAX_ENVS * (count > MAX_ENVS)  # or some envs would step for nothing
        self._prober = self._prober or Evaluator(dataclasses.replace(self._resolved, eval_env=None), count, "probe")
        played, metrics = self._play(self._prober, count, weights, env_steps, statistics), {}
        self._steps_per_episode = self._prober.steps_taken / count
        self._next_probe = env_steps + max(config.probe_every, int(self._prober.steps_taken / config.probe_share))
        gain = self._prober.modules[self._resolved.acting_scope].penalty_gain
        for key, part in self._parts.items():
            if costs := [cost for cost in played["info"][key] if cost is not None]:
                self._require_finite(key, costs, env_steps)
                part.controller.update(costs, self._limits[key], self._confirming_episodes()[1], gain)
                metrics[f"cost/{key}"] = played["mean_info"][key]
        return metrics

    def _play(
        self, evaluator: Evaluator, count: int, weights: Weights, env_steps: int, statistics: list, played: int = 0
    ) -> dict[str, Any]:
        """New episodes at each call, so that no lucky ones are met again."""
        evaluator.episodes, seed = count, derive_seed(self._config.seed, env_steps, played)
        with devices.on(devices.CPU):
            scores = evaluator.play(weights, env_steps, statistics, seed=seed)
        if "cut_episodes" in scores:
            raise UsageError("constraints are on whole episodes, and this env's do not end. Give it a TimeLimit.")
        return scores

    def note_episodes(self, infos: Iterable[EpisodeInfo]) -> None:
        """Training explores, so its episodes show how bad a rare one can be."""
        for info in infos:
            for key, part in self._parts.items():
                if (cost := info.get(key)) is not None:
                    part.controller.highest = max(part.controller.highest, cost)

    def _confirming_episodes(self) -> tuple[int, int]:
        """How many a confirmation plays first, and at most."""
        rare = max(part.controller.episodes_to_meet_the_worst(self._limits[key]) for key, part in self._parts.items())
        fewest = int(np.clip(rare, _FEWEST_CONFIRMING, _MOST_CONFIRMING))
        affordable = int(np.clip(_CONFIRMING_STEPS / self._steps_per_episode, fewest, _MOST_CONFIRMING))
        most = self._config.confirm_episodes or affordable
        return min(fewest, most), most

    def confirm(
        self, evaluated: Mapping[str, list], given: Set[str], weights: Weights, env_steps: int, statistics: list
    ) -> tuple[bool, dict[str, Cost]]:
        """Whether the policy keeps every limit, and its costs. The last three arguments are the policy's.

        `evaluated` has the values of the evaluation's episodes, and `given` the keys that its env is known to give.
        A few episodes would pass whichever checkpoint was lucky in them. So unless they show a limit to be broken, new
        ones decide. The first of these must be clearer by a standard error, and must not all be alike.
        """
        costs, (fewest, most) = costs_in(evaluated, self._limits, given), self._confirming_episodes()
        info, played = {key: list[Any]() for key in self._limits}, 0
        for count in sorted({fewest, most}):
            if any(cost.is_broken() for cost in costs.values()):
                return False, costs
            self._confirmer = self._confirmer or Evaluator(self._resolved, count, "confirmation")
            new = self._play(self._confirmer, count - played, weights, env_steps, statistics, played)["info"]
            info, played = {key: values + new[key] for key, values in info.items()}, count
            costs = costs_in(info, self._limits, given := given | self._confirmer.keys_seen)
            if all(cost.is_kept(CONFIDENCE + 1) and cost.has_varied for cost in costs.values()):
                break
        return all(cost.is_kept() for cost in costs.values()), costs

    def get_state(self) -> dict[str, Any]:
        return {
            "parts": {key: dataclasses.asdict(part) for key, part in self._parts.items()},
            "reward_spread": dataclasses.asdict(self._reward_spread),
            "next_probe": self._next_probe,
            "steps_per_episode": self._steps_per_episode,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._parts = {
            key: _Constraint(part["so_far"], Spread(**part["step_spread"]), Controller(**part["controller"]))
            for key, part in state["parts"].items()
        }
        self._reward_spread = Spread(**state["reward_spread"])
        self._next_probe, self._steps_per_episode = state["next_probe"], state["steps_per_episode"]

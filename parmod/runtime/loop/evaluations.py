"""A job's evaluations: episodes in its env, and losses on the episodes that its dataset holds out."""

from collections.abc import Set

from parmod.runtime.config.job_config import EVAL_COST, EVAL_LIMIT, KEEPS_LIMITS
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop import scores
from parmod.runtime.loop.collectors import Collector
from parmod.runtime.loop.constraints import Constraints
from parmod.runtime.workers.evaluation import Evaluator
from parmod.runtime.workers.replicas import Weights
from parmod.system import devices


class Evaluations:
    """Runs a job's evaluations, which change nothing that training depends on."""

    def __init__(self, resolved: ResolvedJob, collector: Collector, constraints: Constraints | None) -> None:
        self._resolved, self._collector, self._constraints = resolved, collector, constraints
        self._evaluator: Evaluator | None = None

    @property
    def keys_seen(self) -> set[str]:
        return self._evaluator.keys_seen if self._evaluator else set()

    def run(self, weights: Weights, env_steps: int, keys_seen: Set[str]) -> tuple[dict[str, float], str]:
        """The metrics, and a line that shows the main ones. `keys_seen` are those of log_info that training has met."""
        with devices.on(devices.CPU):
            metrics, shown = self._play(weights, env_steps, keys_seen) if self._resolved.has_env else ({}, [])
            held_out = self._collector.held_out_scores(weights, env_steps)
        return metrics | held_out, ", ".join([*shown, *(f"{name} {value:.4g}" for name, value in held_out.items())])

    def _play(self, weights: Weights, env_steps: int, keys_seen: Set[str]) -> tuple[dict[str, float], list[str]]:
        config = self._resolved.config
        self._evaluator = self._evaluator or Evaluator(self._resolved, config.eval_episodes, "evaluation")
        policy = weights, env_steps, self._collector.env_statistics()
        played = self._evaluator.play(*policy)
        policy_returns = played.get("policy_returns", {})
        by_policy = policy_returns if len(policy_returns) > 1 or config.eval_policies else {}
        metrics, others = scores.evaluation_metrics(played), by_policy | played["mean_info"]
        shown = {key: f"{key} {value:.4g}" for key, value in others.items()}
        if self._constraints:
            given = self.keys_seen if self._resolved.eval_env else self.keys_seen | keys_seen
            keeps_limits, costs = self._constraints.confirm(played["info"], given, *policy)
            metrics[KEEPS_LIMITS] = float(keeps_limits)
            metrics |= {EVAL_LIMIT + key: cost.limit for key, cost in costs.items()}
            metrics |= {EVAL_COST + key: cost.mean for key, cost in costs.items()}
            for key, cost in costs.items():
                verdict = "confirmed" if keeps_limits else "within it" if cost.is_kept() else "NOT confirmed"
                shown[key] = f"{key} {cost} ({verdict})"
        return metrics, [f"{played['mean_return']:.1f} ± {played['std_return']:.1f}", *shown.values()]

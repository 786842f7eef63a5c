"""A job's evaluations: episodes in its env, and losses on the episodes that its dataset holds out."""

import logging
from collections import defaultdict

from parmod.runtime.config.job_config import HELD_OUT_LOSS
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop import scores
from parmod.runtime.loop.collectors import Collector, DatasetCollector
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers.evaluation import Evaluator
from parmod.runtime.workers.imitation import Imitation
from parmod.runtime.workers.replicas import Weights
from parmod.system import devices

logger = logging.getLogger(__name__)


class Evaluations:
    """Runs a job's evaluations, which change nothing that training depends on."""

    def __init__(self, resolved: ResolvedJob, hosts: HostGroup, collector: Collector) -> None:
        self._resolved, self._hosts, self._collector = resolved, hosts, collector
        self._evaluator: Evaluator | None = None
        self._imitation: Imitation | None = None
        self._has_warned = False

    @property
    def keys_seen(self) -> set[str]:
        return self._evaluator.keys_seen if self._evaluator else set()

    def run(self, weights: Weights, env_steps: int) -> tuple[dict[str, float], str]:
        """The metrics, and a line that shows the main ones."""
        with devices.on(devices.CPU):
            metrics, shown = self._play(weights, env_steps) if self._resolved.has_env else ({}, [])
            if isinstance(self._collector, DatasetCollector):
                held_out = self._held_out(self._collector, weights, env_steps)
                metrics, shown = (
                    metrics | held_out,
                    [*shown, *(f"{name} {value:.4g}" for name, value in held_out.items())],
                )
        return metrics, ", ".join(shown)

    def _play(self, weights: Weights, env_steps: int) -> tuple[dict[str, float], list[str]]:
        config = self._resolved.config
        self._evaluator = self._evaluator or Evaluator(self._resolved, config.eval_episodes, "evaluation")
        played = self._evaluator.play(weights, env_steps, self._collector.env_statistics())
        policy_returns = played.get("policy_returns", {})
        by_policy = policy_returns if len(policy_returns) > 1 or config.eval_policies else {}
        others = [f"{key} {value:.4g}" for key, value in [*by_policy.items(), *played["mean_info"].items()]]
        return scores.evaluation_metrics(played), [f"{played['mean_return']:.1f} ± {played['std_return']:.1f}", *others]

    def _held_out(self, collector: DatasetCollector, weights: Weights, env_steps: int) -> dict[str, float]:
        lead, sums, count = self._resolved.acting_scope, defaultdict[str, float](float), 0
        for batch in collector.held_out_batches(weights):
            if not count and self._hosts.call_learner(lead, "acts"):
                self._imitation = self._imitation or Imitation(self._resolved)
                self._imitation.begin(weights, env_steps)
            means = self._imitation.scores(batch) if self._imitation else {}
            for scope, losses in self._hosts.call_learners("held_out_losses", batch).items():
                means |= {f"{scope}/heldout_{name}": value for name, value in losses.items()}
            for name, value in means.items():
                sums[name] += value * len(batch["reward"])
            count += len(batch["reward"])
        if HELD_OUT_LOSS not in sums and f"{lead}/heldout_loss" in sums:
            sums[HELD_OUT_LOSS] = sums.pop(f"{lead}/heldout_loss")
        if count and HELD_OUT_LOSS not in sums and not self._has_warned:
            self._has_warned = True
            logger.warning(
                '%s does not act, so it has no %s until its held_out_losses(batch) returns a "loss".',
                lead,
                HELD_OUT_LOSS,
            )
        return {name: total / count for name, total in sums.items()}

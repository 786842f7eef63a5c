"""Scores a job's modules on the episodes that its dataset holds out."""

import logging
from collections import Counter

import numpy as np

from parmod.datasets.dataset import Dataset
from parmod.modules.base import Batch
from parmod.runtime.config.job_config import HELD_OUT_LOSS, HELD_OUT_RETURN
from parmod.runtime.config.offline import can_estimate_return
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers.held_out_return import HeldOutReturn
from parmod.runtime.workers.imitation import Imitation
from parmod.runtime.workers.recorded_streams import RecordedStreams
from parmod.runtime.workers.replicas import Weights

logger = logging.getLogger(__name__)
_SCORED_STEPS = 20_000


class HeldOut:
    """Each evaluation scores the same steps. The job's own scores are over the steps of all its policies."""

    def __init__(
        self, resolved: ResolvedJob, hosts: HostGroup, streams: RecordedStreams, dataset: Dataset, episodes: np.ndarray
    ) -> None:
        self._resolved, self._hosts, self._streams = resolved, hosts, streams
        self._dataset, self._episodes = dataset, episodes
        self._shares = [share for share in streams.shares(dataset, episodes) if share.scopes] if len(episodes) else []
        self._return: HeldOutReturn | None = None
        self._imitations: dict[str, Imitation] | None = None
        self._has_warned = False

    def scores(self, weights: Weights, env_steps: int) -> dict[str, float]:
        if not self._shares:
            return {}
        resolved, lead = self._resolved, self._resolved.acting_scope
        if self._imitations is None:
            scopes = resolved.team.scopes if resolved.team else [lead] * self._hosts.call_learner(lead, "acts")
            self._imitations = {scope: Imitation(resolved, scope) for scope in scopes}
            if scopes and (can_estimate_return(resolved.spec) or resolved.config.best_by == HELD_OUT_RETURN):
                self._return = HeldOutReturn(resolved, self._imitations[lead].replicas, self._dataset, self._episodes)
        for imitation in self._imitations.values():
            imitation.begin(weights, env_steps)
        self._streams.load(weights, 0)
        sums, counts = dict[str, float](), Counter[str]()
        for share in self._shares:
            for recorded in share.lanes(1).batches(_SCORED_STEPS):
                batch, _, previous = self._streams.prepared(share, recorded)
                for scope in share.scopes:
                    for name, value in self._scores_of(scope, batch, previous).items():
                        sums[name] = sums.get(name, 0.0) + value * len(batch["reward"])
                        counts[name] += len(batch["reward"])
        means = {name: total / counts[name] for name, total in sums.items()}
        if HELD_OUT_LOSS not in means and f"{lead}/heldout_loss" in means:
            means[HELD_OUT_LOSS] = means.pop(f"{lead}/heldout_loss")
        if HELD_OUT_LOSS not in means and not self._has_warned:
            self._has_warned = True
            logger.warning(
                '%s does not act, so it has no %s until its held_out_losses(batch) returns a "loss".',
                lead,
                HELD_OUT_LOSS,
            )
        return ({HELD_OUT_RETURN: self._return.estimate(weights, env_steps)} if self._return else {}) | means

    def _scores_of(self, scope: str, batch: Batch, previous: Batch | None) -> dict[str, float]:
        imitations = self._imitations or {}
        scores = imitations[scope].scores(batch) if scope in imitations else {}
        if len(imitations) > 1:
            scores |= {f"{scope}/{name}": value for name, value in scores.items()}
        losses = self._hosts.call_learner(scope, "held_out_losses", batch, previous)
        return scores | {f"{scope}/heldout_{name}": value for name, value in losses.items()}

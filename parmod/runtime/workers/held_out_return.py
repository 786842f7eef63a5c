"""Estimates an agent's return from the episodes that its dataset holds out."""

import dataclasses

import numpy as np

from parmod.datasets.dataset import Dataset
from parmod.ope.log import Choices, Log, chunks, rows_of_episodes
from parmod.ope.propensities import estimated_probabilities
from parmod.ope.verdict import LEAST_EPISODES, estimated_return
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.logged_actions import greedy_actions
from parmod.runtime.workers.replicas import Replicas, Weights
from parmod.utils import nest

_MOST_STEPS, _MOST_BYTES = 100_000, 200 << 20


class HeldOutReturn:
    """Each evaluation takes the same episodes."""

    def __init__(self, resolved: ResolvedJob, replicas: Replicas, dataset: Dataset, episodes: np.ndarray) -> None:
        self._resolved, self._replicas = resolved, replicas
        most = min(_MOST_STEPS, _MOST_BYTES // sum(part.nbytes for part in nest.leaves(resolved.spec.zero_obs())))
        episodes = np.sort(episodes[: max(np.searchsorted(dataset.lengths[episodes].cumsum(), most), 1)])
        rows = rows_of_episodes(dataset.ends - dataset.lengths, dataset.lengths, episodes)
        steps = nest.concatenate([dataset.take(chunk) for chunk in chunks(rows)])
        probability = None if dataset.probabilities is None else dataset.probabilities[rows]
        columns = steps["obs"], steps["action"], steps["reward"], probability, steps.get("mask")
        self._log = log = Log(resolved.spec, dataset.lengths[episodes], *columns)
        if probability is None and len(episodes) >= LEAST_EPISODES and (choices := Choices.of(log, log.action)):
            self._log = dataclasses.replace(log, probability=estimated_probabilities(log, choices))

    def estimate(self, weights: Weights, env_steps: int) -> float:
        return estimated_return(
            self._log, greedy_actions(self._resolved, self._replicas, weights, env_steps, self._log)
        )

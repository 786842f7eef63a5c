"""Gives each round a batch from a dataset, whose episodes are shuffled anew for each pass."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from parmod.datasets.dataset import Lanes
from parmod.modules.base import Batch
from parmod.runtime.checkpoints.metrics import Averages
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop import recorded
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers.replicas import Replicas, Weights
from parmod.runtime.workers.worker import Rollout
from parmod.utils import nest
from parmod.utils.context import job_context
from parmod.utils.seeding import GlobalStream, derive_seed

logger = logging.getLogger(__name__)
_SCORED_STEPS = 20_000


class DatasetCollector:
    """It has no workers. Its state is how far it has read."""

    inexact_notice = None

    def __init__(self, resolved: ResolvedJob, hosts: HostGroup) -> None:
        self._resolved, self._hosts = resolved, hosts
        hosts.start(None, 0)
        self.dataset = recorded.open_dataset(resolved, str(resolved.config.dataset))
        self._trained_on, self._held_out = self._split()
        self._cursor = 0  # in rows of all passes
        self._pass = -1, Lanes(self.dataset, self._trained_on, resolved.spec.num_envs)
        self._stream = GlobalStream(0)
        self._annotators: Replicas | None = None

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for every seed, so that the scores of runs compare."""
        count, share = len(self.dataset.ends), self._resolved.config.held_out_share(has_env=self._resolved.has_env)
        held = min(max(round(share * count), 1), count - 1) if share else 0
        if share and not held:
            logger.warning("%s is one episode, so none is held out, and nothing is scored.", self.dataset.name)
        order = np.random.default_rng(0).permutation(count)
        return np.sort(order[held:]), order[:held]

    def prepare(self, manifest: Mapping[str, Any] | None) -> None:
        """Fill the modules' buffers. It comes before any weights are loaded, so that every start fills them alike."""
        dataset, hosts, lanes = self.dataset, self._hosts, self._pass[1]
        if manifest:
            recorded.require_unchanged(dataset, manifest)
        counts = (
            f"episodes {len(dataset.ends):,}, of which held out {len(self._held_out):,}; steps {dataset.ends[-1]:,}"
        )
        logger.info("%s: %s; mean return %.4g.", dataset.name, counts, dataset.returns.mean())
        annotators = [scope for scope, answer in hosts.call_learners("annotates").items() if answer]
        if annotators:
            self._annotators = Replicas(self._resolved, self._stream)
            self._load(hosts.call_learners("weights"), 0)
        have_buffers = hosts.call_learners("begin_dataset", lanes.length * self._resolved.spec.num_envs)
        recorded.fill(hosts, [scope for scope, answer in have_buffers.items() if answer], lanes, self._as_batch)
        if any(hosts.call_learners("end_dataset").values()) and annotators:
            logger.warning(
                "Replay buffers get a dataset once, before training, so they keep what %s annotates before it learns.",
                " and ".join(annotators),
            )

    def _load(self, weights: Weights, rounds: int) -> None:
        if self._annotators:
            self._annotators.load(weights)
            self._annotators.seed(self._resolved.config.seed, "annotating", rounds)
            self._stream.seed(derive_seed(self._resolved.config.seed, "annotating", rounds))

    def _as_batch(self, batch: Batch) -> Batch:
        config = self._resolved.config
        if not (config.episode_columns or "first" in config.info_keys):
            batch = {name: own for name, own in batch.items() if name != "first"}
        if not self._annotators:
            return batch
        with self._stream, job_context(self._resolved.jobdir):
            return self._annotators.annotate(batch)

    def next_rollout(self, weights: Weights, rounds: int, env_steps: int) -> Rollout:
        config, parts, episodes = self._resolved.config, [], list[tuple]()
        end = self._cursor + config.rollout_steps
        while self._cursor < end:
            number, row = divmod(self._cursor, self._pass[1].length)
            if number != self._pass[0]:
                order = np.random.default_rng(derive_seed(config.seed, "dataset", number)).permutation(self._trained_on)
                self._pass = number, Lanes(self.dataset, order, self._resolved.spec.num_envs)
            batch, ended = self._pass[1].batch(row, row + end - self._cursor)
            parts.append(batch)
            episodes += [(*fields, None, None, {}) for fields in ended]
            self._cursor += len(batch["reward"])
        self._load(weights, rounds + 1)
        return Rollout(self._as_batch(nest.concatenate(parts)), episodes, rounds)

    def held_out_batches(self, weights: Weights) -> Iterator[Batch]:
        """`[time, 1, ...]`, and always the same steps."""
        self._load(weights, 0)
        for batch, _ in Lanes(self.dataset, self._held_out, 1).batches(_SCORED_STEPS) if len(self._held_out) else ():
            yield {"first": batch["first"]} | self._as_batch(batch)

    def finish_round(self, averages: Averages) -> None:
        pass

    def env_statistics(self) -> list:
        return []

    def set_env_statistics(self, statistics: list) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {"cursor": self._cursor}

    def set_state(self, state: dict[str, Any]) -> list[str]:
        self._cursor = state["cursor"]
        return []

    def close(self) -> None:
        self.dataset.close()

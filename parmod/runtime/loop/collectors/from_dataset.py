"""Gives each round a batch from a dataset, whose episodes are shuffled anew for each pass."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from parmod.datasets.dataset import Dataset, Lanes
from parmod.envs.group import COLUMNS
from parmod.modules.base import Batch
from parmod.runtime.checkpoints.metrics import Averages
from parmod.runtime.config.offline import source_for
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop import job_datasets
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers.replicas import Replicas, Weights
from parmod.runtime.workers.worker import Rollout
from parmod.utils import archive, nest
from parmod.utils.context import job_context
from parmod.utils.errors import UsageError
from parmod.utils.seeding import GlobalStream, derive_seed

logger = logging.getLogger(__name__)
_SCORED_STEPS, _PROBED_ROWS = 20_000, 64


class DatasetCollector:
    """Reads batches in the driver. Its only state is its position in the dataset."""

    inexact_notice = None
    dataset: Dataset  # from `prepare` on

    def __init__(self, resolved: ResolvedJob, hosts: HostGroup) -> None:
        self._resolved, self._hosts = resolved, hosts
        hosts.start(None, 0)
        self._opened = contextlib.ExitStack()
        self._cursor = 0  # in rows of all passes
        self._stream = GlobalStream(0)
        self._annotators: Replicas | None = None
        self._has_warned = False
        # Some steps, the scopes that annotate them, and digests of the columns that the buffers got.
        self._probe: tuple[Batch, str, dict[str, str]] | None = None

    def _open(self) -> Dataset:
        """An old job keeps reading its file by the rules that it began with."""
        resolved, config = self._resolved, self._resolved.config
        source = source_for(str(config.dataset), resolved.spec, config, is_strict=resolved.is_strict)
        return Dataset(source, resolved.spec, config.info_keys)

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        """The training and the held-out episodes. They are the same for every seed, so that scores compare."""
        count, share = len(self.dataset.ends), self._resolved.config.held_out_share(has_env=self._resolved.has_env)
        held = min(max(round(share * count), 1), count - 1) if share else 0
        if share and not held and self._resolved.is_strict and self._resolved.config.holdout:
            raise UsageError(f"{self.dataset.name} is one episode, so none can be held out. Set holdout to 0.")
        if share and not held:
            logger.warning("%s is one episode, so none is held out, and nothing is scored.", self.dataset.name)
        order = np.random.default_rng(0).permutation(count)
        return np.sort(order[held:]), order[:held]

    def prepare(self, manifest: Mapping[str, Any] | None) -> None:
        """Fill the modules' buffers. It comes before any weights are loaded, so that every start fills them alike."""
        dataset = self.dataset = self._opened.enter_context(contextlib.closing(self._open()))
        if manifest:
            job_datasets.require_unchanged(dataset, manifest)
        self._trained_on, self._held_out = self._split()
        hosts, lanes = self._hosts, Lanes(dataset, self._trained_on, self._resolved.spec.num_envs)
        self._pass = -1, lanes
        counts = (
            f"episodes {len(dataset.ends):,}, of which held out {len(self._held_out):,}; steps {dataset.ends[-1]:,}"
        )
        logger.info("%s: %s; mean return %.4g.", dataset.name, counts, dataset.returns.mean())
        annotators = [scope for scope, answer in hosts.call_learners("annotates").items() if answer]
        if annotators:
            self._annotators = Replicas(self._resolved, self._stream)
            self._load(weights := hosts.call_learners("weights"), 0)
        have_buffers = hosts.call_learners("begin_dataset", lanes.length * self._resolved.spec.num_envs)
        job_datasets.fill(hosts, [scope for scope, answer in have_buffers.items() if answer], lanes, self._annotated)
        if any(hosts.call_learners("end_dataset").values()) and annotators:
            steps = lanes.batch(0, _PROBED_ROWS)[0]
            self._probe = steps, " and ".join(annotators), self._annotations_of(steps, weights)

    def _annotations_of(self, steps: Batch, weights: Weights) -> dict[str, str]:
        self._load(weights, 0)
        return {name: archive.digest(column) for name, column in self._annotated(steps).items()}

    def _require_lasting_annotations(self, weights: Weights, rounds: int) -> None:
        """Checks at powers of two that the annotations are still those which the buffers got before training."""
        if self._probe is None or rounds.bit_count() != 1:
            return
        steps, annotators, stored = self._probe
        now, modules = self._annotations_of(steps, weights), self._resolved.modules.values()
        if not (changed := {name for name in now if now[name] != stored.get(name)}):
            return
        replayed = {*COLUMNS, *(name for module in modules for name in getattr(module.factory, "replayed_columns", ()))}
        column = min(changed & replayed or changed)
        text = f"The {column} that {annotators} annotates changes as it learns, but replay buffers get a dataset once"
        if self._resolved.is_strict and column in replayed:
            raise UsageError(f"{text}, before training. Put it in the dataset, or compute it in the update.")
        if not self._has_warned:
            logger.warning("%s: any that stores it keeps the values from before training.", text)
        self._has_warned = True

    def _load(self, weights: Weights, rounds: int) -> None:
        if self._annotators:
            self._annotators.load(weights)
            self._annotators.seed(self._resolved.config.seed, "annotating", rounds)
            self._stream.seed(derive_seed(self._resolved.config.seed, "annotating", rounds))

    def _annotated(self, batch: Batch) -> Batch:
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
        self._require_lasting_annotations(weights, rounds)
        self._load(weights, rounds + 1)
        return Rollout(self._annotated(nest.concatenate(parts)), episodes, rounds)

    def held_out_batches(self, weights: Weights) -> Iterator[Batch]:
        """`[time, 1, ...]`, and always the same steps."""
        self._load(weights, 0)
        if len(self._held_out):
            for batch, _ in Lanes(self.dataset, self._held_out, 1).batches(_SCORED_STEPS):
                yield self._annotated(batch)

    def finish_round(self, averages: Averages) -> None:
        pass

    def env_statistics(self) -> list:
        return []

    def set_env_statistics(self, statistics: list) -> None:
        pass

    def succeed(self, state: dict[str, Any]) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {"cursor": self._cursor}

    def set_state(self, state: dict[str, Any]) -> list[str]:
        self._cursor = state["cursor"]
        return []

    def close(self) -> None:
        self._opened.close()

"""Gives each module a batch of its share of a dataset in each round."""

import contextlib
import logging
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from parmod.datasets.dataset import split_episodes
from parmod.envs.group import COLUMNS
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop import job_datasets, scores
from parmod.runtime.loop.collectors.base import Collector
from parmod.runtime.loop.held_out import HeldOut
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers.recorded_streams import RecordedStreams
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.worker import Rollout
from parmod.utils import archive
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_PROBED_ROWS, _PROBED_EPISODES = 64, 4


class DatasetCollector(Collector):
    """Reads batches in the driver. Its only state is how many rows each lane has given."""

    def __init__(self, resolved: ResolvedJob, hosts: HostGroup) -> None:
        self._resolved, self._hosts = resolved, hosts
        hosts.start(None, 0)
        self._opened = contextlib.ExitStack()
        self._cursor = 0
        self._has_warned = False

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        share = self._resolved.config.held_out_share(has_env=self._resolved.has_env)
        trained_on, held_out = split_episodes(len(self.dataset.ends), share)
        if share and not len(held_out) and self._resolved.is_strict and self._resolved.config.holdout:
            raise UsageError(f"{self.dataset.name} is one episode, so none can be held out. Set holdout to 0.")
        if share and not len(held_out):
            logger.warning("%s is one episode, so none is held out, and nothing is scored.", self.dataset.name)
        return trained_on, held_out

    def prepare(self, manifest: Mapping[str, Any] | None) -> None:
        """Fill the modules' buffers. It comes before any weights are loaded, so that every start fills them alike."""
        resolved, hosts = self._resolved, self._hosts
        # An old job keeps reading its file by the rules that it began with.
        dataset = job_datasets.open_dataset(resolved, str(resolved.config.dataset), is_strict=resolved.is_strict)
        self.dataset = self._opened.enter_context(contextlib.closing(dataset))
        if manifest:
            job_datasets.require_unchanged(dataset, manifest)
        trained_on, held_out = self._split()
        self.seen = [] if resolved.team else [job_datasets.seen_in(dataset, held_out)]
        counts = f"episodes {len(dataset.ends):,}, of which held out {len(held_out):,}; steps {dataset.count:,}"
        logger.info("%s: %s; mean return %.4g.", dataset.name, counts, dataset.returns.mean())
        if resolved.spec._table:
            logger.info("%s: %s.", dataset.name, resolved.spec._table.described())
        self._annotators = [scope for scope, answer in hosts.call_learners("annotates").items() if answer]
        streams = RecordedStreams(resolved, list(resolved.modules), self._annotators)
        self._streams = self._opened.enter_context(contextlib.closing(streams))
        streams.load(weights := hosts.call_learners("weights"), 0)
        self._shares = streams.shares(dataset, trained_on)
        if idle := set(resolved.modules).difference(*(share.scopes for share in self._shares)):
            raise UsageError(f"{dataset.name} has no steps for {min(idle)} to learn from.")
        self._passes = [share.passes(resolved.config.seed) for share in self._shares]
        for share in self._shares:
            rows = share.lanes().length * share.width
            scopes = [scope for scope in share.scopes if hosts.call_learner(scope, "begin_dataset", rows)]
            job_datasets.fill(hosts, streams, share._replace(scopes=scopes))
        self._has_buffers = any(hosts.call_learners("end_dataset").values())
        self._held_out = HeldOut(resolved, hosts, streams, dataset, held_out)
        self._first_digests = self._digests(weights)

    def _digests(self, weights: Weights) -> dict[tuple[str, str], str]:
        """Of some columns that modules get only once: by the module that they are shared out to, or "" if annotated."""
        self._streams.load(weights, 0)
        found = list(self._streams.rows(self.dataset, self._shares[0].episodes[:_PROBED_EPISODES]))
        if self._annotators and self._has_buffers:
            batches = [self._streams.prepared(share, share.lanes().batch(0, _PROBED_ROWS)) for share in self._shares]
            found += [("", recorded.batch) for recorded in batches]
        digests: dict[tuple[str, str], str] = {}
        for scope, columns in found:
            digests |= {
                (scope, name): digests.get((scope, name), "") + archive.digest(column)
                for name, column in columns.items()
            }
        return digests

    def _require_lasting_steps(self, weights: Weights) -> None:
        """Checks that the modules would still get the steps which they got before training."""
        now, first, modules = self._digests(weights), self._first_digests, self._resolved.modules.values()
        changed = {key for key in now.keys() | first.keys() if now.get(key) != first.get(key)}
        if scope := max((scope for scope, _ in changed), default=""):
            raise UsageError(
                f"The steps that {scope} is given change as the job learns or loads weights, but a dataset is shared "
                "out once, before both. Let the caller choose by a fixed rule, and annotate with fixed values."
            )
        if not (names := {name for _, name in changed}):
            return
        replayed = {*COLUMNS, *(name for module in modules for name in getattr(module.factory, "replayed_columns", ()))}
        column, annotators = min(names & replayed or names), " and ".join(self._annotators)
        text = f"The {column} that {annotators} annotates changes as it learns, but replay buffers get a dataset once"
        if self._resolved.is_strict and column in replayed:
            raise UsageError(f"{text}, before training. Put it in the dataset, or compute it in the update.")
        if not self._has_warned:
            logger.warning("%s: any that stores it keeps the values from before training.", text)
        self._has_warned = True

    def next_rollout(self, weights: Weights, rounds: int, env_steps: int) -> Rollout:
        if rounds.bit_count() == 1:  # at powers of two
            self._require_lasting_steps(weights)
        self._streams.load(weights, rounds + 1)
        length, by_scope, batches = self._resolved.config.rollout_steps, dict[str, Any](), []
        for share, passes in zip(self._shares, self._passes, strict=True):
            batches.append(recorded := self._streams.prepared(share, passes.batch(length)))
            by_scope |= dict.fromkeys(share.scopes, recorded)
        self._cursor += length
        return Rollout(batches[0].batch, [], rounds, by_scope)  # a dataset's episodes say nothing of the policy

    def steps_in(self, rollout: Rollout) -> int:
        return self._resolved.updates_per_round

    def mask_size(self, rollout: Rollout) -> int | None:
        return super().mask_size(rollout) or (None if self._resolved.has_env else 0)  # the env's may be lacking

    def held_out_scores(self, weights: Weights, env_steps: int) -> dict[str, float]:
        return self._held_out.scores(weights, env_steps)

    def training_return(self, evaluation: Mapping[str, float], last_logged: float | None) -> float | None:
        return scores.in_place_of_a_return(evaluation, self._resolved.config)

    def data_facts(self) -> dict[str, Any]:
        return job_datasets.facts_of(self.dataset)

    def restarting(self, settings: Set[str]) -> Set[str]:
        return set()

    def get_state(self) -> dict[str, Any]:
        return {"cursor": self._cursor}

    def set_state(self, state: dict[str, Any]) -> list[str]:
        self._cursor = state["cursor"]
        for passes in self._passes:
            passes.seek(self._cursor)
        return []

    def close(self) -> None:
        self._opened.close()

"""Opens the datasets of a job, and hands them to its modules before they train."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from parmod.datasets.dataset import Dataset, Lanes
from parmod.envs.normalization import COUNT, Normalization, of_observations, with_observations
from parmod.modules.base import Batch, Episode, RoundInfo
from parmod.runtime.config.offline import prefill_of, source_for
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.hosts import HostGroup
from parmod.utils import caller
from parmod.utils.errors import UsageError

if TYPE_CHECKING:
    from parmod.runtime.loop.collectors.base import Collector

logger = logging.getLogger(__name__)


def open_dataset(resolved: ResolvedJob, name: str) -> Dataset:
    return Dataset(source_for(name, resolved.spec, resolved.config), resolved.spec, resolved.config.info_keys)


def facts_of(dataset: Dataset) -> dict[str, Any]:
    """What a checkpoint stores to recognise the dataset."""
    return {"sha256": dataset.digest, "episodes": len(dataset.ends), "steps": int(dataset.ends[-1])}


def require_unchanged(dataset: Dataset, manifest: Mapping[str, Any]) -> None:
    if (now := facts_of(dataset)) != (then := manifest["dataset"]):
        sizes = ("{episodes:,} episodes, {steps:,} steps, hash {sha256:.12}".format(**facts) for facts in (then, now))
        raise UsageError(
            "{} is not the data that this job began with: that had {}, and this has {}. ".format(dataset.name, *sizes)
            + f"Give {caller.option('dataset')} the old data, or start a job with another {caller.option('jobdir')}, "
            f"which {caller.option('init_from')} can give this one's weights."
        )


def fill(hosts: HostGroup, scopes: list[str], lanes: Lanes, shaped: Callable[[Batch], Batch]) -> None:
    if not scopes:
        return
    for batch, ended in lanes.batches():
        batch, info = shaped(batch), RoundInfo(episodes=tuple(Episode(*fields) for fields in ended))
        for scope in scopes:
            hosts.call_learner(scope, "take_recorded", batch, info)


def _lanes(dataset: Dataset, width: int = 1) -> Lanes:
    return Lanes(dataset, np.arange(len(dataset.ends)), width)


class Prefills:
    """The modules' `prefill` datasets: read before the job writes, and stored once a batch has shown the columns."""

    def __init__(self, resolved: ResolvedJob) -> None:
        self._resolved, self._datasets = resolved, dict[str, Dataset]()
        self._normalization: Normalization | None = None
        self._has_seen_env = False

    def read(self) -> None:
        for scope, module in self._resolved.modules.items():
            if not (name := prefill_of(module.factory, module.config)):
                continue
            if module.is_called or getattr(module.config, "memory", None) in ("gru", "lstm"):
                kind = "with a memory" if not module.is_called else "that plays among several, or that another calls"
                raise UsageError(f"prefill cannot fill the buffer of a module {kind}.")
            dataset = self._datasets[scope] = open_dataset(self._resolved, name)
            width = self._resolved.spec.num_envs
            if (needed := -(-int(dataset.ends[-1]) // width) * width) > module.config.buffer_size:
                raise UsageError(f"To hold {dataset.name}, buffer_size must be at least {needed:,}.")

    def normalise_like(self, collector: "Collector") -> None:
        """Before the first step. A new NormalizeObservation measures the data, so that both are on one scale."""
        if self._has_seen_env or not self._datasets:
            return
        self._has_seen_env, spec, statistics = True, self._resolved.spec, collector.env_statistics()
        if len(stages := of_observations(statistics)) < len(statistics):
            raise UsageError(
                "The env has NormalizeReward, which prefill's rewards would not pass through. Remove the wrapper."
            )
        if Normalization.of(stages, spec.obs, spec.make_env) is None:
            return
        if stages[-1][COUNT] < 1:  # or else they came with another job's weights
            for index in reversed(range(len(stages))):
                inner = Normalization.of(stages[index + 1 :], spec.obs) or np.asarray
                observations = (batch["obs"] for data in self._datasets.values() for batch, _ in _lanes(data).batches())
                stages[index] = with_observations(stages[index], map(inner, observations))
            collector.set_env_statistics(stages)
        self._normalization = Normalization.of(stages, spec.obs, spec.make_env)

    def store(self, hosts: HostGroup, like: Batch) -> None:
        def shaped(batch: Batch) -> Batch:
            for name in {"mask", "next_mask"} & like.keys() - batch.keys():  # all was allowed, for all that is known
                batch[name] = np.ones((*batch["reward"].shape, like[name].shape[-1]), bool)
            if normalise := self._normalization:
                batch |= {name: normalise(batch[name]) for name in ("obs", "next_obs")}
            return {name: column for name, column in batch.items() if name in like}

        while self._datasets:
            scope, dataset = self._datasets.popitem()
            with contextlib.closing(dataset):
                lanes = _lanes(dataset, self._resolved.spec.num_envs)
                fill(hosts, [scope], lanes, shaped)
                logger.info("%s starts with the %s steps of %s.", scope, f"{lanes.steps:,}", dataset.name)

    def close(self) -> None:
        for dataset in self._datasets.values():
            dataset.close()

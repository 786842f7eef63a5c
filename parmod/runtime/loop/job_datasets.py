"""Opens the datasets of a job, and hands them to its modules before they train."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parmod.datasets.agent_rows import AgentRows
from parmod.datasets.dataset import Dataset, StepFile
from parmod.datasets.lanes import Lanes
from parmod.envs.normalization import COUNT, Normalization, of_observations, with_observations
from parmod.modules.base import Batch
from parmod.ope.seen_episodes import Seen, fingerprints
from parmod.runtime.config.offline import prefill_of, source_for
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.hosts import HostGroup
from parmod.runtime.workers.recorded_streams import RecordedStreams, Share
from parmod.runtime.workers.replicas import Weights
from parmod.utils import archive, caller
from parmod.utils.errors import UsageError

if TYPE_CHECKING:
    from parmod.runtime.loop.collectors.base import Collector

logger = logging.getLogger(__name__)


def open_dataset(resolved: ResolvedJob, name: str, scopes: Sequence[str] = (), *, is_strict: bool = True) -> Dataset:
    """With several agents, rows that name none are for the only policy behind `scopes`, or else in the job."""
    config, team = resolved.config, resolved.team
    source = source_for(name, resolved.spec, config, resolved.frame, is_strict=is_strict)
    if team is None:
        return Dataset(source, resolved.spec, config.info_keys)
    joint = team.roster.spec(with_state=resolved.has_central_critic)
    if source.team:
        return Dataset(source, joint, config.info_keys)
    if resolved.has_central_critic:
        raise UsageError(f"{source.name} has one agent in each row, so it lacks the state that central_critic needs.")
    if not (agents := source.read_agents(team.roster.agents)):
        policies = {policy for scope in scopes or team.scopes for policy in resolved.modules[scope].callers or [scope]}
        if len(policies) > 1 or not (agents := team.agents_of(min(policies))[:1]):
            raise UsageError(
                f"{source.name} does not say whose steps it holds. Give it a column agents, or record it from this env."
            )
    spec = team.spec_shared_by(agents, f"the rows of {source.name}")
    source_for(name, spec, config, resolved.frame)  # which compares any spaces that it states
    return AgentRows(source, spec, config.info_keys, joint, agents)


def facts_of(dataset: Dataset) -> dict[str, Any]:
    """What a checkpoint stores to recognise the dataset."""
    facts = {"sha256": dataset.digest, "episodes": len(dataset.ends), "steps": dataset.count}
    return facts | ({} if dataset.probabilities is None else {"probabilities": archive.digest(dataset.probabilities)})


def seen_in(dataset: Dataset, held_out: np.ndarray | None = None) -> Seen:
    """What a checkpoint stores to keep these episodes out of a verdict on its policy."""
    is_trained_on = np.ones(len(dataset.ends), bool)
    is_trained_on[[] if held_out is None else held_out] = False
    return Seen(fingerprints(dataset.ends - dataset.lengths, dataset.lengths, dataset.take), is_trained_on)


def require_unchanged(dataset: Dataset, manifest: Mapping[str, Any]) -> None:
    now, then = facts_of(dataset), manifest["dataset"]
    if now["sha256"] == then["sha256"] and then.get("probabilities") not in (None, now.get("probabilities")):
        raise UsageError(f"{dataset.name} has other probabilities than this job began with. Start another job.")
    if now["sha256"] != then["sha256"]:
        sizes = ("{episodes:,} episodes, {steps:,} steps, hash {sha256:.12}".format(**facts) for facts in (then, now))
        raise UsageError(
            "{} is not the data that this job began with: that had {}, and this has {}. ".format(dataset.name, *sizes)
            + f"Give {caller.option('dataset')} the old data, or start a job with another {caller.option('jobdir')}, "
            f"which {caller.option('init_from')} can give this one's weights."
        )


def fill(hosts: HostGroup, streams: RecordedStreams, share: Share) -> None:
    """Gives the share's modules each of its steps."""
    if share.scopes:
        for recorded in share.lanes().batches():
            prepared = streams.prepared(share, recorded)
            for scope in share.scopes:
                hosts.call_learner(scope, "take_recorded", *prepared)


def _observations(dataset: Dataset) -> Iterator[np.ndarray]:
    return (recorded.batch["obs"] for recorded in Lanes(dataset, np.arange(len(dataset.ends)), 1).batches())


class Prefills:
    """The modules' `prefill` datasets: read before the job writes, and stored once a batch has shown the columns."""

    def __init__(self, resolved: ResolvedJob) -> None:
        self._resolved, self._datasets = resolved, dict[str, Dataset]()
        self._normalization: Normalization | None = None
        self._has_seen_env = False

    def read(self) -> None:
        modules = self._resolved.modules
        names = {scope: prefill_of(module.factory, module.config) for scope, module in modules.items()}
        for scope, name in names.items():
            if name:
                readers = [other for other in names if names[other] == name]
                dataset = self._datasets[scope] = open_dataset(self._resolved, name, readers)
                if not modules[scope].is_called:  # whose share is not yet known
                    self._require_room(scope, dataset, self._resolved.spec.num_envs)

    def seen(self) -> list[Seen]:
        return [] if self._resolved.team else list(map(seen_in, self._datasets.values()))

    def _require_room(self, scope: str, steps: StepFile, width: int) -> None:
        if (needed := -(-steps.count // width) * width) > self._resolved.modules[scope].config.buffer_size:
            raise UsageError(f"To hold {steps.name}, buffer_size must be at least {needed:,}.")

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
                observations = itertools.chain.from_iterable(map(_observations, self._datasets.values()))
                stages[index] = with_observations(stages[index], map(inner, observations))
            collector.set_env_statistics(stages)
        self._normalization = Normalization.of(stages, spec.obs, spec.make_env)

    def store(self, hosts: HostGroup, weights: Weights, like: Batch) -> None:
        def shaped(batch: Batch) -> Batch:
            for name in {"mask", "next_mask"} & like.keys() - batch.keys():  # all was allowed, for all that is known
                batch[name] = np.ones((*batch["reward"].shape, like[name].shape[-1]), bool)
            if normalise := self._normalization:
                batch |= {name: normalise(batch[name]) for name in ("obs", "next_obs")}
            return {name: column for name, column in batch.items() if name in like}

        while self._datasets:
            scope, dataset = self._datasets.popitem()
            streams = RecordedStreams(self._resolved, [scope], [], shaped)
            with contextlib.closing(dataset), contextlib.closing(streams):
                streams.load(weights, 0)
                share = streams.shares(dataset, np.arange(len(dataset.ends)))[-1]
                if not share.scopes:
                    raise UsageError(f"{dataset.name} has no steps for {scope} to start with.")
                self._require_room(scope, share.steps, share.width)
                fill(hosts, streams, share)
                logger.info("%s starts with the %s steps of %s.", scope, f"{share.steps.count:,}", share.steps.name)

    def close(self) -> None:
        for dataset in self._datasets.values():
            dataset.close()

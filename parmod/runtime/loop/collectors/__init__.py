"""Where a round's batch comes from."""

from parmod.runtime.checkpoints.backup import Backups
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.collectors.asynchronous import AsyncCollector
from parmod.runtime.loop.collectors.base import Collector
from parmod.runtime.loop.collectors.from_dataset import DatasetCollector
from parmod.runtime.loop.collectors.lockstep import LockstepCollector
from parmod.runtime.loop.hosts import HostGroup


def open_collector(resolved: ResolvedJob, hosts: HostGroup, backups: Backups) -> Collector:
    """It starts the hosts, with its own kind of worker."""
    if resolved.config.dataset:
        return DatasetCollector(resolved, hosts)
    if resolved.config.mode == "async":
        return AsyncCollector(resolved, hosts, backups.policy_store or backups.store, backups.store_seconds)
    return LockstepCollector(resolved, hosts)

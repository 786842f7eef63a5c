"""Hosts a learner other than the first."""

from collections.abc import Collection

from parmod.graphs.sharding.learners import assist
from parmod.runtime.config.resolved import ResolvedJob
from parmod.system import devices, machine
from parmod.system.collectives import Collective, Rendezvous


class Assistant:
    """It builds no module, and keeps nothing that a checkpoint would need."""

    def __init__(self, resolved: ResolvedJob, rank: int, gpus_on: int) -> None:
        """Its GPU lies `gpus_on` after the first learner's, among those that it sees."""
        self._config, self._rank, self._gpus_on = resolved.config, rank, gpus_on

    def claim_devices(self, of_the_chief: Collection[str]) -> None:
        if not any(map(devices.is_gpu, of_the_chief)):
            devices.withhold_gpus()
        self._devices = {
            device: devices.claim(devices.later_gpu(device, self._gpus_on), f"Learner {self._rank}")
            for device in (devices.CPU, *of_the_chief)
        }

    def connect(self, rendezvous: Rendezvous) -> dict[str, str]:
        """Returns what its rounding depends on."""
        self._collective = Collective(self._rank, self._config.learners, rendezvous)
        return machine.describe_machine() | {"gpu": devices.models_of(self._devices.values())}

    def assist(self) -> None:
        assist(self._config.shards, self._collective, self._devices)

    def close(self) -> None:
        pass

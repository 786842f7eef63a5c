"""Hosts a learner other than the first."""

from collections.abc import Collection

from parmod.graphs.sharding.learners import Assistant
from parmod.runtime.config.resolved import ResolvedJob
from parmod.system import devices, machine
from parmod.system.collectives import Collective, Rendezvous
from parmod.utils.errors import UsageError


class AssistantHost:
    """It builds no module, and keeps nothing that a checkpoint would need."""

    def __init__(self, resolved: ResolvedJob, rank: int, gpu_offset: int) -> None:
        """Its GPU lies `gpu_offset` after the first learner's, among those that it sees."""
        self._config, self._rank, self._gpu_offset = resolved.config, rank, gpu_offset

    def claim_devices(self, of_the_chief: Collection[str]) -> None:
        if not any(map(devices.is_gpu, of_the_chief)):
            devices.withhold_gpus()
        try:
            self._devices = {
                device: devices.claim(devices.later_gpu(device, self._gpu_offset), f"Learner {self._rank}")
                for device in (devices.CPU, *of_the_chief)
            }
        except UsageError as error:
            raise UsageError(f"{error} Each learner takes a GPU: lower learners, or set device=cpu.") from None

    def connect(self, rendezvous: Rendezvous) -> dict[str, str]:
        """Returns what its rounding depends on."""
        self._collective = Collective(self._rank, self._config.learners, rendezvous)
        return machine.describe_machine() | {"gpu": devices.models_of(self._devices.values())}

    def assist(self) -> None:
        """Ends only by an error, as when the link to the first learner breaks."""
        assistant = Assistant(self._config.shards, self._collective, self._devices)
        while True:
            assistant.run_next_call()

    def close(self) -> None:
        pass

"""What the trainer asks of a source of experience."""

from typing import Any, Protocol

from parmod.runtime.checkpoints.metrics import Averages
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.worker import Rollout


class Collector(Protocol):
    """Each round, the trainer calls `next_rollout`, trains the modules on it, and calls `finish_round`."""

    @property
    def inexact_notice(self) -> str | None:
        """What to tell the user if its batches can differ between two runs of one job."""

    def next_rollout(self, weights: Weights, rounds: int, env_steps: int) -> Rollout | None:
        """`weights` have trained on `rounds` rounds. After None, the trainer looks at signals and asks again."""

    def finish_round(self, averages: Averages) -> None:
        """Settle what ran beside training, and add any metrics of its own."""

    def env_statistics(self) -> list:
        """Those of a training env's normalising wrappers, which evaluation uses."""

    def set_env_statistics(self, statistics: list) -> None:
        """Called in place of `set_state` when a resume starts new episodes of the same env."""

    def succeed(self, state: dict[str, Any]) -> None:
        """Called after that: the new envs take over the attributes of those in this `get_state`."""

    def get_state(self) -> dict[str, Any]:
        """Plain data for a checkpoint. It is taken between rounds."""

    def set_state(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons that any envs could not be restored."""

    def close(self) -> None:
        """Called after the hosts have gone."""

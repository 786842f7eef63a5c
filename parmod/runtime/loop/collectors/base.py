"""What the trainer asks of a source of experience."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from parmod.ope.seen_episodes import Seen
from parmod.runtime.checkpoints.metrics import Averages
from parmod.runtime.workers.replicas import Weights
from parmod.runtime.workers.worker import Rollout
from parmod.utils.stopwatch import Seconds


class Collector:
    """Each round, the trainer calls `next_rollout`, trains the modules on it, and calls `finish_round`.

    The defaults are for one that plays envs.
    """

    inexact_notice: str | None = None
    """What to tell the user if its batches can differ between two runs of one job."""
    seen: Sequence[Seen] = ()
    """After `prepare`, the recorded episodes that it gives the modules."""

    def prepare(self, manifest: Mapping[str, Any] | None) -> None:
        """Called before the checkpoint with this manifest is restored, if there is one. It writes nothing."""

    def next_rollout(self, weights: Weights, rounds: int, env_steps: int) -> Rollout | None:
        """`weights` have trained on `rounds` rounds. After None, the trainer looks at signals and asks again."""
        raise NotImplementedError

    def finish_round(self, averages: Averages) -> None:
        """Settle what ran beside training, and add any metrics of its own."""

    def steps_in(self, rollout: Rollout) -> int:
        """What it adds to the job's steps."""
        return rollout.batch["reward"].size

    def mask_size(self, rollout: Rollout) -> int | None:
        """That of the env's action masks, if the rollout shows it."""
        return rollout.batch["mask"].shape[-1] if "next_mask" in rollout.batch else 0

    def seconds_spent(self) -> list[Seconds]:
        """By each worker that the job waits for."""
        return []

    def held_out_scores(self, weights: Weights, env_steps: int) -> dict[str, float]:
        """Its part of an evaluation, which changes nothing that training depends on."""
        return {}

    def training_return(self, evaluation: Mapping[str, float], last_logged: float | None) -> float | None:
        """The job's `episode_return` after an evaluation."""
        return last_logged

    def data_facts(self) -> dict[str, Any] | None:
        """What a checkpoint stores to recognise any dataset."""
        return None

    def restarting(self, settings: Set[str]) -> Set[str]:
        """Those of these changed settings of the envs that make it begin new episodes."""
        return settings

    def env_statistics(self) -> list:
        """Those of a training env's normalising wrappers, which evaluation uses."""
        return []

    def set_env_statistics(self, statistics: list) -> None:
        """Called in place of `set_state` when a resume starts new episodes of the same env."""

    def succeed(self, state: dict[str, Any]) -> None:
        """Called after that: the new envs take over the attributes of those in this `get_state`."""

    def get_state(self) -> dict[str, Any]:
        """Plain data for a checkpoint. It is taken between rounds."""
        raise NotImplementedError

    def set_state(self, state: dict[str, Any]) -> list[str]:
        """Returns the reasons that any envs could not be restored."""
        raise NotImplementedError

    def close(self) -> None:
        """Called after the hosts have gone."""

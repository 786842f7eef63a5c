"""What a tracker must offer."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

Line = Mapping[str, Any]
Histograms = Mapping[str, np.ndarray]


class Tracker(Protocol):
    def start(self, job_id: str, settings: Mapping[str, Any], env_steps: int) -> int:
        """Begin or continue the job's one run. The job resumes from `env_steps`, which may lie before the last line.

        Returns the steps of the last line that the tracker keeps. It is given only later ones.
        """

    def log(self, lines: Sequence[Line], histograms: Histograms) -> None:
        """Record lines of metrics, whose `env_steps` is the axis. The histograms belong to the last."""

    def checkpoint(self, env_steps: int) -> None:
        """Note that the job has a checkpoint at these steps."""

    def close(self, status: str) -> None:
        """End the run. `status` is finished, stopped or failed."""

"""Penalty: what a job's constraints take off the reward, as in reward constrained policy optimisation."""

from typing import Any, NamedTuple

import numpy as np

from parmod.utils import archive
from parmod.utils.errors import UsageError

COSTS = "constraint_costs"  # a batch's column, `[..., constraints]`, in the order of their sorted keys


class Penalty(NamedTuple):
    """The term of the Lagrangian that a job's `constraints` add. In a job without any, it changes nothing."""

    multipliers: tuple[float, ...] = ()
    """For each constraint, the reward that one unit of its cost is worth."""
    allowances: tuple[float, ...] = ()
    """For each, the cost that a step has for free: 0, or for a mean the higher of its limit and its present level."""

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch, with the penalty taken off its `reward`."""
        if not self.multipliers:
            return batch
        if COSTS not in batch:
            raise UsageError(f"The job has constraints, so its batches must keep the column {COSTS!r}.")
        return batch | {"reward": batch["reward"] - self.of(batch[COSTS])}

    def of(self, costs: np.ndarray) -> np.ndarray:
        """Each step's penalty, for rows of the column `constraint_costs`."""
        return ((costs - np.array(self.allowances)) * self.multipliers).sum(-1).astype(np.float32)


archive.RECORDS.update(Penalty=Penalty)

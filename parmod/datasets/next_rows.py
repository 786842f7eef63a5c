"""For files whose rows follow each other: each step's next observation, and the reward that is lost without one."""

import logging

import numpy as np

from parmod.datasets.columns import Steps
from parmod.utils import nest
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_MIN_KEPT_REWARD, _MAX_LOST_PER_ROW = 0.8, 1.5


def with_next_obs(steps: Steps, count: int, *, keeps_cut_rows: bool) -> Steps:
    """The first `count` steps, with their next_* columns. `steps` has one more, except at the end of the file.

    What followed the last row of a truncated episode is unknown, so that row only ends the step before. With
    `keeps_cut_rows` it stays, for a reader that needs whole returns and no next observations.
    """
    rows, terminated = np.arange(count), steps["terminated"][:count]
    next_rows = np.minimum(rows + 1, len(steps["reward"]) - 1)
    result = nest.map_nest(lambda column: column[:count], steps)
    if "next_obs" in steps:  # a jump between two rows ends an episode too
        pairs = zip(nest.leaves(result["next_obs"]), nest.leaves(steps["obs"]), strict=True)
        jumps = np.any([(after != obs[next_rows]).reshape(count, -1).any(1) for after, obs in pairs], 0)
        result["truncated"] = result["truncated"] | (jumps & ~terminated)
        if "mask" in steps:  # after an episode's end it is unknown
            result["next_mask"] = steps["mask"][next_rows] | (terminated | result["truncated"])[:, None]
        return result
    if keeps_cut_rows:
        return result
    for name in {"obs", "mask"} & steps.keys():  # nothing follows a termination
        result[f"next_{name}"] = nest.rows_at(steps[name], np.where(terminated, rows, next_rows))
    result["truncated"] = steps["truncated"][next_rows] & ~terminated
    return nest.rows_at(result, ~steps["truncated"][:count])


class RewardTally:
    """Dropped rows take their share of the reward. Much more is a reward for the end, which would be lost."""

    def __init__(self) -> None:
        self._total = self._kept = 0.0

    def add(self, rows: Steps, count: int, kept: Steps) -> Steps:
        """Returns the steps that were `kept` of the first `count` rows."""
        self._total += np.abs(rows["reward"][:count]).sum(dtype=np.float64)
        self._kept += np.abs(kept["reward"]).sum(dtype=np.float64)
        return kept

    def report(self, where: str, advice: str, share_of_rows: float, *, is_strict: bool = True) -> None:
        if self._kept >= _MIN_KEPT_REWARD * self._total:
            return
        share = 1 - self._kept / self._total
        if is_strict and (share > _MAX_LOST_PER_ROW * share_of_rows or share == 1):
            raise UsageError(f"{share:.0%} of the reward {where} {advice}")
        logger.warning("%.0f%% of the reward %s", 100 * share, where)

"""Gives a policy the observation normalisation of its training, whatever wrappers the env that it plays has."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parmod.envs.group import EnvGroup
from parmod.envs.normalization import MEAN, VARIANCE, of_observations
from parmod.utils.errors import UsageError


class NormalizedEnvs:
    """Wraps a group of envs whose observations are raw, and normalises them."""

    def __init__(self, group: Any, normalize: Callable[[Any], np.ndarray]) -> None:
        self._group, self._normalize = group, normalize

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    @property
    def obs(self) -> np.ndarray:
        return self._normalize(self._group.obs)


def _normalises_as_trained(played: list[dict[str, Any]], trained: list[dict[str, Any]]) -> bool:
    """Whether the env's wrappers do what those of training did, once they have their statistics."""
    if [np.shape(entry[MEAN]) for entry in played] != [np.shape(entry[MEAN]) for entry in trained]:
        return False
    return not (trained and trained[-1].get("outer_wrappers") and not played[-1]["outer_wrappers"])


def freeze_or_bypass(group: EnvGroup, statistics: list, *, needs_raw: bool) -> bool:
    """Prepare the group's NormalizeObservation wrappers. Returns whether they now pass raw observations on."""
    played, trained = of_observations(group.statistics()), of_observations(statistics)
    if not needs_raw and _normalises_as_trained(played, trained):
        group.set_statistics(statistics, freeze=True)
        return False
    if played and (outer := played[-1]["outer_wrappers"]):
        need = "a dataset holds raw observations" if needs_raw else "the policy was trained with other normalisation"
        raise UsageError(
            f"{group.reader.name}'s NormalizeObservation must be bypassed, as {need}, but {' and '.join(outer)} "
            "would then get raw observations. Play an env without these wrappers: parmod normalises as training did."
        )
    identities = [
        entry | {MEAN: np.zeros_like(entry[MEAN]), VARIANCE: np.ones_like(entry[VARIANCE]), "epsilon": 0.0}
        for entry in played
    ]
    group.set_statistics([*identities, *(entry for entry in statistics if MEAN not in entry)], freeze=True)
    return True

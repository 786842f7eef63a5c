"""The replicas that a learner's module reads, as they were at the end of the last round."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parmod.runtime.config.resolved import ResolvedJob
from parmod.state.replica import ReplicaLink
from parmod.utils.errors import UsageError
from parmod.utils.seeding import derive_seed


class ReadModules:
    """Each learner has its own, so that sharing a process with the others changes nothing. Build it in a stream."""

    def __init__(self, resolved: ResolvedJob, reader: str) -> None:
        self._reader, self._seed = reader, resolved.config.seed
        self.modules = resolved.build_replicas(resolved.modules[reader].reads)
        self._links = {scope: ReplicaLink(module, None) for scope, module in self.modules.items()}
        self._vectors: dict[str, np.ndarray] = {}

    def load(self, weights: Mapping[str, Any]) -> None:
        for scope, link in self._links.items():
            link.write(weights[scope])
            self._vectors[scope] = np.asarray(weights[scope]["vector"])

    def begin_round(self, round_number: int) -> None:
        """No checkpoint holds the replicas' RNGs, so each round seeds them."""
        for scope, module in self.modules.items():
            seed = derive_seed(self._seed, "reads", self._reader, scope, round_number)
            module.rng.bit_generator.state = type(module.rng.bit_generator)(seed).state

    def require_unchanged(self) -> None:
        for scope, vector in self._vectors.items():
            if not np.array_equal(self._links[scope].vector(), vector, equal_nan=True):
                raise UsageError(
                    f"{self._reader} has changed the weights of self.modules[{scope!r}]. That is a replica, which each "
                    f"round overwrites: only {scope}'s own train() can train it."
                )

"""The replicas that a learner's module reads, as they were at the end of the last round."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parmod.runtime.config.reads import ReadView
from parmod.runtime.config.resolved import ResolvedJob
from parmod.state.leaves import Kind
from parmod.state.replica import ReplicaLink
from parmod.state.walker import StateTree
from parmod.utils.errors import UsageError
from parmod.utils.seeding import derive_seed, reseed


class ReadModules:
    """Each learner has its own, so that sharing a process with the others changes nothing. Build it in a stream."""

    def __init__(self, resolved: ResolvedJob, reader: str) -> None:
        self._reader, self._seed = reader, resolved.config.seed
        self.modules = resolved.build_replicas(resolved.modules[reader].reads)
        self._links = {scope: ReplicaLink(module, None, in_place=False) for scope, module in self.modules.items()}
        self._vectors: dict[str, np.ndarray] = {}
        self._view: ReadView | None = None
        self._generators = {
            f"{scope}/{path}": leaf.value
            for scope, module in self.modules.items()
            for path, leaf in StateTree(module).select(Kind.RNG).items()
        }

    def withhold_from(self, reader: Any) -> None:
        """Until the first weights come, the replicas know nothing of `init_from` or of a checkpoint."""
        if view := reader._read_modules:
            self._view, view.replicas = view, {}
            view.why_absent = "A dataset is stored, and state restored, before the others have weights. Read in train."

    def load(self, weights: Mapping[str, Any]) -> None:
        for scope, link in self._links.items():
            link.write(weights[scope])
            self._vectors[scope] = np.asarray(weights[scope]["vector"])
        if self._view:
            self._view.replicas = self.modules

    def begin_round(self, env_steps: int) -> None:
        """No checkpoint holds the replicas' RNGs, so each round seeds them."""
        for path, generator in self._generators.items():
            _reseed_any(generator, derive_seed(self._seed, "reads", self._reader, path, env_steps))

    def require_unchanged(self) -> None:
        for scope, vector in self._vectors.items():
            if not np.array_equal(self._links[scope].vector(), vector, equal_nan=True):
                raise UsageError(
                    f"{self._reader} has changed the weights of self.modules[{scope!r}]. That is a replica, which each "
                    f"round overwrites: only {scope}'s own train() can train it."
                )


def _reseed_any(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        reseed(generator, seed)
    elif hasattr(generator, "seed"):
        generator.seed(seed)
    else:  # the variable of a generator of TensorFlow's or Keras's
        generator.assign(np.random.default_rng(seed).integers(2**30, size=generator.shape).astype(generator.dtype.name))

"""The part of a module's state that its replicas receive every round."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parmod.graphs.weights import WeightVector
from parmod.state import live_settings
from parmod.state.leaves import Kind, Leaf, VariableLeaf
from parmod.state.snapshot import Snapshot, read_leaves, write_state
from parmod.state.walker import StateTree
from parmod.utils.archive import copy_plain
from parmod.utils.errors import StateError

Walk = tuple[StateTree, dict[str, Leaf], dict[str, Leaf]]  # the leaves that travel one by one, and those in the vector


@dataclass
class ReplicaLink:
    """Reads that part from a learner, or writes it into a replica. `within` narrows it; None means everything."""

    module: Any
    within: tuple[str, ...] | None
    in_place: bool = True  # which is quicker, and also changes any variable that was assigned one of the replica's

    def __post_init__(self) -> None:
        self._layer_cache: dict = {}
        self._vector = WeightVector([])
        self._roots = [path.partition("/")[0] for path in self.within or ()]
        self._settled: tuple[list[Any], Walk] | None = None
        self._sends_own_format = self.module._overrides("get_params") and self.within != ()

    def read(self) -> dict[str, Any]:
        _, others, _ = self._walk()
        params = copy_plain(self.module.get_params()[1]) if self._sends_own_format else None
        settings = live_settings.changed(self.module)
        return {"vector": self._vector.read(), "others": read_leaves(others), "own": params, "settings": settings}

    def vector(self) -> np.ndarray:
        """The float32 variables that were last read or written, as they are now."""
        return self._vector.read()

    def vector_parts(self) -> dict[str, np.ndarray]:
        """The flat pieces of the vector that `read` gives, in order, by attribute path."""
        paths = {id(leaf.value): path for path, leaf in reversed(self._walk()[2].items())}
        return {paths[id(variable)]: variable.numpy().ravel() for variable in self._vector.variables}

    def write(self, state: dict[str, Any]) -> None:
        tree, leaves, floats = self._walk()
        others: Snapshot = state["others"]
        if others and (gained := leaves.keys() - others.keys()):
            raise StateError(
                f"A replica of {type(self.module).__name__} has {min(gained)}, which its learner lacks. act() and the "
                "hooks must leave the module unchanged: keep per-env state in ctx.carry, or name it in `transient`."
            )
        live_settings.adopt(self.module, state["settings"])
        if others:
            write_state(tree, others, Kind.REPLICATED, self.within, new_attributes=True, keep=floats)
        if self._sends_own_format:
            self.module.set_params(copy_plain(state["own"]))
        (self._vector.assign_and_mirror if self.in_place else self._vector.assign)(np.asarray(state["vector"]))

    def _walk(self) -> Walk:
        roots = list(map(vars(self.module).get, self._roots))
        if self._settled and all(map(operator.is_, roots, self._settled[0])):
            return self._settled[1]
        tree = StateTree(self.module, self.within, self._layer_cache)
        leaves = tree.select(Kind.REPLICATED, self.within)
        floats = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, VariableLeaf) and leaf.is_float32}
        variables = {id(leaf.value): leaf.value for leaf in floats.values()}
        if list(variables) != list(map(id, self._vector.variables)):
            self._vector = WeightVector(list(variables.values()))
        walk: Walk = tree, {path: leaf for path, leaf in leaves.items() if path not in floats}, dict(floats)
        are_fixed = all((id(root), name) in self._layer_cache for root, name in zip(roots, self._roots, strict=True))
        self._settled = (roots, walk) if self.within is not None and are_fixed and not walk[1] else None
        return walk

"""How a tensor is dealt out to the shards."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """The shards take turns along `axis`, each with `run` consecutive indices.

    A minibatch has one turn for each. Two that were joined, such as `obs` and `next_obs`, have two.
    """

    axis: int
    run: int
    shards: int

    def fits(self, size: int) -> bool:
        return size % (self.run * self.shards) == 0

    def local_shape(self, shape: Sequence[int]) -> Shape:
        return tuple(size // self.shards if axis == self.axis else size for axis, size in enumerate(shape))

    def in_turns(self, shape: Sequence[int]) -> Shape:
        """A whole tensor's shape as `[turns, shards, numbers in a run]`."""
        numbers = self.run * math.prod(shape[self.axis + 1 :])
        return math.prod(shape) // (self.shards * numbers), self.shards, numbers

    def reshaped(self, before: Sequence[int], after: Sequence[int]) -> "Layout | None":
        """The layout in which each shard keeps its numbers, if there is one."""
        numbers = self.in_turns(before)[2]
        for axis, size in enumerate(after):
            run, rest = divmod(numbers, math.prod(after[axis + 1 :]))
            if not rest and (layout := Layout(axis, run, self.shards)).fits(size):
                return layout
        return None

    def joined(self, parts: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
        turns = self.in_turns(shape)[0]
        return np.stack([part.reshape(turns, -1) for part in parts], 1).reshape(shape)

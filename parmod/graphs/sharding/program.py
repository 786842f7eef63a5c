"""A sharded update as plain data, which any learner can run. Tensors lie in numbered slots."""

import math
from typing import NamedTuple

import numpy as np

from parmod.graphs.sharding.layouts import Layout, Shape

SHARD_SLOT = 0  # has each shard's number
_SCATTERED_FROM = 16_384  # bytes of a shard


class Array(NamedTuple):
    slot: int
    shape: Shape
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Stage(NamedTuple):
    """A function that runs once, or once for each shard. `definitions` are its FunctionDefs, its own last."""

    name: str
    definitions: list[bytes]
    is_jit: bool
    is_per_shard: bool
    inputs: list[int]
    outputs: list[int]
    terms: set[int]  # the outputs that are only summed, and so need not be kept for each shard
    spent: list[int]  # the slots that nothing reads later


class Exchange(NamedTuple):
    """Each entry has the shards' arrays, and the slot for their sum or for the array that they are parts of."""

    sums: list[tuple[Array, int]]
    joins: list[tuple[Array, Array, Layout]]
    spent: list[int]


class Branching(NamedTuple):
    condition: int
    if_true: list["Step"]
    if_false: list["Step"]


Step = Stage | Exchange | Branching


class Program(NamedTuple):
    """`whole_inputs` and `split_inputs` are by the place of the argument, and leave out those that nothing reads."""

    steps: list[Step]
    whole_inputs: dict[int, int]
    split_inputs: dict[int, Array]
    captured: list[int]
    outputs: list[int]
    device: str

    def is_scattered(self, place: int) -> bool:
        """Whether a learner gets only its rows of that argument. All of a small one costs less than a round trip."""
        return place in self.split_inputs and self.split_inputs[place].nbytes >= _SCATTERED_FROM

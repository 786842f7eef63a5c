"""Deals a round's batch out into minibatches, for agents that keep no buffer."""

import numpy as np

from parmod.modules.base import Batch
from parmod.utils.nest import leaves, map_nest


def as_rows(batch: Batch) -> Batch:
    """`[time, envs, ...]` to `[time * envs, ...]`."""
    count = batch["reward"].size
    return map_nest(lambda column: column.reshape(count, *column.shape[2:]), batch)


def shuffled(rows: Batch, rng: np.random.Generator, epochs: int, batch_size: int) -> Batch:
    """`[steps, batch_size, ...]`. Each epoch has its own order, and leaves out the rows that fill no minibatch."""
    count = len(leaves(rows)[0])
    size = min(batch_size, count)
    order = np.reshape([rng.permutation(count)[: count - count % size] for _ in range(epochs)], (-1, size))
    return map_nest(lambda column: column.take(order, 0), rows)

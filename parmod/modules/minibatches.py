"""A round's batch as rows and minibatches, for agents that keep no buffer."""

from collections.abc import Callable

import numpy as np

from parmod.modules.base import Batch
from parmod.utils import arithmetic
from parmod.utils.nest import leaves, map_nest
from parmod.utils.spaces import leaves_like

_SHARE_OF_NEW = 8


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


def values_before_and_after(values_of: Callable[..., list[np.ndarray]], batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """`values_of(obs, next_obs)` as `[time, envs]`. Most of `next_obs` is the next step's `obs`, and is valued once."""
    shape, rows = batch["reward"].shape, as_rows({name: batch[name] for name in ("reward", "obs", "next_obs")})
    is_new = np.zeros(shape, bool)
    is_new[-1] = True
    for obs, next_obs in zip(leaves(batch["obs"]), leaves_like(batch["obs"], batch["next_obs"]), strict=True):
        is_new[:-1] |= (obs[1:] != next_obs[:-1]).any(tuple(range(2, obs.ndim)))
    new, room = np.flatnonzero(is_new), is_new.size // _SHARE_OF_NEW  # of one size, so that it is traced once
    if len(new) > room or arithmetic.in_force().kernels == "plain":
        value, next_value = values_of(rows["obs"], rows["next_obs"])
        return value.reshape(shape), next_value.reshape(shape)
    value, of_new = values_of(rows["obs"], map_nest(lambda own: own.take(np.resize(new, room), 0), rows["next_obs"]))
    next_value = np.roll(value.ravel(), -shape[1])
    next_value[new] = of_new.ravel()[: len(new)]
    return value.reshape(shape), next_value.reshape(shape)

"""A round's batch as rows and minibatches, for agents that keep no buffer."""

from collections.abc import Callable, Iterable

import numpy as np

from parmod.modules.base import Batch
from parmod.utils import arithmetic
from parmod.utils.nest import leaves, map_nest
from parmod.utils.spaces import leaves_like

RUN = ":run"  # in a minibatch of sequences, what a memory needs beside the rows
_SHARE_OF_NEW = 8


def as_rows(batch: Batch, names: Iterable[str] | None = None) -> Batch:
    """`[time, envs, ...]` to `[time * envs, ...]`."""
    count = batch["reward"].size
    wanted = batch if names is None else {name: batch[name] for name in names}
    return map_nest(lambda column: column.reshape(count, *column.shape[2:]), wanted)


def shuffled(rows: Batch, rng: np.random.Generator, epochs: int, batch_size: int) -> Batch:
    """`[steps, batch_size, ...]`. Each epoch has its own order, and leaves out the rows that fill no minibatch."""
    order = shuffled_order(len(leaves(rows)[0]), rng, epochs, batch_size)
    return map_nest(lambda column: column.take(order, 0), rows)


def shuffled_order(count: int, rng: np.random.Generator, epochs: int, batch_size: int) -> np.ndarray:
    size = min(batch_size, count)
    return np.reshape([rng.permutation(count)[: count - count % size] for _ in range(epochs)], (-1, size))


def as_sequences(rows: Batch, batch: Batch, envs: np.ndarray, action_width: int) -> Batch:
    """The whole rollouts of `envs`, which is `[..., count]`: `rows` as `[..., time * count]`, and their run."""
    time, width = batch["reward"].shape
    steps = np.arange(time)[:, None] * width + envs[..., None, :]
    flat = steps.reshape(*envs.shape[:-1], -1)

    def pick(column: np.ndarray, places: np.ndarray = steps) -> np.ndarray:
        return column.reshape(time * width, *column.shape[2:]).take(places, 0)

    run = {"restart": pick(batch["first"]), "carry": pick(batch["carry"], steps[..., :1, :])}
    run |= {"action_part": pick(batch["carry"][..., :action_width])}
    run |= {"last_action": map_nest(lambda column: pick(column, flat), batch["action"])}
    if {"previous_reward", "env_reward"} <= batch.keys():
        run |= {"previous_reward": pick(batch["previous_reward"]), "last_reward": pick(batch["env_reward"], flat)}
    return map_nest(lambda column: column.take(flat, 0), rows) | {RUN: run}


def values_before_and_after(values_of: Callable[..., list[np.ndarray]], batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """`values_of(obs, next_obs)` as `[time, envs]`. Most of `next_obs` is the next step's `obs`, and is valued once."""
    shape, rows = batch["reward"].shape, as_rows(batch, ("obs", "next_obs"))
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

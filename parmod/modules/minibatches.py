"""A rollout as rows, and as minibatches of rows or of sequences."""

import math
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from parmod.modules.arrays import array_module
from parmod.modules.base import Batch
from parmod.utils.nest import Nest, map_nest

STEPS = ":steps"
"""In a minibatch of sequences, what an RNN needs beside the `[time * sequences]` rows.

These are `[time, sequences]`, and also cover any burn-in steps and any steps that n-step returns reach into:
- `restart`: where the hidden state does not follow from the step before
- `carry`: the stored one of each step, or of the first alone
- `action_part` and `previous_reward`: the RNN's inputs from the step before, the action as the carry holds it
- `obs`, with replay: only the observations of those further steps

These have an entry for each row:
- `action_before_next_obs` and `reward_before_next_obs`: the row's, or those at the end of its n-step window
- `last`, with replay: the place of that end among the steps
"""


def as_rows(batch: Batch, names: Iterable[str] | None = None) -> Batch:
    """`[time, envs, ...]` to `[time * envs, ...]`."""
    xp, count = array_module(batch["reward"]), math.prod(batch["reward"].shape)
    wanted = batch if names is None else {name: batch[name] for name in names}
    return map_nest(lambda column: xp.reshape(column, (count, *column.shape[2:])), wanted)


def as_steps(values: np.ndarray, rollout: Batch) -> np.ndarray:
    """A value for each row, as `[time, envs]`. A tensor becomes float64, as an array does in `TargetScale.to_env`."""
    if array_module(values) is np:
        return values.reshape(rollout["reward"].shape)
    return tf.cast(tf.reshape(values, rollout["reward"].shape), tf.float64)


def take_rows(rows: Nest, order: np.ndarray) -> Nest:
    """`[rows, ...]` to `[*order.shape, ...]`."""
    if array_module(order) is np:
        return map_nest(lambda column: column.take(order, 0), rows)
    return map_nest(lambda column: tf.gather(column, order), rows)


def shuffled_order(count: int, rng: np.random.Generator, epochs: int, batch_size: int) -> np.ndarray:
    """`[steps, batch_size]`. Each epoch has its own order, and leaves out the rows that fill no minibatch."""
    size = min(batch_size, count)
    return np.reshape([rng.permutation(count)[: count - count % size] for _ in range(epochs)], (-1, size))


def as_sequences(rows: Batch, rollout: Batch, envs: np.ndarray, action_width: int) -> Batch:
    """The whole rollouts of `envs`, which is `[..., count]`: `rows` as `[..., time * count]`, and their `STEPS`."""
    xp, (time, width) = array_module(envs), rollout["reward"].shape
    places = envs[..., None, :] + np.arange(time)[:, None] * width
    flat = xp.reshape(places, (*envs.shape[:-1], -1))

    def pick(column: np.ndarray, places: np.ndarray = places) -> np.ndarray:
        return take_rows(xp.reshape(column, (time * width, *column.shape[2:])), places)

    # The rest of an episode that was cut may begin in any row, and goes on from its stored hidden state.
    has_rests = xp is np and rollout["carry"][rollout["first"]].any()
    steps = {
        "restart": pick(rollout["first"]),
        "carry": pick(rollout["carry"], places if has_rests else places[..., :1, :]),
    }
    steps |= {"action_part": pick(rollout["carry"][..., :action_width])}
    steps |= {"action_before_next_obs": map_nest(lambda column: pick(column, flat), rollout["action"])}
    if {"previous_reward", "env_reward"} <= rollout.keys():
        steps |= {
            "previous_reward": pick(rollout["previous_reward"]),
            "reward_before_next_obs": pick(rollout["env_reward"], flat),
        }
    return take_rows(rows, flat) | {STEPS: steps}

"""A rollout as rows, and as minibatches of rows or of sequences."""

from collections.abc import Iterable

import numpy as np

from parmod.modules.base import Batch
from parmod.utils.nest import leaves, map_nest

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


def as_sequences(rows: Batch, rollout: Batch, envs: np.ndarray, action_width: int) -> Batch:
    """The whole rollouts of `envs`, which is `[..., count]`: `rows` as `[..., time * count]`, and their `STEPS`."""
    time, width = rollout["reward"].shape
    places = np.arange(time)[:, None] * width + envs[..., None, :]
    flat = places.reshape(*envs.shape[:-1], -1)

    def pick(column: np.ndarray, places: np.ndarray = places) -> np.ndarray:
        return column.reshape(time * width, *column.shape[2:]).take(places, 0)

    steps = {"restart": pick(rollout["first"]), "carry": pick(rollout["carry"], places[..., :1, :])}
    steps |= {"action_part": pick(rollout["carry"][..., :action_width])}
    steps |= {"action_before_next_obs": map_nest(lambda column: pick(column, flat), rollout["action"])}
    if {"previous_reward", "env_reward"} <= rollout.keys():
        steps |= {
            "previous_reward": pick(rollout["previous_reward"]),
            "reward_before_next_obs": pick(rollout["env_reward"], flat),
        }
    return map_nest(lambda column: column.take(flat, 0), rows) | {STEPS: steps}

"""The spaces that a file's arrays suggest, where no env states them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest

_MAX_CHOICES = 10_000
_WILD = 20  # times the range of the other actions


def observation_space(observations: Nest, next_obs: Nest) -> gym.Space:
    """`next_obs` may be the same columns again. A goal state is often seen only there."""
    next_columns = dict(nest.named_leaves(next_obs))
    spaces = [
        _obs_part_space(column, next_columns.get(path, column)) for path, column in nest.named_leaves(observations)
    ]
    return _composite(nest.pack_as(observations, spaces))


def action_space(actions: Nest, mask_width: int | None) -> gym.Space:
    """The smallest space that holds the actions. A mask's width also shows choices that were never made."""
    space = _composite(nest.map_nest(_action_part_space, actions))
    if isinstance(space, gym.spaces.Discrete) and mask_width:
        highest = int(space.start + space.n) - 1
        start = int(space.start) if space.n <= mask_width else min(highest - mask_width + 1, int(actions[:].min()))
        return gym.spaces.Discrete(mask_width, start=start)
    if isinstance(space, gym.spaces.MultiDiscrete) and mask_width == space.nvec.size * space.nvec.max():
        return gym.spaces.MultiDiscrete(np.full(space.shape, space.nvec.max()))
    return space


def refuse_wild_actions(
    file: str, actions: Nest, root: str = "actions", place: Callable[[int], str] = "row {}".format
) -> None:
    """One typing error would stretch the guessed bounds until all other actions look the same."""
    for name, column in nest.named_leaves(actions, root):
        if column.dtype.kind != "f" or len(column) < 20:
            continue
        values, trimmed = column[:].reshape(len(column), -1), 1 + len(column) // 200
        low, high = np.sort(values, 0)[[trimmed, -1 - trimmed]].astype(np.float64)
        distance = np.maximum(low - values, values - high)
        is_wild = (high > low) & (distance > _WILD * (high - low)) & np.isfinite(values)
        if is_wild.any():
            row, position = np.argwhere(is_wild)[0]
            raise UsageError(
                f"{file}: the column {name} has {values[row, position]:g} in {place(row)}, where 99% of the rows lie "
                f"from {low[position]:g} to {high[position]:g}. Correct it, or if it is meant, name an env with such "
                "bounds."
            )


def _composite(spaces: Any) -> gym.Space:
    if not isinstance(spaces, dict):
        return spaces
    if spaces.keys() == set(map(str, range(len(spaces)))):
        return gym.spaces.Tuple(_composite(spaces[str(index)]) for index in range(len(spaces)))
    return gym.spaces.Dict({key: _composite(part) for key, part in spaces.items()})


def _holds_single_integers(column: Any) -> bool:
    return column.dtype.kind in "biu" and column.shape[1:] in ((), (1,)) and len(column) > 0


def _discrete(values: np.ndarray) -> gym.Space | None:
    low, high = min(int(values.min()), 0), int(values.max())
    return gym.spaces.Discrete(high - low + 1, start=low) if high - low < _MAX_CHOICES else None


def _obs_part_space(column: Any, next_obs: Any) -> gym.Space:
    if next_obs.dtype.kind not in "biuf":  # reading the steps will refuse it
        next_obs = column
    if _holds_single_integers(column):
        values = np.concatenate([np.ravel(column[:]), np.ravel(next_obs[:])])
        if (np.isfinite(values) & (values == np.rint(values))).all() and (choices := _discrete(values)) is not None:
            return choices
    elif column.dtype == np.uint8 and (next_obs.dtype == np.uint8 or np.isin(next_obs[:], range(256)).all()):
        return gym.spaces.Box(0, 255, column.shape[1:], np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, column.shape[1:] or (1,), np.float32)


def _action_part_space(column: Any) -> gym.Space:
    if _holds_single_integers(column) and (choices := _discrete(column[:])) is not None:
        return choices
    if column.dtype.kind not in "biuf" or not len(column):  # reading the steps will refuse it
        return gym.spaces.Box(-1, 1, column.shape[1:] or (1,), np.float32)
    values = column[:].reshape(len(column), *column.shape[1:] or (1,))
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() < _MAX_CHOICES:
        return gym.spaces.MultiDiscrete(values.max(0).astype(np.int64) + 1)
    values = np.where(np.abs(values) <= np.finfo(np.float32).max, values, 0).astype(np.float32)
    return gym.spaces.Box(values.min(0), values.max(0))

"""The spaces that a file's arrays suggest, where no env states them."""

from typing import Any

import gymnasium as gym
import numpy as np

from parmod.utils import nest
from parmod.utils.nest import Nest

_MOST_CHOICES = 10_000


def observation_space(observations: Nest, following: Nest) -> gym.Space:
    """`following` are the next observations, or the same columns again. A goal is often seen only there."""
    later = dict(nest.named_leaves(following))
    spaces = [_observed(column, later.get(path, column)) for path, column in nest.named_leaves(observations)]
    return _joined(nest.pack_as(observations, spaces))


def action_space(actions: Nest, mask_width: int | None) -> gym.Space:
    """A mask also shows the choices that were never made."""
    space = _joined(nest.map_nest(_spanned, actions))
    if isinstance(space, gym.spaces.Discrete) and mask_width:
        highest = int(space.start + space.n) - 1
        start = int(space.start) if space.n <= mask_width else min(highest - mask_width + 1, int(actions[:].min()))
        return gym.spaces.Discrete(mask_width, start=start)
    if isinstance(space, gym.spaces.MultiDiscrete) and mask_width == space.nvec.size * space.nvec.max():
        return gym.spaces.MultiDiscrete(np.full(space.shape, space.nvec.max()))
    return space


def _joined(spaces: Any) -> gym.Space:
    if not isinstance(spaces, dict):
        return spaces
    if spaces.keys() == set(map(str, range(len(spaces)))):
        return gym.spaces.Tuple(_joined(spaces[str(index)]) for index in range(len(spaces)))
    return gym.spaces.Dict({key: _joined(part) for key, part in spaces.items()})


def _is_one_whole_number(column: Any) -> bool:
    return column.dtype.kind in "biu" and column.shape[1:] in ((), (1,)) and len(column) > 0


def _choices(values: np.ndarray) -> gym.Space | None:
    low, high = min(int(values.min()), 0), int(values.max())
    return gym.spaces.Discrete(high - low + 1, start=low) if high - low < _MOST_CHOICES else None


def _observed(column: Any, following: Any) -> gym.Space:
    if following.dtype.kind not in "biuf":  # which the reading will name
        following = column
    if _is_one_whole_number(column):
        values = np.concatenate([np.ravel(column[:]), np.ravel(following[:])])
        if (np.isfinite(values) & (values == np.rint(values))).all() and (choices := _choices(values)) is not None:
            return choices
    elif column.dtype == np.uint8 and (following.dtype == np.uint8 or np.isin(following[:], range(256)).all()):
        return gym.spaces.Box(0, 255, column.shape[1:], np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, column.shape[1:] or (1,), np.float32)


def _spanned(column: Any) -> gym.Space:
    if _is_one_whole_number(column) and (choices := _choices(column[:])) is not None:
        return choices
    if column.dtype.kind not in "biuf" or not len(column):  # which the reading will name
        return gym.spaces.Box(-1, 1, column.shape[1:] or (1,), np.float32)
    values = column[:].reshape(len(column), *column.shape[1:] or (1,))
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() < _MOST_CHOICES:
        return gym.spaces.MultiDiscrete(values.max(0).astype(np.int64) + 1)
    values = np.where(np.abs(values) <= np.finfo(np.float32).max, values, 0).astype(np.float32)
    return gym.spaces.Box(values.min(0), values.max(0))

"""Action masks, in the shapes that envs give them, as flat arrays of booleans."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from parmod.envs.validation import EnvReader
from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.spaces import Space, Spec

MASK, MASK_METHOD = "action_mask", "action_masks"
LATE_MASK = "gave an action mask only after it had begun without one"
LATE_MASK_ADVICE = (
    "a job's batches cannot gain a column. Give one from the first reset on, even if it allows everything."
)


def flat_mask(mask: Any) -> np.ndarray:
    """A mask as one boolean array. Gymnasium gives a MultiDiscrete's as a tuple of arrays."""
    return _numbers(mask).astype(bool)


def _numbers(mask: Any) -> np.ndarray:
    if isinstance(mask, (tuple, list)) and any(np.iterable(part) for part in mask):
        return np.concatenate([_numbers(part) for part in mask])
    return np.asarray(mask).ravel()


def choices(spaces: Nest) -> int:
    """The width of a flat mask for these action spaces."""
    return sum(space.size if space.kind == "box" else int(space.sizes.sum()) for space in leaves(spaces))


def has_mask_in_obs(spec: Spec) -> bool:
    has_choices = any(space.kind != "box" for space in leaves(spec.action))
    return has_choices and isinstance(spec.obs, dict) and MASK in spec.obs


def with_obs_masks(infos: Any, masks: Nest) -> list[Any]:
    """Each info, with its row of the observations' masks unless it has a mask."""
    return [
        info if info.get(MASK) is not None else {**info, MASK: map_nest(operator.itemgetter(row), masks)}
        for row, info in enumerate(infos)
    ]


class MaskReader:
    def __init__(self, reader: EnvReader, actions: Nest) -> None:
        self._reader, self._actions = reader, actions
        self._is_discrete = isinstance(actions, Space) and actions.kind == "discrete"
        self._choices = choices(actions)

    def read(self, infos: Any, known: np.ndarray | None) -> np.ndarray:
        """`[envs, choices]`, as wide as the `known` masks. An info without a mask allows everything."""
        masks = [None if info.get(MASK) is None else self._flat(self._actions, info[MASK]) for info in infos]
        sizes = [len(mask) for mask in masks if mask is not None]
        if self._is_discrete:
            size = self._choices
        elif known is not None:
            size = known.shape[1]
        else:
            size = sizes[0]
        if wrong := [given for given in sizes if given != size]:
            raise EnvError(f"{self._reader.name} gave an action mask of {wrong[0]} entries, for {size} choices.")
        numbers = np.array([np.ones(size, bool) if mask is None else mask for mask in masks])
        allowed = numbers.astype(bool, copy=False)
        if allowed is not numbers and (allowed != numbers).any():
            if not (numbers >= 0).all():  # as in one that is meant to be added to logits
                self._reader.refuse("gave an action mask with negative numbers or NaN", "1 allows, and 0 forbids.")
            self._reader.warn("gave an action mask that is not all 0 and 1", "whatever is not 0 counts as allowed.")
        return allowed

    def _flat(self, spaces: Nest, mask: Any) -> np.ndarray:
        if mask is None:  # as Gymnasium writes a part that has no mask
            return np.ones(choices(spaces), bool)
        if isinstance(spaces, dict) and isinstance(mask, Mapping):
            if unknown := [key for key in mask if key not in spaces]:
                raise EnvError(f"{self._reader.name} gave an action mask for {unknown[0]!r}, which is no action.")
            return np.concatenate([self._flat(space, mask.get(key)) for key, space in spaces.items()])
        if isinstance(spaces, tuple) and isinstance(mask, tuple) and len(mask) == len(spaces):
            return np.concatenate([self._flat(*pair) for pair in zip(spaces, mask, strict=True)])
        return _numbers(mask)

    def check_obeyed(self, batch: Mapping[str, Any]) -> None:
        """Reports a batch in which the agent took an action that its mask forbids."""
        space, mask = self._actions, batch["mask"]
        if all(leaf.kind == "box" for leaf in leaves(space)):
            self._reader.warn("gives an action mask, but has Box actions", "built-in agents cannot obey it.")
        elif isinstance(space, Space) and mask.shape[-1] == self._choices:
            sizes = space.sizes.ravel()
            chosen = batch["action"].reshape(*mask.shape[:2], -1).astype(np.int64) + sizes.cumsum() - sizes
            if not np.take_along_axis(mask, chosen, -1).all():
                if mask.any(-1).all():
                    self._reader.warn("got an action that its mask forbids", "the agent must obey ctx.mask.")
                else:
                    self._reader.refuse("gave an action mask that allows nothing", "end the episode there instead.")

"""Checks the columns of recorded data, and turns them into the arrays that modules get."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from parmod.utils import nest
from parmod.utils.errors import UsageError, unknown
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, at_choices, choice_sizes

Steps = dict[str, Any]  # consecutive steps, with the columns of a batch, each `[steps, ...]`
MASK, PROBABILITY = "action_mask", "action_probability"  # the latter is the logging policy's, of the action taken
AGENT = ":agent"  # the column with each row's place among a multi-agent env's agents
_ROUNDING = 1e-5  # of a bound's size: float32 and float64 spell it differently


class Rows(NamedTuple):
    """Checks some rows of a file. `place` describes where a row is, such as "episode 3, step 7"."""

    file: str
    place: Callable[[int], str]

    def refuse(self, column: str, problem: str, row: int = 0) -> NoReturn:
        raise UsageError(f"{self.file}, {self.place(row)}: the column {column} {problem}.")

    def _refuse_any(self, column: str, is_bad: np.ndarray, values: np.ndarray, problem: str) -> None:
        if is_bad.any():
            at = tuple(np.argwhere(is_bad)[0])
            self.refuse(column, f"has {values[at]}, {problem}", int(at[0]))

    def numbers(self, column: str, values: Any, shape: tuple[int, ...] | None = ()) -> np.ndarray:
        """Checks for finite numbers in rows of `shape`, or of any shape for None. `()` and `(1,)` count as the same."""
        values = np.asarray(values)
        if values.dtype.kind not in "biuf":
            self.refuse(column, f"must hold numbers, not {values.dtype}")
        if shape is not None and values.shape[1:] != shape:
            if {values.shape[1:], shape} != {(), (1,)}:
                self.refuse(column, f"has rows of the shape {values.shape[1:]}, and needs {shape}")
            values = values.reshape(-1, *shape)
        if values.dtype.kind == "f":
            is_finite = np.abs(values) <= np.finfo(np.float32).max
            self._refuse_any(column, ~is_finite, values, "which is no finite float32")
        return values

    def flags(self, column: str, values: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
        values = self.numbers(column, values, shape)
        self._refuse_any(column, (values != 0) & (values != 1), values, "which is neither true nor false")
        return values.astype(bool)

    def probabilities(self, values: Any) -> np.ndarray:
        name = f"infos/{PROBABILITY}"
        values = self.numbers(name, values).astype(np.float64)
        self._refuse_any(name, (values <= 0) | (values > 1), values, "but must be above 0 and at most 1")
        return values

    def masks(self, values: Any, spaces: Nest, actions: Nest) -> np.ndarray:
        """The action masks, checked against the action of the same row. There may be one more mask than actions."""
        name = f"infos/{MASK}"
        masks = self.flags(name, values, (int(choice_sizes(spaces).sum()),))
        is_allowed = at_choices(masks, spaces, actions).all(1)
        if not is_allowed.all():
            self.refuse("actions", f"has an action that the same row of {name} forbids", int(is_allowed.argmin()))
        return masks

    def in_spaces(self, column: str, values: Nest, spaces: Nest, *, is_action: bool = False) -> Nest:
        pairs = zip(nest.named_leaves(spaces, column), nest.leaves(values), strict=True)
        return nest.pack_as(spaces, [self._in_space(name, part, space, is_action) for (name, space), part in pairs])

    def _in_space(self, column: str, values: Any, space: Space, is_action: bool) -> np.ndarray:
        values = self.numbers(column, values, space.shape)
        outside = f"which is outside {space.source}"
        if space.dtype == np.float32:  # observations may lie beyond their Box, as many envs' do
            if is_action:
                low, high = space.low - _ROUNDING * np.abs(space.low), space.high + _ROUNDING * np.abs(space.high)
                self._refuse_any(column, (values < low) | (values > high), values, outside)
        elif space.kind != "box" or values.dtype != np.uint8:
            from_zero = values - np.asarray(getattr(space.source, "start", 0), np.int64)
            high = 255 if space.kind == "box" else space.high
            self._refuse_any(column, (from_zero < 0) | (from_zero > high) | (from_zero % 1 != 0), values, outside)
            if space.is_image and values.dtype.kind == "f" and values.max() == 1 < space.high.max():
                self.refuse(column, f"has pixels from 0 to 1, and needs those of {space.source}")
            values = from_zero
        return values.astype(space.dtype, copy=False)


def observed_masks(file: str, steps: Steps, actions: Nest) -> Steps:
    """The columns `mask` and `next_mask`, from observations that hold one."""
    name, masks = f"observations/{MASK}", {}
    for column, obs in (("mask", steps["obs"]), ("next_mask", steps["next_obs"])):
        is_by_key = isinstance(obs[MASK], dict) and isinstance(actions, dict) and obs[MASK].keys() == actions.keys()
        parts = nest.leaves([obs[MASK][key] for key in actions] if is_by_key else obs[MASK])
        masks[column] = np.concatenate([part.reshape(len(part), -1) for part in parts], 1) != 0
    if (width := masks["mask"].shape[1]) != (choices := choice_sizes(actions).sum()):
        raise UsageError(f"{file}: the column {name} has {width} entries, for {choices} choices. Name its env.")
    if not at_choices(masks["mask"], actions, steps["action"]).all():
        raise UsageError(f"{file}: the column actions has an action that the same row of {name} forbids.")
    masks["next_mask"] |= ~masks["next_mask"].any(1, keepdims=True)  # games blank it at their end
    return masks


def parts_for(spaces: Nest, column: str, arrays: Mapping[str, Any], missing: Callable[[str], NoReturn]) -> Nest:
    """A column in the structure of `spaces`, from arrays that have names such as `observations/image`."""
    names = [name for name, _ in nest.named_leaves(spaces, column)]
    return nest.pack_as(spaces, [arrays[name] if name in arrays else missing(name) for name in names])


def places_of_agents(source: str, values: np.ndarray, known: list[str]) -> list[int]:
    """Where each of a column's distinct `values` stands among the `known` agents. All are names, or all are places."""
    is_text = values.dtype.kind not in "iuf"
    texts = [value.decode() if isinstance(value, bytes) else str(value) for value in values.tolist()]
    texts = texts if is_text else [text.removesuffix(".0") for text in texts]
    numbers = list(map(str, range(len(known))))
    by_name, by_place = (list(map(keys.index, texts)) if {*texts} <= {*keys} else None for keys in (known, numbers))
    if by_name and by_place and by_name != by_place and not is_text:
        raise UsageError(
            f"{source}: the numbers in the column agents may be names, or places among {', '.join(known)}. Save the "
            "names as text."
        )
    if not (places := by_name or by_place):
        stranger = min(set(texts).difference(known), key=lambda text: (text in numbers, text), default="")
        advice = f" Or give places from 0 to {len(known) - 1} in all rows."
        raise UsageError(f"{source}: " + unknown("agent in the column agents:", stranger, known) + advice)
    return places

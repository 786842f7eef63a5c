"""The columns of the table that a policy learned from, and how their values become the arrays that modules get."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.utils.errors import UsageError, unknown
from parmod.utils.nest import Nest

Categories = list[str] | list[int] | list[float]
NUMBERS, CATEGORIES = "numbers", "categories"
UNKNOWN = -1


def label(value: Any) -> str:
    """Categories are matched by this text, in which 7, 7.0 and "7" are alike."""
    if isinstance(value, (bool, np.bool_)) or (isinstance(value, (float, np.floating)) and value.is_integer()):
        return str(int(value))
    return str(value).strip()


def codes_of(values: Iterable[Any], categories: Iterable[Any]) -> np.ndarray:
    codes = {label(category): code for code, category in enumerate(categories)}
    return np.array([codes.get(label(value), UNKNOWN) for value in values], np.int32)


@dataclass(frozen=True)
class TableSchema:
    """By column, None stands for numbers.

    `obs` has a column's categories. `action` has its value in each choice, so several columns make one Discrete action.
    Modules get all numbers as one Box, and all categories as one MultiDiscrete, since many small arrays would be slow.
    """

    obs: dict[str, Categories | None]
    action: dict[str, Categories | None]

    @property
    def numbers(self) -> list[str]:
        return [column for column, categories in self.obs.items() if categories is None]

    @property
    def categories(self) -> dict[str, Categories]:
        return {column: categories for column, categories in self.obs.items() if categories is not None}

    @property
    def choices(self) -> list[tuple]:
        """The values of each discrete action. A Box has none."""
        return list(zip(*(values or () for values in self.action.values()), strict=True))

    def observation_space(self) -> gym.Space:
        numbers = gym.spaces.Box(-np.inf, np.inf, (len(self.numbers) or 1,), np.float32)
        sizes = [len(categories) for categories in self.categories.values()]
        spaces = self._joined(numbers, gym.spaces.MultiDiscrete(sizes or [1]))
        return gym.spaces.Dict(spaces) if isinstance(spaces, dict) else spaces

    def _joined(self, numbers: Any, categories: Any) -> Nest:
        if self.numbers and self.categories:
            return {CATEGORIES: categories, NUMBERS: numbers}
        return categories if self.categories else numbers

    def packed(self, columns: Mapping[str, np.ndarray], rows: int) -> Nest:
        """A module's observations, from each column's numbers or codes."""

        def stacked(names: Iterable[str], dtype: type) -> np.ndarray:
            return np.stack([columns[name] for name in names] or [np.zeros(rows)], 1).astype(dtype)

        return self._joined(stacked(self.numbers, np.float32), stacked(self.categories, np.int32))

    def encoded_obs(self, given: Any) -> Nest:
        """One observation or a batch, from values by column: a dict, a list of dicts, a DataFrame or one of its rows.

        What is in the modules' form already is returned as it is.
        """
        if isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
            given = {column: [row[column] for row in given] for column in set(given[0]).intersection(*given)}
        if not hasattr(given, "keys"):
            if self.categories and np.asarray(given).dtype.kind not in "iu":
                raise UsageError(f"obs must be a dict or a DataFrame with the columns {', '.join(self.obs)}.")
            return given
        titles = {str(key).strip().casefold(): key for key in list(given.keys())}  # as a table's header is read
        keys = {column: column if column in given else titles.get(column.casefold()) for column in self.obs}
        if lacking := [column for column, key in keys.items() if key is None]:
            if titles.keys() == {NUMBERS, CATEGORIES}:
                return given
            raise UsageError(f"obs lacks {', '.join(lacking)}. The policy reads the columns {', '.join(self.obs)}.")
        given = {column: given[key] for column, key in keys.items()}
        shapes = {column: np.shape(given[column]) for column in self.obs}
        if len(set(shapes.values())) > 1 or len(shape := next(iter(shapes.values()))) > 1:
            raise UsageError(f"The columns of obs must have one value each, or as many each, not the shapes {shapes}.")
        columns = {column: self._encoded(column, np.ravel(given[column])) for column in self.obs}
        packed = self.packed(columns, shape[0] if shape else 1)
        if shape:
            return packed
        return {key: part[0] for key, part in packed.items()} if isinstance(packed, dict) else packed[0]

    def _encoded(self, column: str, values: np.ndarray) -> np.ndarray:
        if (categories := self.obs[column]) is not None:
            if ((codes := codes_of(values, categories)) == UNKNOWN).any():
                stranger = label(values[codes.argmin()])
                raise UsageError(unknown(f"category in the column {column}:", stranger, map(label, categories)))
            return codes
        if values.dtype.kind not in "biuf" and (
            others := [one for one in values.tolist() if not isinstance(one, Real)]
        ):
            raise UsageError(f"The column {column} of obs must hold numbers, not {others[0]!r}.")
        numbers = values.astype(np.float64)
        if not np.isfinite(numbers).all():
            raise UsageError(f"The column {column} of obs holds a NaN or an infinity.")
        return numbers

    def named_actions(self, actions: np.ndarray) -> Any:
        """A batch of a module's actions as an array of the column's values, or with several columns a dict of such."""
        named = {
            column: actions[:, place] if values is None else np.asarray(values)[actions]
            for place, (column, values) in enumerate(self.action.items())
        }
        return named if len(named) > 1 else next(iter(named.values()))

    def encoded_actions(self, named: Any) -> np.ndarray:
        """The other way. A choice that the table never had is UNKNOWN."""
        columns = [named[column] for column in self.action] if len(self.action) > 1 else [named]
        if not self.choices:
            return np.stack(columns, 1).astype(np.float32)
        codes = {tuple(map(label, choice)): code for code, choice in enumerate(self.choices)}
        rows = zip(*columns, strict=True)
        return np.array([codes.get(tuple(map(label, row)), UNKNOWN) for row in rows], np.int32)

    def difference_from(self, other: "TableSchema") -> str:
        """What would give a network's inputs or outputs another meaning, if anything."""
        for mine, theirs in ((self.obs, other.obs), (self.action, other.action)):
            if list(mine) != list(theirs):
                return f"{', '.join(mine)}, not {', '.join(theirs)}"
            if changed := [column for column in mine if mine[column] != theirs[column]]:
                return f"{changed[0]} has other categories"
        return ""

    def described(self) -> str:
        def with_count(column: str, categories: Categories) -> str:
            return f"{column} ({len(categories)} categories)"

        obs = [f"{len(self.numbers)} of numbers"] * bool(self.numbers)
        obs += [with_count(column, categories) for column, categories in self.categories.items()]
        actions = f"{len(self.choices)} choices" if self.choices else "continuous"
        return f"observation columns: {', '.join(obs) or 'none'}; action {', '.join(self.action)}: {actions}"

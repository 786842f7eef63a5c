"""A table as a source of steps."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.datasets import guessed_spaces
from parmod.datasets.columns import PROBABILITY, Rows, Steps
from parmod.datasets.next_rows import RewardTally, with_next_obs
from parmod.datasets.tables.cells import Coded
from parmod.datasets.tables.env_columns import columns_by_part
from parmod.datasets.tables.files import read_table
from parmod.datasets.tables.roles import Roles
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec, has_only_choices
from parmod.utils.table_schema import UNKNOWN, Categories, TableSchema, codes_of

_EPISODE_ID = re.compile(r"episodes?[\W_]*(id|idx|index|no|nr|num|number)?$", re.I)
_BLOCK_CELLS = 500_000
_MOST_COLUMNS, _MOST_CATEGORIES = 10_000, 10_000
_FEW_FRACTIONS, _ROWS_FOR_EACH = 100, 20  # so few distinct actions that are taken so often are choices, such as prices


def _as_list(values: np.ndarray) -> Categories:
    is_whole = values.dtype.kind == "f" and (values == np.rint(values)).all() and np.abs(values).max() < 2**63
    return (values.astype(np.int64) if is_whole else values).tolist()


class Table:
    """`data` is a path or a DataFrame. Its rows are sorted by episode, and then by their order."""

    states_its_spaces = False
    team: Any = None

    def __init__(self, data: Path | Any, roles: Roles, info_keys: Sequence[str] = ()) -> None:
        self._cells, self.roles, self._header = read_table(data, roles, info_keys)
        self.name = self._cells.name
        if len(self.roles.obs) > _MOST_COLUMNS:
            raise UsageError(f"columns.obs may have {_MOST_COLUMNS:,} columns, and has {len(self.roles.obs):,}.")
        self._read: dict[str, np.ndarray | Coded] = {}

    def read_agents(self, known: list[str]) -> list[str]:
        return []

    def _values(self, column: str) -> np.ndarray | Coded:
        if column not in self._read:
            read = self._cells.categories if column in self.roles.categories else self._cells.numbers_or_categories
            self._read[column] = read(column)
        return self._read[column]

    def _categories_of(self, column: str) -> Categories | None:
        if not isinstance(values := self._values(column), Coded):
            return None
        if len(values.values) > _MOST_CATEGORIES:
            raise UsageError(
                f"{self.name}: the column {column} has {len(values.values):,} categories, such as "
                f"{self._cells.shown(column, 0)}, and may have {_MOST_CATEGORIES:,}. Is it an id or a time?"
            )
        return _as_list(values.values)

    def _joint_choices(self, columns: list[Coded]) -> tuple[dict[str, Categories | None], np.ndarray]:
        """Each action column's value in each distinct action, and each row's place among those."""
        codes = columns[0].codes
        for column in columns[1:]:
            codes = Coded.of(codes * len(column.values) + column.codes).codes
        examples = np.zeros(codes.max() + 1, int)
        examples[codes] = np.arange(len(codes))
        values = [_as_list(column.values[column.codes[examples]]) for column in columns]
        return dict(zip(self.roles.action, values, strict=True)), codes

    def _action_choices(self) -> dict[str, Categories | None]:
        """It goes by the values and not by their type, which a spreadsheet does not keep."""
        columns = [self._values(column) for column in self.roles.action]
        numbers = [column for column in columns if not isinstance(column, Coded)]
        choices, codes = self._joint_choices([one if isinstance(one, Coded) else Coded.of(one) for one in columns])
        is_whole, count = all((column == np.rint(column)).all() for column in numbers), codes.max() + 1
        if count <= (_MOST_CATEGORIES if is_whole else min(_FEW_FRACTIONS, len(codes) // _ROWS_FOR_EACH)):
            return choices
        if len(numbers) < len(columns):
            raise UsageError(
                f"{self.name}: the action has categories, and {count:,} distinct values in {len(codes):,} rows, which "
                "are too many to choose among. Round its numbers."
            )
        return dict.fromkeys(self.roles.action)

    @functools.cached_property
    def schema(self) -> TableSchema:
        return TableSchema({column: self._categories_of(column) for column in self.roles.obs}, self._action_choices())

    def schema_like(self, trained: TableSchema) -> TableSchema:
        """A policy's schema under this table's column names, with the actions that only this table has at the end."""
        obs = dict(zip(_paired("obs", self.roles.obs, list(trained.obs)), trained.obs.values(), strict=True))
        names = _paired("action", self.roles.action, list(trained.action))
        if not trained.choices:
            return TableSchema(obs, dict.fromkeys(names))
        here = self._choices_as(TableSchema(obs, dict(zip(names, trained.action.values(), strict=True))))[0]
        new = trained.encoded_actions(_by_column([here[name] for name in names], list(trained.action))) == UNKNOWN
        pairs = zip(names, trained.action.values(), strict=True)
        return TableSchema(obs, {name: [*(known or ()), *compress(here[name], new)] for name, known in pairs})

    def _coded_like(self, column: str, categories: Categories | None) -> Coded:
        is_text = isinstance((categories or [0])[0], str)
        return self._cells.texts(column) if is_text else self._cells.categories(column)

    def _choices_as(self, schema: TableSchema) -> tuple[dict[str, Any], np.ndarray]:
        return self._joint_choices([self._coded_like(column, schema.action[column]) for column in self.roles.action])

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        if (schema := self.schema).choices:
            return schema.observation_space(), gym.spaces.Discrete(len(schema.choices))
        actions = self._numbers(list(schema.action)).astype(np.float32)
        return schema.observation_space(), gym.spaces.Box(actions.min(0), actions.max(0))

    def refuse_wild_actions(self) -> None:
        for column in self.roles.action * (not self.schema.choices):
            guessed_spaces.refuse_wild_actions(self.name, self._cells.numbers(column), column, self._cells.place)

    def _numbers(self, columns: Sequence[str]) -> np.ndarray:
        return np.stack([self._cells.numbers(column) for column in columns], 1)

    def _by_schema(self, schema: TableSchema) -> tuple[Nest, np.ndarray]:
        columns = {column: self._cells.numbers(column).astype(np.float32) for column in schema.numbers}
        for column, categories in schema.categories.items():
            found = self._coded_like(column, categories)
            columns[column] = codes_of(found.values, categories)[found.codes]
            problem = "which the policy's own table did not have, so it cannot act there. Leave out such episodes"
            self._cells.refuse_any(column, columns[column] == UNKNOWN, problem)
        obs = schema.packed(columns, len(self._cells))
        if not schema.choices:
            return obs, self._numbers(list(schema.action)).astype(np.float32)
        choices, codes = self._choices_as(schema)
        return obs, schema.encoded_actions(_by_column([choices[name] for name in schema.action], schema.action))[codes]

    def _in_env_spaces(self, columns: Sequence[str], spaces: Nest, root: str) -> Nest:
        rows, parts = Rows(self.name, self._cells.place), []
        pairs = zip(columns_by_part(columns, spaces, root).values(), nest.leaves(spaces), strict=True)
        for names, space in pairs:
            values = self._numbers(names).reshape(-1, *space.shape)
            parts.append(rows.in_spaces(" or ".join(names[:8]), values, space, is_action=root == "action"))
        return nest.pack_as(spaces, parts)

    def _sorted_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in the order of their steps, and which of those end an episode."""
        cells, roles = self._cells, self.roles
        if not roles.episode:
            return np.arange(len(cells)), np.ones(len(cells), bool)
        episodes = cells.ids(roles.episode)
        times = cells.ranks(roles.order) if roles.order else np.arange(len(cells))
        order = np.lexsort((times, episodes))
        is_last = np.diff(episodes[order], append=-1) != 0
        if len(repeats := np.flatnonzero((times[order[1:]] == times[order[:-1]]) & ~is_last[:-1])):
            first, second = order[repeats[0] : repeats[0] + 2]
            step = f"{cells.shown(str(roles.order), second)} of the episode {cells.shown(roles.episode, second)}"
            cells.refuse(str(roles.order), second, f"repeats the step {step}, which is also in {cells.place(first)}")
        return order, is_last

    def _terminations(self, order: np.ndarray, is_last: np.ndarray) -> np.ndarray:
        if not (column := self.roles.terminated):
            return is_last
        terminated = self._cells.flags(column)[order]
        if (is_early := terminated & ~is_last).any():
            early = int(is_early.argmax())
            later = self._cells.place(order[early + 1])
            self._cells.refuse(column, order[early], f"is true, but its episode goes on in {later}")
        return terminated

    def _probabilities(self, column: str) -> np.ndarray:
        values = self._cells.numbers(column)
        self._cells.refuse_any(column, values == 0, "but the action was taken. Was a small probability rounded?")
        self._cells.refuse_any(column, (values < 0) | (values > 1), "which is no probability")
        return values

    def _columns(self, spec: Spec, info_keys: Sequence[str]) -> Steps:
        """In the table's own order of rows."""
        roles = self.roles
        if spec._table:
            obs, action = self._by_schema(spec._table)
        else:
            obs = self._in_env_spaces(roles.obs, spec.obs, "obs")
            action = self._in_env_spaces(roles.action, spec.action, "action")
        columns = {"obs": obs, "action": action, "reward": self._cells.numbers(str(roles.reward)).astype(np.float32)}
        if roles.probability and not has_only_choices(spec.action):
            raise UsageError(
                f"{self.name}: columns.probability is for discrete actions, and {', '.join(roles.action)} is taken "
                "to be continuous. Leave it out, or name the action in columns.categories."
            )
        columns |= {PROBABILITY: self._probabilities(roles.probability)} if roles.probability else {}
        return columns | {key: self._cells.numbers(key) for key in info_keys}

    def observation_rows(self) -> Iterator[dict[str, Any]]:
        """Each step's `columns.obs` with the table's own values, which float32 would round."""
        order, columns = self._sorted_rows()[0], {column: self._values(column) for column in self.roles.obs}
        size = max(_BLOCK_CELLS // len(self.roles.names_of()), 1)
        for rows in (order[start : start + size] for start in range(0, len(order), size)):
            block = [one.values[one.codes[rows]] if isinstance(one, Coded) else one[rows] for one in columns.values()]
            for *values, _ in zip(*map(_as_list, block), rows, strict=True):
                yield dict(zip(columns, values, strict=True))

    def steps(self, spec: Spec, info_keys: Sequence[str], *, keeps_cut_rows: bool = False) -> Iterator[Steps]:
        unnamed = [name for name in self._header if name not in self.roles.names_of()]
        if not self.roles.episode and (alike := list(filter(_EPISODE_ID.search, unnamed))):
            raise UsageError(
                f"{self.name} has the column {alike[0]}, but each row would be an episode of its own. Set "
                f"columns.episode={alike[0]}, or rename that column if it means something else."
            )
        columns, (order, is_last) = self._columns(spec, info_keys), self._sorted_rows()
        terminated = self._terminations(order, is_last)
        truncated, tally = is_last & ~terminated, RewardTally()
        size = max(_BLOCK_CELLS // len(self.roles.names_of()), 1)
        for start in range(0, len(order), size):
            span = slice(start, start + size + 1)  # with the next row
            rows = nest.rows_at(columns, order[span]) | {"terminated": terminated[span], "truncated": truncated[span]}
            count = min(size, len(order) - start)
            yield tally.add(rows, count, with_next_obs(rows, count, keeps_cut_rows=keeps_cut_rows))
        tally.report(
            f"in {self.name} is in the last rows of episodes that were cut, which have no next observation.",
            f"Make {self.roles.terminated} true there if the task ends there, or leave out columns.terminated.",
            truncated.mean(),
        )


def _by_column(columns: list[Any], names: Any) -> Any:
    return dict(zip(names, columns, strict=True)) if len(columns) > 1 else columns[0]


def _paired(role: str, here: Sequence[str], trained: list[str]) -> list[str]:
    """This table's column for each of the policy's: the same names, or else others in the same places."""
    if set(trained) == set(here):
        return trained
    pairs = zip(here, trained, strict=False)
    if len(here) != len(trained) or any(one != other and (one in trained or other in here) for one, other in pairs):
        raise UsageError(
            f"columns.{role} has {', '.join(here) or 'none'}, and the policy has {', '.join(trained)}. "
            "Give those, or as many others in the same order."
        )
    return list(here)

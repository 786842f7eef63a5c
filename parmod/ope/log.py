"""Logged episodes, and what the policy under evaluation would have done in them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from parmod.utils import nest
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, Spec, has_only_choices, leaves_like

_CHUNK_ROWS = 4_096


@dataclass(frozen=True)
class Log:
    """Whole episodes, one after another, with a row for each step. `probability` is the logging policy's, if known."""

    spec: Spec
    lengths: np.ndarray
    obs: Nest
    action: Nest
    reward: np.ndarray
    probability: np.ndarray | None = None
    mask: np.ndarray | None = None

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @functools.cached_property
    def episode(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def time(self) -> np.ndarray:
        return np.arange(len(self.reward)) - self.starts[self.episode]

    @functools.cached_property
    def is_last(self) -> np.ndarray:
        return self.time == self.lengths[self.episode] - 1

    @functools.cached_property
    def horizon(self) -> int:
        return int(self.lengths.max())

    @functools.cached_property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.reward.astype(np.float64), self.starts)

    def rows_of(self, episodes: np.ndarray) -> np.ndarray:
        return rows_of_episodes(self.starts, self.lengths, episodes)

    def only(self, episodes: np.ndarray) -> "Log":
        rows, names = self.rows_of(episodes), ("obs", "action", "reward", "probability", "mask")
        columns = {name: nest.rows_at(column, rows) for name in names if (column := getattr(self, name)) is not None}
        return replace(self, lengths=self.lengths[episodes], **columns)

    def folds(self, count: int, most_rows: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each episode's fold, and for each fold the rows to fit on: those of some of its episodes."""
        order = np.random.default_rng(0).permutation(len(self.lengths))
        count = min(count, len(order))
        fitted = order[: max(np.searchsorted(self.lengths[order].cumsum(), most_rows), count)]
        return order.argsort() % count, [self.rows_of(np.sort(fitted[fold::count])) for fold in range(count)]


def rows_of_episodes(starts: np.ndarray, lengths: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    counts = lengths[episodes]
    return np.arange(counts.sum()) + np.repeat(starts[episodes] - (counts.cumsum() - counts), counts)


def chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))


def flat(spaces: Nest, values: Nest) -> np.ndarray:
    return np.concatenate([part.reshape(len(part), -1) for part in leaves_like(spaces, values)], 1)


class Choices(NamedTuple):
    """Discrete actions as codes below `size`.

    `target` has the evaluated policy's code for each row, or else `[rows, size]` probabilities.
    """

    size: int
    logged: np.ndarray
    target: np.ndarray

    @classmethod
    def of(cls, log: Log, target: Nest) -> "Choices | None":
        """None unless all actions are discrete. The last code stands for any action outside the log's space."""
        spaces = log.spec.action
        if not has_only_choices(spaces):
            return None
        if isinstance(spaces, Space) and spaces.kind == "discrete":
            outside = int(spaces.sizes)
            codes = target if target.ndim > 1 else np.where((target < 0) | (target > outside), outside, target)
            return cls(outside + 1, log.action, codes)
        distinct, codes = np.unique(
            np.concatenate([flat(spaces, log.action), flat(spaces, target)]), False, True, axis=0
        )
        return cls(len(distinct), *np.split(codes.ravel(), 2))

    def expected(self, table: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The mean of a `[size, ...]` table under the evaluated policy."""
        return table[self.target[rows]] if self.target.ndim == 1 else self.target[rows].astype(table.dtype) @ table

    @property
    def probability(self) -> np.ndarray:
        """The evaluated policy's, of each logged action."""
        if self.target.ndim == 1:
            return (self.target == self.logged).astype(np.float64)
        return np.take_along_axis(self.target, self.logged[:, None], 1)[:, 0]

    @property
    def never_logged(self) -> np.ndarray:
        """In each row, the probability that the evaluated policy takes an action which the log has nowhere."""
        is_absent = np.bincount(self.logged, minlength=self.size) == 0
        return self.expected(is_absent.astype(np.float64), np.arange(len(self.logged)))

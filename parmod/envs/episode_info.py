"""Reduces the values in an env's step infos to one for each episode and key."""

import difflib
import logging
import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from parmod.envs.validation import EnvReader, as_numbers
from parmod.utils.errors import EnvError

logger = logging.getLogger(__name__)
REDUCTIONS: dict[str, Any] = {
    "last": lambda _, value: value,
    "sum": operator.add,
    "mean": operator.add,
    "max": max,
    "min": min,
}
EpisodeInfo = dict[str, float | None]  # None where no step gave the key
_EPISODE_FIELDS = 6


def split_episode(fields: tuple) -> tuple[tuple, EpisodeInfo]:
    """The fields of an Episode, and its info. Modules may store Episodes, which must not depend on what is logged."""
    return tuple(fields[:_EPISODE_FIELDS]), fields[_EPISODE_FIELDS] if len(fields) > _EPISODE_FIELDS else {}


def agent_returns(fields: tuple) -> dict[str, tuple[float, bool]]:
    """In an env with several agents: the return of each that took part, and whether a frozen version played it."""
    return fields[_EPISODE_FIELDS + 1] if len(fields) > _EPISODE_FIELDS + 1 else {}


def with_empty_sums(info: EpisodeInfo, reductions: Mapping[str, str]) -> EpisodeInfo:
    """An event that never happened counts as 0 towards its sum, and has no last, mean or extreme value."""
    kept = {key: value for key, value in info.items() if key in reductions}
    return {key: 0.0 if value is None and reductions[key] == "sum" else value for key, value in kept.items()}


def warn_of_missing_key(key: str, env_name: str, episodes: int) -> None:
    logger.warning(
        "log_info names %r, but no step of %s has had it in its info, in %d episodes.", key, env_name, episodes
    )


def look_up(info: Any, key: str) -> Any:
    """The info's value, or None. Dots lead into nested dicts, unless the info has the key as it stands."""
    if key in info or "." not in key:
        return info.get(key)
    outer, _, inner = key.partition(".")
    return look_up(info[outer], inner) if isinstance(info.get(outer), Mapping) else None


def _reduced_runs(values: np.ndarray, starts: np.ndarray, reduction: str) -> list[tuple[float, int]]:
    """Each run's total and the number of its steps that have a value, which a NaN is not."""
    values = values.astype(np.float64)
    is_given = ~np.isnan(values)
    if reduction == "last":
        totals = values[np.maximum.reduceat(np.arange(len(values)) * is_given, starts)]
    elif reduction in ("max", "min"):
        totals = (np.fmax if reduction == "max" else np.fmin).reduceat(values, starts)
    else:
        totals = np.add.reduceat(np.where(is_given, values, 0), starts)
    return list(zip(totals.tolist(), np.add.reduceat(is_given, starts).tolist(), strict=True))


class InfoTotals:
    """For each key and env, the running value and the number of steps that gave one."""

    def __init__(self, reductions: Mapping[str, str], envs: int, reader: EnvReader) -> None:
        self.reductions, self._reader = dict(reductions), reader
        self._totals: dict[str, list[Any]] = {key: [(0.0, 0)] * envs for key in reductions}
        self._unseen = set(reductions)
        self.outer_keys = list(dict.fromkeys(name for key in reductions for name in (key, key.partition(".")[0])))

    def add(self, infos: Iterable[Any]) -> None:
        """One step's info of each env."""
        for row, info in enumerate(infos):
            for key in self.reductions:
                value = look_up(info, key)
                if value is not None and not math.isnan(number := self._number(key, value)):
                    self._merge(key, row, number, 1)

    def values(self, infos: Iterable[Any], keys: Sequence[str]) -> np.ndarray:
        """One step's `[envs, keys]`, with NaN where an info lacks a key."""
        rows = [[(key, look_up(info, key)) for key in keys] for info in infos]
        return np.array(
            [[math.nan if value is None else self._number(key, value) for key, value in row] for row in rows]
        )

    def _merge(self, key: str, row: int, value: float, steps: int) -> None:
        """`value` is the reduction of so many steps."""
        if steps and (earlier := self._totals[key][row]) is not None:
            total, count = earlier
            self._totals[key][row] = REDUCTIONS[self.reductions[key]](total, value) if count else value, count + steps
            self._unseen.discard(key)

    def adder_of_runs(self, columns: Mapping[str, np.ndarray], starts: np.ndarray) -> Callable[[int, int], None]:
        """For flat columns that `starts` cut into runs of steps: the function that adds a run to an env's episode."""
        reduced = {key: _reduced_runs(values, starts, self.reductions[key]) for key, values in columns.items()}

        def add(run: int, row: int) -> None:
            for key, runs in reduced.items():
                self._merge(key, row, *runs[run])

        return add

    def _number(self, key: str, value: Any) -> float:
        if isinstance(value, (int, float)):
            return float(value)
        if (array := as_numbers(value)) is None or array.size != 1:
            advice = "Take it out of log_info."
            if isinstance(value, dict):
                advice = f"Name one of its entries, as in {key}.{next(iter(value), '')}."
            raise EnvError(
                f"log_info needs one number, but {self._reader.name}'s {key!r} is {reprlib.repr(value)}. {advice}"
            )
        return float(array.item())

    def take(self, row: int) -> EpisodeInfo:
        """Ends an env's episode, and returns its reduced values."""
        info: EpisodeInfo = {}
        for key, totals in self._totals.items():
            if totals[row] is not None:
                total, count = totals[row]
                if count and self.reductions[key] == "mean":
                    total /= count
                info[key] = total if count else None
            totals[row] = 0.0, 0
        return info

    def check_spelling(self, offered: Iterable[Any]) -> None:
        """Warns of a key that was never given, if `offered`, the keys of an episode's last info, has a similar one."""
        if self._unseen:
            others = {str(name) for name in offered if not str(name).startswith("_")} - set(self.outer_keys)
            for key in sorted(self._unseen):
                for near in difflib.get_close_matches(key, others, n=1, cutoff=0.8):
                    self._reader.warn(f"gave no {key!r} for log_info in a whole episode", f"did you mean {near!r}?")

    def get_state(self) -> dict[str, Any]:
        return {key: (self.reductions[key], list(totals)) for key, totals in self._totals.items()}

    def set_state(self, state: Mapping[str, Any], has_ended: Iterable[bool]) -> None:
        """A key that was added since is left out of the episodes under way, as their earlier steps are unknown."""
        for key, reduction in self.reductions.items():
            if key in state and state[key][0] == reduction:
                self._totals[key] = list(state[key][1])
            else:
                self._totals[key] = [(0.0, 0) if is_over else None for is_over in has_ended]

"""Asks a plain function what it would have done at each row of a log."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from parmod.ope.log import Log
from parmod.utils import nest
from parmod.utils.errors import UsageError, unknown
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, Spec
from parmod.utils.table_schema import label

_ROWS_AT_ONCE = 4_096
_SLACK = 1e-3  # by which probabilities may miss a sum of 1


def function_actions(policy: Callable[[Any], Any], observations: Iterator[Any], spec: Spec) -> tuple[Nest, str]:
    """Its actions as modules have them. If it gives probabilities, those, with a last column for unknown actions.

    The text names one such action, if there is any.
    """
    reader = _Choices(spec) if isinstance(spec.action, Space) and spec.action.kind == "discrete" else None
    parts = []
    while some := list(itertools.islice(observations, _ROWS_AT_ONCE)):
        try:
            answers = [copy.copy(policy(obs)) for obs in some]  # it may reuse its array
        except KeyError as error:
            if spec._table:
                error.add_note(f"The policy gets a dict of columns.obs: {', '.join(spec._table.obs) or 'none'}.")
            raise
        parts.append(reader.read(answers) if reader else as_actions(spec, answers))
    return (reader.joined(parts), reader.stranger) if reader else (nest.concatenate(parts), "")


def env_observations(log: Log) -> Iterator[Any]:
    """One at a time, as an env would give them."""
    obs = nest.map_nest(lambda space, part: part if space.kind == "box" else space.to_env(part), log.spec.obs, log.obs)
    return (nest.rows_at(nest.read_only(obs), row) for row in range(len(log.reward)))


def as_actions(spec: Spec, answers: list[Any]) -> Nest:
    if spec._table and isinstance(answers[0], Mapping):
        answers = [[answer.get(column) for column in spec._table.action] for answer in answers]

    def stacked(space: Space, *values: Any) -> np.ndarray:
        array = np.array(values, np.float64).reshape(len(values), *space.shape)
        if not np.isfinite(array).all():
            raise ValueError("It is not finite")
        if space.kind != "box" and (array % 1).any():
            raise ValueError(f"It is no whole number: {array[array % 1 != 0][0]:g}")
        return array.astype(np.float32) if space.kind == "box" else space.from_env(array)

    try:
        return nest.map_nest(stacked, spec.action, *answers)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UsageError(f"The policy must return an action like those of {spec.action_space}. {error}.") from None


class _Choices:
    """Reads an answer as one of the log's actions, as probabilities by action, or as one for each action in order."""

    def __init__(self, spec: Spec) -> None:
        self._columns = list(spec._table.action) if spec._table else []
        self._names = spec.action_names or spec.action.to_env(np.arange(spec.action.sizes)).tolist()
        self._codes = {self._key(name): code for code, name in enumerate(self._names)}
        self.stranger = ""

    def _key(self, action: Any) -> Any:
        return tuple(map(label, action)) if isinstance(action, tuple) else label(action)

    def _code(self, action: Any) -> int:
        if (key := self._key(action)) not in self._codes and not self.stranger:
            self.stranger = unknown("action", key, map(str, self._codes))
        return self._codes.get(key, len(self._names))

    def _is_action(self, answer: Any) -> bool:
        if len(self._columns) > 1:
            return isinstance(answer, tuple) or (isinstance(answer, Mapping) and answer.keys() == {*self._columns})
        return not isinstance(answer, Mapping) and np.ndim(answer) == 0

    def _action_code(self, answer: Any) -> int:
        if answer is None:
            raise UsageError("The policy returned None. It must return an action, or probabilities of actions.")
        is_by_column = isinstance(answer, Mapping)
        return self._code(tuple(answer[column] for column in self._columns) if is_by_column else answer)

    def read(self, answers: list[Any]) -> np.ndarray:
        if all(map(self._is_action, answers)):
            return np.array(list(map(self._action_code, answers)), np.int32)
        probabilities = np.zeros((len(answers), len(self._names) + 1))
        for row, answer in zip(probabilities, answers, strict=True):
            try:
                self._fill(row, answer)
            except (TypeError, ValueError):
                raise self._refusal(answer) from None
        sums = probabilities.sum(1, keepdims=True)
        if not (is_valid := (np.abs(sums[:, 0] - 1) <= _SLACK) & (probabilities >= 0).all(1)).all():
            raise self._refusal(answers[is_valid.argmin()])
        return probabilities / sums

    def _fill(self, row: np.ndarray, answer: Any) -> None:
        if self._is_action(answer):
            row[self._action_code(answer)] = 1
        elif hasattr(answer, "items"):
            for action, probability in answer.items():
                row[self._code(action)] += probability
        else:
            row[:-1] = np.reshape(answer, len(self._names))

    def _refusal(self, answer: Any) -> UsageError:
        shown = ", ".join(map(str, self._names[:20])) + ", ..." * (len(self._names) > 20)
        return UsageError(
            f"The policy returned {answer!r:.200}. It must return an action, or probabilities that sum to 1: a dict by "
            f"action, or a list with one for each of the log's {len(self._names)} actions, {shown}."
        )

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        if any(part.ndim > 1 for part in parts):
            codes = np.arange(len(self._names) + 1)
            parts = [part if part.ndim > 1 else np.float64(part[:, None] == codes) for part in parts]  # type: ignore[misc]
        return np.concatenate(parts)

"""Turns what an env returns into arrays, and names the env and the field in any mistake.

A value that cannot be read, or would not reach a module as it was given, is an error. A Box's value outside its bounds
does reach the modules, so that is a warning, given once.
"""

import logging
import re
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest, named_leaves
from parmod.utils.spaces import Space, leaves_like

logger = logging.getLogger(__name__)
_FIELDS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}
_FALSE = frozenset(map(id, (False, np.False_)))
_FLOAT64, _BOOL = np.dtype(np.float64), np.dtype(bool)
_ONE_HOT = ("discrete", "multi_discrete")
_OLD_API = "If it was written for the old Gym API, port it to Gymnasium's, or wrap it with Shimmy."


def _describe(value: Any) -> str:
    return f"an array of shape {value.shape}" if getattr(value, "ndim", 0) else reprlib.repr(value)


class EnvReader:
    """Reads and checks the results of the env called `name`, whose observations have `spaces`."""

    def __init__(self, name: str, spaces: Nest, *, is_strict: bool = True) -> None:
        self.name, self._spaces, self.is_strict = name, spaces, is_strict
        self._topics: set[str] = set()
        self._bounded = {path: space for path, space in named_leaves(spaces, "obs") if _has_checkable_bounds(space)}
        self._has_choices = any(space.kind in _ONE_HOT for space in self._bounded.values())

    def tell(self, topic: str, detail: str, level: int = logging.INFO) -> None:
        """Logs each topic once."""
        if topic not in self._topics:
            self._topics.add(topic)
            logger.log(level, "%s %s: %s", self.name, topic, detail)

    def warn(self, mistake: str, detail: str) -> None:
        self.tell(mistake, detail, logging.WARNING)

    def refuse(self, mistake: str, detail: str) -> None:
        """Raises. A job that began when this was only a warning must still resume, so there it warns."""
        if self.is_strict:
            raise EnvError(f"{self.name} {mistake}: {detail}")
        self.warn(mistake, detail)

    def blame(self, error: BaseException, method: str) -> NoReturn:
        """Raises what a call of the env raised, with the env's name, or an EnvError for a common mistake."""
        if isinstance(error, SystemExit):
            raise EnvError(f"{self.name} called sys.exit({error.code!r}) in {method}().") from None
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_library = modules[-1].startswith(("gymnasium.", "parmod.envs."))
        if "gymnasium.vector.utils.space_utils" in modules and str(error).startswith("Cannot cast"):
            raise EnvError(f"{self.name} returned obs that does not fit its space's dtype: {error}.") from None
        if is_library and isinstance(error, TypeError) and re.search("keyword argument '(seed|options)'", str(error)):
            raise EnvError(f"{self.name}'s reset() must take seed and options. {_OLD_API}") from None
        if is_library and isinstance(error, (TypeError, ValueError)) and "unpack" in str(error):
            raise self._wrong_fields(method, f"something else ({error})") from None
        error.add_note(f"Raised by the env {self.name}.")
        raise error

    def _wrong_fields(self, method: str, got: str) -> EnvError:
        return EnvError(f"{self.name}'s {method}() must return ({', '.join(_FIELDS[method])}), not {got}. {_OLD_API}")

    def check_fields(self, results: Sequence[Any], method: str) -> None:
        count = len(_FIELDS[method])
        for result in results:
            if not isinstance(result, (tuple, list)):
                raise self._wrong_fields(method, _describe(result))
            if len(result) != count:
                raise self._wrong_fields(method, f"{len(result)} values")
            if type(result[-1]) is not dict and not isinstance(result[-1], Mapping):
                hint = f" {_OLD_API}" if method == "reset" else ""
                raise EnvError(
                    f"{self.name}'s {method}() must return a dict as info, not {_describe(result[-1])}.{hint}"
                )

    def steps(self, results: list[Any]) -> tuple[Any, ...]:
        """The five fields of each env's step, stacked. The usual types have a fast path, as this runs at every step."""
        count = len(results)
        for result in results:
            if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
                self.check_fields(results, "step")
                break
        observations, reward, terminated, truncated, infos = zip(*results)  # noqa: B905
        next_obs = self.observations(observations)
        if not _FALSE.issuperset(map(id, terminated + truncated)):
            return next_obs, *self.outcomes(reward, terminated, truncated, count=count), infos
        reward_array = self._numbers("reward", reward, count, _FLOAT64)
        return next_obs, reward_array, np.zeros(count, _BOOL), np.zeros(count, _BOOL), infos

    def outcomes(self, *columns: Any, count: int) -> list[np.ndarray]:
        """The rewards, terminated and truncated of `count` envs, as fresh `[envs]` arrays."""
        reward, terminated, truncated = columns
        return [
            self._numbers("reward", reward, count, np.float64),
            self._numbers("terminated", terminated, count, bool),
            self._numbers("truncated", truncated, count, bool),
        ]

    def _numbers(self, field: str, values: Any, count: int, dtype: Any) -> np.ndarray:
        array = as_numbers(values)
        if array is None or array.shape != (count,):
            if not hasattr(values, "__len__") or len(values) != count:
                raise EnvError(f"{self.name} returned {_describe(values)} as {field}, for {count} envs.")
            array = np.array([self._coerced(field, value, (), "one number") for value in values])
        return array if array.dtype is dtype else array.astype(dtype, copy=False)

    def observations(self, values: Sequence[Any]) -> Nest:
        """One observation of each env, stacked into fresh arrays."""
        if type(self._spaces) is Space:
            return self._array(self._spaces, values, "obs")
        return self._stacked(self._spaces, values, "obs", is_batch=False)

    def batch_of_observations(self, batch: Any) -> Nest:
        return self._stacked(self._spaces, batch, "obs", is_batch=True)

    def _stacked(self, spaces: Nest, values: Any, path: str, is_batch: bool) -> Nest:
        if isinstance(spaces, Space):
            return self._array(spaces, values, path)
        parts = {}
        for key, part_spaces in spaces.items() if isinstance(spaces, dict) else enumerate(spaces):
            part = self._part(values, key, path) if is_batch else [self._part(value, key, path) for value in values]
            parts[key] = self._stacked(part_spaces, part, f"{path}/{key}", is_batch)
        first = values if is_batch else values[0]
        if len(first) > len(spaces):
            extra = [key for key in first if key not in spaces] if isinstance(spaces, dict) else "its last parts"
            report = self.refuse if "action_mask" in extra else self.warn
            report(f"returned more in {path} than its space declares", f"no module will see {extra}.")
        return parts if isinstance(spaces, dict) else tuple(parts.values())

    def _part(self, value: Any, key: Any, path: str) -> Any:
        try:
            return value[key]
        except (IndexError, KeyError, TypeError, ValueError):
            got = f"only {list(value)}" if isinstance(value, Mapping) else _describe(value)
            raise EnvError(f"{self.name} returned no {path}/{key}, which its space declares. It gave {got}.") from None

    def _array(self, space: Space, values: Any, path: str) -> np.ndarray:
        array = as_numbers(values)
        if array is None or not array.ndim or array.shape[1:] != space.shape:
            rows = values if np.iterable(values) else [values]
            array = np.array([self._coerced(path, value, space.shape, f"a value of {space.source}") for value in rows])
        if space.kind == "box" and array.dtype is space.dtype and array.shape[1:] == space.shape:
            return array
        if array.dtype != space.dtype and space.dtype.kind != "f":
            with np.errstate(invalid="ignore"):
                exact, array = array, array.astype(space.dtype)
            if (is_lost := array != exact).any():
                self.refuse(
                    f"returned {path} that does not fit {space.source.dtype}",
                    f"{exact[is_lost][0]} reads as {array[is_lost][0]} in {space.source}. Declare a Box of floats, or "
                    "return whole numbers that fit.",
                )
        return space.from_env(array, copy=None)

    def _coerced(self, field: str, value: Any, shape: tuple[int, ...], wanted: str) -> np.ndarray:
        """One env's value as an array of `shape`. An array of one element counts as that element."""
        try:
            has_none = any(item is None for item in np.array(value, object).flat)
            array = None if has_none else np.array(value, np.float64)
        except (TypeError, ValueError):
            array = None
        if array is None or not (array.shape == shape or array.size == np.prod(shape) == 1):
            raise EnvError(f"{self.name} returned {_describe(value)} as {field}, which must be {wanted}.")
        return array.reshape(shape)

    def check_bounds(self, batch: Mapping[str, Any]) -> None:
        """Runs once a rollout. It skips terminal observations, which often lie just outside and are never used."""
        self._check_values(batch["obs"], ..., ("box", "multi_binary", *_ONE_HOT))

    def check_choices(self, obs: Nest, rows: Any = ...) -> None:
        """Checks discrete observations at a step of an evaluation, which has no rollouts."""
        if self._has_choices:
            self._check_values(obs, rows, _ONE_HOT)

    def _check_values(self, obs: Nest, rows: Any, kinds: tuple[str, ...]) -> None:
        if not self._bounded:
            return
        paths = [path for path, _ in named_leaves(self._spaces, "obs")]
        for path, column in zip(paths, leaves_like(self._spaces, obs), strict=True):
            if (space := self._bounded.get(path)) is None or space.kind not in kinds:
                continue
            values = column[rows]
            if (is_outside := (values < space.low) | (values > space.high)).any():
                value = (values + getattr(space.source, "start", 0))[is_outside][0]
                mistake, detail = f"returned {path} outside its space", f"{value:g} is not in {space.source}."
                if space.kind in _ONE_HOT:
                    self.refuse(mistake, f"{detail} All such values look alike to a network, so declare them.")
                else:
                    self.warn(mistake, detail)
                del self._bounded[path]

    def success(self, info: Mapping[str, Any]) -> bool | None:
        """The info's `is_success` or `success`, if any. With a flag for each of several goals, all must be true."""
        key = "success" if info.get("is_success") is None else "is_success"
        value = info.get(key)
        if value is None or isinstance(value, (bool, np.bool_)):
            return None if value is None else bool(value)
        numbers = as_numbers(list(value.values()) if isinstance(value, Mapping) else value)
        if numbers is None or not numbers.size or not ((numbers == 0) | (numbers == 1)).all():
            advice = "it must be true or false. Give any other value another name, which log_info can report."
            self.refuse(f"gave {reprlib.repr(value)} as {key}" if self.is_strict else f"gave an odd {key}", advice)
        return bool(value if numbers is None else numbers.all())


def as_numbers(values: Any) -> np.ndarray | None:
    """A fresh numeric array, or None if the values do not make one."""
    try:
        array = np.array(values)
    except ValueError:
        return None
    return array if array.dtype.kind in "fiub" else None


def _has_checkable_bounds(space: Space) -> bool:
    if space.dtype == np.uint8:
        return bool(space.low.any() or (space.high < 255).any())
    return bool(np.isfinite(space.low).any() or np.isfinite(space.high).any())

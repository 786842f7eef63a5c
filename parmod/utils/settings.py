"""Settings are frozen dataclasses. This declares their fields and turns what people type into their values."""

import dataclasses
import datetime
import json
import math
import numbers
import re
import types
import typing
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal, TypeVar

import numpy as np

from parmod.utils.errors import UsageError, unknown
from parmod.utils.limits import NESTING

T = TypeVar("T")

_NUMBER = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?(?:\d+(?:_\d+)*)?|\.\d+)(?:e[+-]?\d{1,3})?)\s?([kmg]?)", re.I)
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SYNONYMS = (("false", "no", "off", "none", "null"), ("true", "yes", "on"))
_PLAIN = (type(None), int, float, str, tuple, list, dict)
_EXPECTED = {
    bool: "true or false",
    int: "a whole number, such as 64, 100_000, 100k or 1e6",
    float: "a number, such as 0.99 or 3e-4",
    str: "text",
}


def setting(
    default: T,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    above: float | None = None,
    was: Any = dataclasses.MISSING,
    needs: str | None = None,
) -> T:
    """Declare a field of a `Config`. `low` and `high` are inclusive bounds; `above` is an exclusive one.

    `was` is for a setting that is added later: it is the value of jobs that were stored without it.
    `needs` is for parmod's own settings, and names the one that must be on for this one to act.
    """
    options: dict[str, Any] = {"metadata": {"help": help, "low": low, "high": high, "above": above, "needs": needs}}
    if was is not dataclasses.MISSING:
        options = {"metadata": options["metadata"] | {"was": was}, "kw_only": True}  # positions stay as they were
    if isinstance(default, (dict, list)):
        return typing.cast(T, dataclasses.field(default_factory=default.copy, hash=False, **options))
    return dataclasses.field(default=default, **options)


def _number(value: Any) -> Decimal | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return Decimal(int(value))
    if isinstance(value, numbers.Real):
        return Decimal(float(value))
    match = _NUMBER.fullmatch(value.strip()) if isinstance(value, str) else None
    return Decimal(match[1]) * _SUFFIXES[match[2].lower()] if match else None


def guess_value(text: str) -> Any:
    """Read text that has no declared type: a number, JSON, true or false, or else the text itself."""
    number = _number(text)
    if number is not None and not re.match(r"[+-]?0\d", text.strip()):
        whole = number == number.to_integral_value() and ("." not in text or text.strip()[-1].isalpha())
        return int(number) if whole else float(number)
    try:
        value = json.loads(text)
    except ValueError:
        return {"true": True, "false": False, "none": None}.get(text.strip().lower(), text)
    except RecursionError:
        raise _too_deep(text) from None
    require_shallow({text.replace(".", ""): value})
    return value


def require_shallow(table: Mapping[str, Any]) -> None:
    """All that reads settings recurses. Each dot in one of the table's own keys is a level too."""
    for name, value in table.items():
        pending = [(value, str(name).count("."))]
        while pending:
            inner, depth = pending.pop()
            if depth > NESTING:
                raise _too_deep(str(name))
            if isinstance(inner, Mapping):
                pending += [(item, depth + 1 + str(key).count(".")) for key, item in inner.items()]
            elif isinstance(inner, (list, tuple)):
                pending += [(item, depth + 1) for item in inner]


def _too_deep(start: str) -> UsageError:
    return UsageError(f"The setting that begins with {start[:30]!r} is nested too deeply: over {NESTING} levels.")


class Untyped(str):
    """Text whose type its source could not tell: a flag's value, or an unquoted YAML scalar."""


class Scalar(Untyped):
    """Text to which its file gives a type: `value` is what it means unless a setting declares otherwise."""

    value: Any


def scalar(text: str, value: Any) -> Scalar:
    typed = Scalar(text)
    typed.value = value
    return typed


class EmptyTable(dict):
    """A table in a file that has no entries. It adds nothing, where Python's {} replaces what was there."""


def _tagged(value: Any) -> Any:
    """A table's values go to an env as they are, so JSON must not turn its tuples and arrays into lists."""
    if isinstance(value, np.ndarray):
        return {"__array__": [value.tolist(), value.dtype.name]}
    if isinstance(value, (datetime.date, datetime.time)):
        return {f"__{_time_kind(value)}__": value.isoformat()}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _tagged(item) for key, item in value.items()}
    if isinstance(value, Mapping):
        return {"__dict__": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, (tuple, list)):
        return {"__tuple__": list(map(_tagged, value))} if isinstance(value, tuple) else list(map(_tagged, value))
    return value


def _time_kind(value: Any) -> str:
    return next(kind for kind in _TIMES if isinstance(value, getattr(datetime, kind)))


NONE = {"__none__": True}  # for TOML, which has no such value
_TIMES = ("datetime", "date", "time")
_UNTAG: dict[Any, Any] = {
    "__array__": lambda pair: np.array(*pair),
    "__dict__": dict,
    "__tuple__": tuple,
    "__float__": float,
    "__none__": lambda _: None,
    **{f"__{kind}__": getattr(datetime, kind).fromisoformat for kind in _TIMES},
}


def is_table(value: Any) -> bool:
    """Whether its entries are names with values, and not the stored form of one value."""
    return isinstance(value, Mapping) and all(isinstance(key, str) and key not in _UNTAG for key in value)


def _guess_all(value: Any) -> Any:
    if isinstance(value, Scalar):
        return value.value
    if isinstance(value, Untyped):
        return guess_value(str(value))
    if isinstance(value, Mapping):
        table = {key: _guess_all(item) for key, item in value.items()}
        return _UNTAG[tag](table[tag]) if (tag := next(iter(table), None)) in _UNTAG else table
    return [_guess_all(item) for item in value] if isinstance(value, list) else value


def from_stored(value: Any) -> Any:
    """As plain Python, to be shown and compared. Lists and arrays become tuples."""
    value = _guess_all(value) if isinstance(value, Mapping) else value
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(from_stored, value)) if isinstance(value, (list, tuple)) else value


def _items(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return list(value) if isinstance(value, (list, tuple)) else [value]
    text = value.strip().strip("[]()")
    return [Untyped(item.strip().strip("'\"")) for item in text.split(",") if item.strip()]


def convert(name: str, value: Any, kind: Any) -> Any:
    """Return `value` as the type `kind`, or raise a UsageError that names the setting."""
    if isinstance(value, Mapping) and value.keys() & {"__float__", "__none__"}:
        value = _guess_all(value)
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        is_none = value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
        is_none |= set(arguments) == {str, type(None)} and _as_boolean(value) is False  # `store: off` names no folder
        if is_none and type(None) in arguments:
            return None
        *others, last = (option for option in arguments if option is not type(None))
        for option in others:
            try:
                return convert(name, value, option)
            except UsageError:
                continue
        return convert(name, value, last)
    if origin is Literal:
        return _choice(name, value, arguments)
    if origin in (tuple, list):
        items = [] if value is None and str in arguments else _items(value)  # a list whose entries are commented out
        is_fixed = origin is tuple and arguments and arguments[-1] is not Ellipsis
        kinds = arguments if is_fixed else [arguments[0] if arguments else Any] * len(items)
        if len(kinds) != len(items):
            raise UsageError(f"{name} must have {len(kinds)} values, not {value!r}.")
        return origin(convert(name, item, item_kind) for item, item_kind in zip(items, kinds, strict=True))
    if origin is dict:
        table = {} if value is None else _guess_all(value)
        if not isinstance(table, dict):
            raise UsageError(f"{name} must be a table, not {value!r}. Set one entry with {name}.KEY=VALUE.")
        return table
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and not isinstance(value, kind):
        return build(kind, convert(name, value, dict), f"{name}.")
    return _convert_scalar(name, value, kind) if kind in _EXPECTED else _guess_all(value)


def _as_boolean(value: Any) -> bool | None:
    """Where a file or a script has given a boolean, and not text."""
    value = value.value if isinstance(value, Scalar) else value
    return value if isinstance(value, bool) else None


def _choice(name: str, value: Any, choices: tuple) -> Any:
    """YAML's libraries read `off` and `no` as false, and write that back. So such a word stands for its synonyms."""
    by_word, word = {str(choice).lower(): choice for choice in choices}, str(value).strip().lower()
    if word in by_word:
        return by_word[word]
    synonyms = next((words for words in _SYNONYMS if word in words), ())
    if len(meant := [by_word[synonym] for synonym in synonyms if synonym in by_word]) != 1:
        raise UsageError(unknown(f"value for {name}:", value, map(str, choices)))
    return meant[0]


def _convert_scalar(name: str, value: Any, kind: type) -> Any:
    if kind is bool and str(value).strip().lower() in _BOOLEANS:
        return _BOOLEANS[str(value).strip().lower()]
    if kind is str and isinstance(value, str):
        return str(value).strip()
    number = _number(value)
    if number is None and isinstance(value, Scalar):  # such as 0x10 or .inf
        number = _number(value.value)
    if kind is float and number is not None and not math.isnan(number):
        return float(number)
    if kind is int and number is not None and math.isfinite(number) and number == number.to_integral_value():
        return int(number)
    raise UsageError(f"{name} must be {_EXPECTED[kind]}, not {value!r}.")


def check_range(name: str, value: Any, limits: Mapping[str, Any]) -> None:
    low, high, above = limits.get("low"), limits.get("high"), limits.get("above")
    for item in value if isinstance(value, (tuple, list)) else [value]:
        if not isinstance(item, (int, float)):
            continue
        if math.isinf(item) and (low, high, above) != (None, None, None):
            raise UsageError(f"{name} must be finite, not {item}.")
        if (
            (low is not None and item < low)
            or (high is not None and item > high)
            or (above is not None and item <= above)
        ):
            bounds = (("at least", low), ("above", above), ("at most", high))
            wanted = " and ".join(f"{words} {bound:,}" for words, bound in bounds if bound is not None)
            raise UsageError(f"{name} must be {wanted}, not {item}.")


def fields_of(cls: Any) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(cls) if field.init}


def defaults_of(cls: Any) -> dict[str, Any]:
    """The default of each field that has one."""
    values = {
        name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for name, field in fields_of(cls).items()
    }
    return {name: value for name, value in values.items() if value is not dataclasses.MISSING}


def _is_stored_default(value: Any, field: dataclasses.Field) -> bool:
    if isinstance(value, Mapping) and "__float__" in value:
        return repr(_guess_all(value)) == repr(field.default)
    stored = list(field.default) if isinstance(field.default, tuple) else field.default
    return type(value) is type(stored) and isinstance(stored, (type(None), int, float, str, list)) and value == stored


def build(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build the dataclass `cls` from loosely typed values, checking names, types and ranges."""
    fields, kinds = fields_of(cls), typing.get_type_hints(cls)
    converted = {}
    for name, value in values.items():
        if name not in fields:
            raise UsageError(unknown("setting", prefix + name, [prefix + known for known in fields]))
        if _is_stored_default(value, fields[name]):  # a default never had to fit its annotation
            continue
        converted[name] = convert(prefix + name, value, kinds[name])
        check_range(prefix + name, converted[name], fields[name].metadata)
    try:
        return cls(**converted)
    except (TypeError, ValueError) as error:  # a field without a default, or the class's own __post_init__
        raise UsageError(str(error)) from error


def to_json(settings: Any) -> dict[str, Any]:
    """The dataclass as it is stored and compared."""

    def refuse(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise UsageError(
            f"A setting holds {value!r}, which cannot be stored with the job. Settings are numbers, text, "
            "lists and tables; pass other objects through a factory."
        )

    values = dataclasses.asdict(settings)
    tagged = {
        name: _tagged(values[name]) if isinstance(values[name], dict) else values[name] for name in fields_of(settings)
    }
    return as_strict_json(tagged, default=refuse)


def as_strict_json(value: Any, **options: Any) -> Any:
    """JSON has no Infinity or NaN, so they are stored as tables."""
    return json.loads(json.dumps(value, **options), parse_constant=lambda name: {"__float__": name})


def completed(cls: Any, stored: Mapping[str, Any], implied: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Stored settings with those that `cls` has gained since.

    Each gets the value that it `was`, or else what `implied` has for a base class's name, or else its default.
    """
    inherited = {
        name: value for base in cls.__mro__[::-1] for name, value in implied.get(base.__qualname__, {}).items()
    }
    added = {
        name: field.metadata.get("was", inherited.get(name, field.default)) for name, field in fields_of(cls).items()
    }
    plain = {name: value for name, value in added.items() if isinstance(value, _PLAIN)}
    return as_strict_json(plain | dict(stored))

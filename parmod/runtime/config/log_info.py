"""The setting log_info, whose keys, lists and tables all become one table of key to reduction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from parmod.envs.episode_info import REDUCTIONS
from parmod.utils.errors import UsageError, unknown
from parmod.utils.settings import convert, guess_value


def with_log_info(earlier: Mapping[str, str], path: Sequence[str], value: Any) -> dict[str, str]:
    """A table adds to the earlier keys, and a list replaces them. `path` is what followed "log_info." in the name."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = guess_value(value)
    if path or (isinstance(value, Mapping) and value):
        merged = dict(earlier) | dict(_entries(".".join(path), value))
        return {key: reduction for key, reduction in merged.items() if reduction}
    if isinstance(value, Mapping):
        return {}
    items = convert("log_info", value, tuple[str, ...]) if isinstance(value, str) else value
    if not isinstance(items, (list, tuple, set)):
        raise UsageError(
            f"log_info must be keys of the env's info, or a table such as log_info.cost=sum, not {value!r}."
        )
    tables = [item if isinstance(item, Mapping) else {item: None} for item in items]
    return {key: reduction for table in tables for key, reduction in _entries("", table) if reduction}


def _entries(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for inner, item in value.items():
            name = convert("A key of log_info", inner, str)
            yield from _entries(f"{key}.{name}" if key else name, item)
        return
    reduction = "last" if value is None else str(value).strip().lower()
    if reduction and reduction not in REDUCTIONS:  # an empty one removes its key
        raise UsageError(unknown(f"value for log_info.{key}:", value, REDUCTIONS))
    name, _, ending = key.replace("=", ":").rpartition(":")
    if name and ending in REDUCTIONS and value is None:
        raise UsageError(f"log_info names the key {key!r}. To choose how it is reduced, set log_info.{name}={ending}.")
    yield key, reduction

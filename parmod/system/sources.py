"""Keeps the source text of the user's script, which AutoGraph reads when the file may be gone, edited or remote."""

import functools
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

_pinned: dict[str, list[str]] = {}


def is_users(value: Any) -> bool:
    """Whether a class, a function or a module is the user's own, and not parmod's or an installed library's."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or "builtins"
    if name == "__main__" or name.partition(".")[0] in ("parmod", *sys.stdlib_module_names):
        return name == "__main__"
    return not {"site-packages", "dist-packages"} & set(
        Path(getattr(sys.modules.get(name), "__file__", "") or "").parts
    )


def named_arguments(partial: functools.partial) -> list[tuple[str, Any]]:
    """A partial's arguments as (name, value). A positional one has its parameter's name, or an empty one."""
    try:
        parameters = list(inspect.signature(partial.func).parameters.values())
    except ValueError:  # it is written in C
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [*zip([*names, *[""] * len(partial.args)], partial.args, strict=False), *partial.keywords.items()]


def pin(name: str, lines: list[str]) -> None:
    _pinned[name] = lines
    linecache.cache[name] = (sum(map(len, lines)), None, lines, name)  # without a time, it never goes stale


def pin_main_script() -> None:
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and script not in _pinned and (lines := linecache.getlines(script)):
        pin(script, lines)


def known_sources() -> dict[str, list[str]]:
    """The pinned files and whatever else Python has cached, which includes a notebook's cells."""
    return {name: entry[2] for name, entry in list(linecache.cache.items()) if len(entry) == 4} | _pinned


@contextmanager
def pins_held() -> Iterator[None]:
    """Keep the pinned texts while AutoGraph makes linecache reread each file, and forget those that are gone."""
    reread = linecache.updatecache

    def keep(filename: str, module_globals: Any = None) -> list[str]:
        if filename not in _pinned:
            return reread(filename, module_globals)
        pin(filename, _pinned[filename])
        return _pinned[filename]

    linecache.updatecache = keep
    try:
        yield
    finally:
        linecache.updatecache = reread

"""Tells a subclass's use of a built-in agent's hooks and settings from names of its own that happen to match.

Subclasses are older than some of those names, and must keep their meaning.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from parmod.utils import findings, settings
from parmod.utils.errors import UsageError

HOOKS = {
    "extra_loss": ("batch", "features"),
    **dict.fromkeys(("make_actor", "make_critic", "make_q"), ("inputs", "outputs")),
}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _cached(function: _Function) -> _Function:
    """mypy takes no class for hashable."""
    return cast(_Function, functools.lru_cache(256)(function))


def _is_built_in(cls: type) -> bool:
    return cls is object or cls.__module__.startswith("parmod.")


@_cached
def built_in_of(cls: type) -> Any:
    return next(filter(_is_built_in, cls.__mro__))


def is_overridden(module: Any, name: str) -> bool:
    return getattr(type(module), name, None) is not getattr(built_in_of(type(module)), name, None)


@_cached
def _names_used_by(cls: type) -> frozenset[str]:
    def names_in(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            yield from names_in(constant) if isinstance(constant, types.CodeType) else ()

    def code_of(member: Any) -> Any:
        for wrapped in ("function", "python_function", "fget", "__wrapped__"):
            member = getattr(member, wrapped, member)
        return getattr(member, "__code__", None)

    members = [member for base in cls.__mro__ if not _is_built_in(base) for member in vars(base).values()]
    return frozenset(name for code in filter(None, map(code_of, members)) for name in names_in(code))


@_cached
def own_settings(cls: type, config_class: type) -> frozenset[str]:
    """The later settings that a subclass declares anew, and either reads itself or gives another type."""
    ours = settings.fields_of(built_in_of(cls).Config)
    theirs = settings.fields_of(config_class) if dataclasses.is_dataclass(config_class) else {}
    again = [name for name, field in theirs.items() if ours.get(name, field) is not field]

    def is_own(name: str) -> bool:
        kinds = {_kind(ours[name]), _kind(theirs[name])}
        return name in _names_used_by(cls) or (len(kinds) > 1 and kinds != {"int", "float"})

    return frozenset(name for name in again if "was" in ours[name].metadata and is_own(name))


def _kind(field: dataclasses.Field) -> str:
    name = field.type if isinstance(field.type, str) else getattr(field.type, "__name__", str(field.type))
    return name.partition("[")[0].lower().replace("list", "tuple")


def default_setting(module: Any, name: str) -> Any:
    return settings.defaults_of(built_in_of(type(module)).Config)[name]


def later_setting(module: Any, name: str) -> Any:
    """The built-in's default, if the subclass's Config lacks the setting or has a meaning of its own for it."""
    config = module.config
    if name in own_settings(type(module), type(config)) or not hasattr(config, name):
        return default_setting(module, name)
    return getattr(config, name)


def uses_hook(module: Any, name: str) -> bool:
    """A method with other arguments, which the subclass calls itself, is no hook."""
    if not is_overridden(module, name):
        return False
    try:
        inspect.signature(getattr(module, name)).bind(*HOOKS[name])
    except TypeError:
        if name not in _names_used_by(type(module)):
            raise UsageError(f"{type(module).__name__}.{name} must take (self, {', '.join(HOOKS[name])}).") from None
        return False
    return True


def report_uncalled_hooks(module: Any) -> None:
    cls, built_in = type(module), built_in_of(type(module))
    if not built_in.__module__.startswith("parmod.agents"):
        return
    offered = [name for name in HOOKS if hasattr(built_in, name)]
    for name in HOOKS:
        if hasattr(cls, name) and name not in offered and name not in _names_used_by(cls):
            instead = f"its hooks are {', '.join(offered)}" if offered else "it has no such hooks"
            findings.report("hook", f"{built_in.__name__} never calls {cls.__name__}.{name}: {instead}.")

"""Which attributes a subclass's own code uses, read from its bytecode."""

import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def cached(function: _Function) -> _Function:
    """mypy takes no class for hashable."""
    return cast(_Function, functools.lru_cache(256)(function))


def is_built_in(definition: Any) -> bool:
    """For a class or a function."""
    return definition is object or str(definition.__module__).startswith("parmod.")


@cached
def built_in_of(cls: type) -> Any:
    return next(filter(is_built_in, cls.__mro__))


def own_members(cls: type) -> list[tuple[str, Any]]:
    return [member for base in cls.__mro__ if not is_built_in(base) for member in vars(base).items()]


def function_of(member: Any) -> types.FunctionType | None:
    """The plain function within a property, a partial or a decorated method."""
    for wrapped in ("function", "python_function", "fget", "func", "__func__", "__wrapped__"):
        member = getattr(member, wrapped, member)
    return member if isinstance(member, types.FunctionType) else None


def code_of(member: Any) -> types.CodeType | None:
    return getattr(function_of(member), "__code__", None)


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from with_nested(constant) if isinstance(constant, types.CodeType) else ()


def _codes(cls: type, method: str | None) -> list[types.CodeType]:
    return [code for name, member in own_members(cls) if method in (None, name) and (code := code_of(member))]


@cached
def names_used_by(cls: type, method: str | None = None) -> frozenset[str]:
    """Of attributes and globals, on any object."""
    return frozenset(name for code in _codes(cls, method) for inner in with_nested(code) for name in inner.co_names)


def _read_from_self(code: types.CodeType) -> Iterator[str]:
    for inner in with_nested(code) if code.co_argcount else ():
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for before, step in itertools.pairwise(steps):
            loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)  # 3.13 loads pairs
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and loaded == code.co_varnames[:1]:
                yield step.argval


@cached
def read_from_self(cls: type) -> frozenset[str]:
    """What it reaches through super() is left out."""
    return frozenset(name for code in _codes(cls, None) for name in _read_from_self(code))


def state_read_by(cls: type, methods: Iterable[str]) -> set[str]:
    """The attributes that its own forms of these methods read and do not assign, also through other methods."""
    pending = [code for method in methods for code in _codes(cls, method)]
    seen, state, assigned = set(methods), set(), set()
    for code in pending:  # which grows
        steps = (step for inner in with_nested(code) for step in dis.get_instructions(inner))
        assigned |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
        for name in set(_read_from_self(code)) - seen:
            seen.add(name)
            called = list(filter(None, (code_of(vars(base).get(name)) for base in cls.__mro__)))
            pending += called
            state |= set() if called else {name}
    return state - assigned

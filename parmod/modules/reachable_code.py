"""The names that a built module's code could still read, found by following its bytecode from what a job calls.

It errs towards too many: a branch counts whether or not it is ever taken. It serves only to refuse what cannot act,
and never decides how a module behaves.
"""

import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

from parmod.state.walker import StateTree
from parmod.system.sources import is_users

_READ_EVERY_FIELD = {"vars", "__dict__", "asdict", "astuple"}
_COLLECTIONS = (tuple, list, set, frozenset, dict)
_CALLED_BY_THE_JOB = ["store_transitions", "train", "act", "annotate", "reset_options", "held_out_losses", "side_tasks"]
_CALLED_BY_THE_JOB += ["run_side_task", "finish_side_task", "greedy_action", "greedy_step", "estimate", "_begin_round"]


def is_parmods(definition: Any) -> bool:
    """For a class or a function."""
    return definition is object or str(definition.__module__).startswith("parmod.")


def function_of(member: Any) -> types.FunctionType | None:
    """The plain function within a property, a partial or a decorated method."""
    for wrapped in ("function", "python_function", "fget", "func", "__func__", "__wrapped__"):
        member = getattr(member, wrapped, member)
    return member if isinstance(member, types.FunctionType) else None


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


class ReachableCode:
    """All of the user's code counts, and of parmod's that which can run after `__init__` and is not overridden."""

    def __init__(self, module: Any) -> None:
        self._classes = type(module).__mro__
        self._packages = {cls.__module__.partition(".")[0] for cls in self._classes[:-1]}
        self._seen: dict[int, Any] = {}
        self._in_parmod: set[str] = set()
        self._in_users_code: set[str] = set()
        self._methods: set[str] = set()
        self._pending: list[Any] = [*self._classes, *vars(module).values()]
        self._pending += [member for name in _CALLED_BY_THE_JOB for member in self._definitions(name)[:1]]
        for part in (*StateTree(module).owners.values(), *vars(module).values()):
            self._pending.append(type(part))
            if part is not module and type(part) in self._classes:  # an inner agent, which lacks the overrides
                self._pending += [member for cls in type(part).__mro__ for member in vars(cls).values()]
        while self._pending:
            self._follow(self._pending.pop())

    def user_may_read(self, name: str) -> bool:
        return not self._in_users_code.isdisjoint({name, *_READ_EVERY_FIELD})

    def parmod_may_read(self, name: str) -> bool:
        return name in self._in_parmod

    def may_call(self, method: str) -> bool:
        return method in self._methods

    def _definitions(self, name: str) -> list[Any]:
        """Of a method of the module. The first is the one in force."""
        return [vars(cls)[name] for cls in self._classes if name in vars(cls) and name != "__init__"]

    def _counts(self, value: Any) -> bool:
        """Not a library's code, unless the module itself comes from that library."""
        return is_users(value) or str(value.__module__).partition(".")[0] in self._packages

    def _follow(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, type):
            if self._counts(value) and not (is_parmods(value) and value in self._classes):  # those go by name
                members = vars(value).items()
                self._pending += [member for name, member in members if name != "__init__" or not is_parmods(value)]
                self._pending += value.__bases__
        elif callable(value) or hasattr(type(value), "__get__"):
            function = function_of(value)
            if function and self._counts(function) and not _is_generated(function):
                self._read(function)

    def _read(self, function: types.FunctionType) -> None:
        names = self._in_parmod if is_parmods(function) else self._in_users_code
        attributes, of_self, texts = _mentions(function.__code__)
        names |= attributes | texts
        self._methods |= attributes | of_self | texts
        may_call_a_base = not is_parmods(function) or "super" in function.__code__.co_names
        for name in attributes | of_self | texts:
            self._pending += self._definitions(name)[: None if may_call_a_base and name in attributes else 1]
        for value in _variables(function, attributes):
            if isinstance(value, types.ModuleType):
                self._pending += [vars(value)[name] for name in attributes & vars(value).keys()]
            elif isinstance(value, _COLLECTIONS):
                names |= {item for item in value if isinstance(item, str)}
                self._pending += value.values() if isinstance(value, dict) else value
            else:
                self._pending += [value, type(value)]


def _is_generated(function: types.FunctionType) -> bool:
    """Such as a dataclass's __eq__ and __repr__, which name all of its fields."""
    return function.__name__.startswith("__") and function.__code__.co_filename == "<string>"


@functools.lru_cache(4096)
def _mentions(code: types.CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals and the attributes of other objects that it loads, the attributes of `self`, and its strings."""
    attributes, of_self, texts = set[str](), set[str](), set[str]()
    for inner in with_nested(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname not in ("EXTENDED_ARG", "COPY")]
        for before, step in itertools.pairwise(steps):
            if step.opcode in dis.hasname and step.opname.startswith("LOAD"):
                loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
                is_of_self = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and loaded == ("self",)
                (of_self if is_of_self else attributes).add(step.argval)
        for constant in inner.co_consts:
            items = constant if isinstance(constant, _COLLECTIONS) else [constant]
            texts |= {item for item in items if isinstance(item, str)}
    return attributes, of_self, texts


def _variables(function: types.FunctionType, names: set[str]) -> Iterator[Any]:
    """The values of the globals that it names, and those in its closure."""
    yield from (function.__globals__[name] for name in names & function.__globals__.keys())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents

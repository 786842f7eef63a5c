"""Reads a user's classes and functions, with all that they refer to, into a digest. Comments do not count."""

import dataclasses
import dis
import functools
import hashlib
import inspect
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from parmod.runtime.loop.value_digests import Snapshot, is_record, snapshot
from parmod.utils.sources import is_users

# How code reaches a value: as a global or from a closure, in a class or a module, as a parameter's default, in a
# record, or through a partial.
Reach = Literal["variable", "attribute", "parameter", "field", "argument"]

_REACHES: dict[str, Reach] = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"), "variable"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "attribute"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW"), "parameter"),
}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "clear", "remove", "discard"}
_MUTATORS |= {"pop", "popleft", "popitem", "sort", "reverse", "fill"}
_TAKE_ALL_FIELDS = {"vars", "asdict", "astuple", "__dict__", "getattr"}
_NOT_DEFINING = {"presets", "transient"}  # a job stores what its presets gave


class CodeReader:
    """Bytecode and numbers, which is all that digests of version 1 cover."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._code: list[str] = []
        self._numbers: list[tuple[str, Any]] = []
        self._assigned: set[str] = set()

    def digest(self, values: Iterable[Any]) -> str:
        for value in values:
            self._meet("argument", "", value)
        return hashlib.sha256(repr([self._code, self._constants()]).encode()).hexdigest()[:16]

    def _constants(self) -> list[tuple[str, Any]]:
        return [pair for pair in self._numbers if pair[0] not in self._assigned]  # the others are counters

    def _meet(self, reach: Reach, name: str, value: Any) -> None:
        if _is_numbers(value):
            self._numbers.append((name, value))
        else:
            self._visit(value)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, functools.partial):
            for key, item in [("", value.func), *enumerate(value.args), *value.keywords.items()]:
                self._meet("argument", str(key), item)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType) and is_users(value):
            self._visit_function(value)
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        """Decorated and bound methods, and objects that can be called."""
        for attribute in ("function", "__wrapped__", "__func__", "fget"):
            if inspect.getattr_static(value, attribute, None) is not None:
                self._meet("argument", "", getattr(value, attribute, None))
        if callable(value):
            self._visit(type(value))

    def _visit_class(self, cls: type) -> None:
        for base in filter(is_users, cls.__mro__):
            for name, member in sorted(vars(base).items()):
                is_config = name == "Config" and dataclasses.is_dataclass(member)  # settings are compared by value
                if not is_config and (callable(member) or not name.startswith(("__", "_abc"))):
                    self._code += [name] if callable(member) else []
                    self._meet("attribute", name, member)

    def _visit_function(self, function: FunctionType) -> None:
        names = self._visit_code(function.__code__)
        self._meet_defaults(function)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        named = {name: function.__globals__[name] for name in names if name in function.__globals__}
        named |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
        for name, value in named.items():
            if isinstance(value, ModuleType) and is_users(value):
                for attribute in names:
                    self._meet("attribute", attribute, vars(value).get(attribute))
            else:
                self._meet("variable", name, value)

    def _meet_defaults(self, function: FunctionType) -> None:
        for default in _defaults(function).values():
            self._meet("parameter", "", default)

    def _visit_code(self, code: CodeType) -> list[str]:
        """Returns the global and attribute names that it uses."""
        names = list(code.co_names)
        for instruction in dis.get_instructions(code):
            value = instruction.argval
            if isinstance(value, CodeType):
                names += self._visit_code(value)
            elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
                is_jump, is_names = instruction.opcode in dis.hasjrel, instruction.opname == "KW_NAMES"
                value = code.co_consts[instruction.arg or 0] if is_names else None if is_jump else value
                shown = sorted(map(repr, value)) if type(value) is frozenset else value
                self._code.append(f"{instruction.opname} {shown!r}")
            if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                self._assigned.add(value)
        return names


class CodeAndDataReader(CodeReader):
    """Also text, tables, arrays and records. What the code itself writes to is its state, and does not count."""

    def __init__(self) -> None:
        super().__init__()
        self.snapshots: list[Snapshot] = []
        self._waiting: deque[tuple[Reach, str, Any]] = deque()  # until the code has shown what it writes to
        self._records: list[Any] = []
        self._written: set[tuple[Reach, str]] = set()
        self._loaded: set[tuple[Reach, str]] = set()
        self._home: Path | None = None

    def _meet(self, reach: Reach, name: str, value: Any) -> None:
        if callable(value) or isinstance(value, (property, classmethod, functools.cached_property)):
            self._visit(value)
        elif not (name.startswith("__") or (reach == "attribute" and (value is None or name in _NOT_DEFINING))):
            self._waiting.append((reach, name, value))

    def _constants(self) -> list[tuple[str, Any]]:
        constants = []
        while self._waiting or self._records:
            if not self._waiting:
                self._meet_fields(self._records.pop(0))
                continue
            reach, name, value = self._waiting.popleft()
            if (reach, name) in self._written or (reach == "variable" and (reach, name) not in self._loaded):
                continue
            self.snapshots.append(taken := snapshot(value, name, self._home))
            constants.append((name, taken.digest))
            for part in taken.parts:
                self._visit(part)
        return constants

    def _meet_fields(self, record: Any) -> None:
        """Of a script's parsed flags, say, only those count that the code uses."""
        fields = dict(getattr(record, "__dict__", {}))
        if dataclasses.is_dataclass(record):
            fields |= {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
        used = {name: value for name, value in fields.items() if ("attribute", name) in self._loaded}
        takes_all = not used or any(name in _TAKE_ALL_FIELDS for _, name in self._loaded)
        for name, value in (fields if takes_all else used).items():
            self._meet("field", name, value)

    def _visit_object(self, value: Any) -> None:
        super()._visit_object(value)
        if isinstance(value, MethodType):
            self._meet("argument", "", value.__self__)
        elif isinstance(value, functools.cached_property):
            self._visit(value.func)
        elif is_record(value):
            self._visit(type(value))
            self._records.append(value)
        else:
            self._code.append(str(getattr(value, "__name__", "")))

    def _visit_class(self, cls: type) -> None:
        """A library's class counts by its name alone, since libraries may be upgraded."""
        inherited = [base for users in filter(is_users, cls.__mro__) for base in users.__bases__]
        self._code += [base.__name__ for base in inherited or [cls] if not is_users(base)]
        super()._visit_class(cls)

    def _visit_function(self, function: FunctionType) -> None:
        self._home = self._home or Path(function.__code__.co_filename).absolute().parent
        self._loaded |= {("variable", name) for name in function.__code__.co_freevars}
        super()._visit_function(function)

    def _meet_defaults(self, function: FunctionType) -> None:
        for name, default in _defaults(function).items():
            self._meet("parameter", name, default)

    def _visit_code(self, code: CodeType) -> list[str]:
        """All of `a.b[i].append` begins at one place in the source, which ties a write to what it changes."""
        last_loaded: dict[Any, tuple[Reach, str]] = {}
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
            target = last_loaded.get(start, ("parameter", "self"))
            is_mutator = _REACHES.get(operation) == "attribute" and name in _MUTATORS
            if is_mutator or operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
                self._written |= {target, ("field", target[1])} if target[0] == "attribute" else {target}
            elif operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in code.co_freevars):
                self._written |= {("variable", name), ("attribute", name)}
            elif operation == "STORE_ATTR" and target[1] != "self":
                self._written |= {("attribute", name), ("field", name)}
            elif operation == "STORE_ATTR" and code.co_name not in ("__init__", "__post_init__"):
                self._written.add(("field", name))
            if operation in _REACHES:
                self._loaded.add(loaded := (_REACHES[operation], name))
                last_loaded[start] = loaded
        return super()._visit_code(code)


def _defaults(function: FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})


def _is_numbers(value: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is tuple and all(map(_is_numbers, value)))

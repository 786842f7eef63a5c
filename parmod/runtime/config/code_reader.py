"""Reads a user's classes and functions, with all that they refer to, into a digest. Comments do not count."""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from parmod.runtime.config.code_usage import Usage
from parmod.runtime.config.value_digests import Snapshot, fields_of, is_record, note_state, snapshot
from parmod.system.sources import is_users, named_arguments

# How code reaches a value: as a global or from a closure, in a class or a module, as a parameter's default, in a
# record, or through a partial.
Reach = Literal["variable", "attribute", "parameter", "field", "argument"]
_NOT_DEFINING = {"presets", "transient"}  # a job stores what its presets gave
# Python wraps these without their name, and pickling with it.
_IMPLICITLY_WRAPPED = ("__new__", "__init_subclass__", "__class_getitem__")


class CodeReader:
    """Reads bytecode and numbers."""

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
            for key, item in [("", value.func), *self._arguments_of(value)]:
                self._meet("argument", key, item)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType) and is_users(value):
            self._visit_function(value)
        else:
            self._visit_object(value)

    def _arguments_of(self, partial: functools.partial) -> list[tuple[str, Any]]:
        return [*((str(index), value) for index, value in enumerate(partial.args)), *partial.keywords.items()]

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
        self.records: list[tuple[Any, dict[str, Any]]] = []
        self._usage = Usage()
        self._waiting: deque[tuple[Reach, str, Any]] = deque()  # until the code has shown how it uses them
        self._unread: deque[dict[str, Any]] = deque()  # the fields of records
        self._transient: set[str] = set()
        self._home: Path | None = None

    def has_read(self, value: Any) -> bool:
        return id(value) in self._seen

    def digests_by_name(self) -> dict[str, str]:
        """Short ones, which only serve to name what has changed."""
        by_name = defaultdict(list)
        for taken in self.snapshots:
            by_name[taken.name].append(taken.digest)
        return {name: hashlib.sha256(repr(each).encode()).hexdigest()[:6] for name, each in by_name.items() if name}

    def _meet(self, reach: Reach, name: str, value: Any) -> None:
        is_special = name[:1] == name[-1:] == "_"  # as __file__ is, and what an Enum keeps
        if (
            callable(value)
            or isinstance(value, (property, classmethod, functools.cached_property))
            or (isinstance(value, ModuleType) and is_users(value))
        ):
            self._visit(value)
        elif not (is_special or (reach == "attribute" and (value is None or name in _NOT_DEFINING))):
            self._waiting.append((reach, name, value))

    def _constants(self) -> list[tuple[str, Any]]:
        constants = []
        while self._waiting or self._unread:
            if not self._waiting:
                for name, value in self._usage.fields_used(self._unread.popleft()).items():
                    self._meet("field", name, value)
                continue
            reach, name, value = self._waiting.popleft()
            if name in self._transient:
                continue
            for key, item in self._usage.constants_in(reach, name, value):
                self.snapshots.append(taken := snapshot(item, key, self._home))
                constants.append((key, taken.digest))
                for part in taken.parts:
                    self._visit(part)
        return constants

    def _arguments_of(self, partial: functools.partial) -> list[tuple[str, Any]]:
        return named_arguments(partial)

    def _visit_object(self, value: Any) -> None:
        super()._visit_object(value)
        if isinstance(value, ModuleType):
            self._unread.append({name: item for name, item in vars(value).items() if self._usage.names_attribute(name)})
        elif isinstance(value, MethodType):
            self._meet("argument", "", value.__self__)
        elif isinstance(value, functools.cached_property):
            self._visit(value.func)
        elif is_record(value):
            self._visit(type(value))
            self.records.append((value, fields_of(value)))
            self._unread.append(self.records[-1][1])
        else:
            name = str(getattr(value, "__name__", ""))
            is_implicit = isinstance(value, (staticmethod, classmethod)) and name in _IMPLICITLY_WRAPPED
            self._code.append("" if is_implicit else name)

    def _visit_class(self, cls: type) -> None:
        """A library's class counts by its name alone, since libraries may be upgraded."""
        users = [base for base in cls.__mro__ if is_users(base)]
        inherited = [parent for base in users for parent in base.__bases__]
        self._code += [base.__name__ for base in inherited or [cls] if not is_users(base)]
        self._usage.namespaces.update(base.__name__ for base in users)
        for base in users:
            self._visit_members(base, are_settings=False)

    def _visit_members(self, cls: type, *, are_settings: bool) -> None:
        """Settings are compared by value, and the methods that a dataclass is given name all of its fields."""
        fields = vars(cls).get("__dataclass_fields__", {})
        for name, member in sorted(vars(cls).items()):
            is_generated = fields and name[:2] == "__" and name not in ("__post_init__", "__call__")
            if name == "Config" and isinstance(member, type) and dataclasses.is_dataclass(member):
                for base in filter(is_users, member.__mro__):
                    self._visit_members(base, are_settings=True)
            elif not (is_generated or name in fields or name.startswith("_abc")):
                self._code += [name] if callable(member) and name[:1] + name[-1:] != "__" else []
                self._meet("attribute", name, member)
        if fields and not are_settings:
            missing = dataclasses.MISSING
            self._unread.append(
                {name: f.default_factory if f.default is missing else f.default for name, f in fields.items()}
            )

    def _visit_function(self, function: FunctionType) -> None:
        self._home = self._home or Path(function.__code__.co_filename).absolute().parent
        declared = function.__globals__.get("transient", ())
        self._transient.update([declared] if isinstance(declared, str) else declared if type(declared) is tuple else ())
        self._usage.namespaces.update(name for name, value in function.__globals__.items() if type(value) is ModuleType)
        super()._visit_function(function)

    def _meet_defaults(self, function: FunctionType) -> None:
        for name, default in _defaults(function).items():
            self._meet("parameter", name, default)

    def _visit_code(self, code: CodeType) -> list[str]:
        self._usage.read(code)
        return super()._visit_code(code)


def changes_as_state(values: Iterable[Any]) -> contextlib.AbstractContextManager:
    """Surrounds a run of the user's code, so that a log that it fills by another name is no edit next time."""
    (reader := CodeAndDataReader()).digest(values)
    return watching([reader])


@contextlib.contextmanager
def watching(readers: Iterable[CodeAndDataReader]) -> Iterator[None]:
    """`changes_as_state` for code that has been read already."""
    try:
        yield
    finally:
        for reader in readers:
            note_state(reader.snapshots, reader.records)


def _defaults(function: FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})


def _is_numbers(value: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is tuple and all(map(_is_numbers, value)))

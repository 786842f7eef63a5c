"""What a user's bytecode does with the values that it names: which it reads, and which it writes to."""

import dis
from collections import defaultdict, deque
from types import CodeType
from typing import Any

import numpy as np

Name = tuple[str, Any]  # "variable", "attribute" or "parameter", and the name

_LOADS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"), "variable"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "attribute"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW"), "parameter"),
}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "clear", "remove", "discard"}
_MUTATORS |= {"pop", "popleft", "popitem", "fill"}
_TAKE_ALL_FIELDS = {"vars", "asdict", "astuple", "__dict__", "getattr"}


class Usage:
    def __init__(self) -> None:
        self.namespaces = {"cls", "type", "__class__"}  # the names by which code reaches a class or a module
        self._loaded: set[Name] = set()
        self._rebound: set[Name] = set()
        self._mutated: set[Name] = set()
        self._owners: dict[str, set[str]] = defaultdict(set)  # on what each attribute is assigned
        self._keys: dict[Name, set[Any]] = defaultdict(set)  # as in CONFIG["pay"], with None for any other use
        self._takes_all_fields = False

    def read(self, code: CodeType) -> None:
        """All of `a.b[i].append` begins at one place in the source, which ties a write to what it changes."""
        instructions = [one for one in dis.get_instructions(code) if one.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
        last_loaded: dict[Any, Name] = {}
        for index, instruction in enumerate(instructions):
            operation, name, following = instruction.opname, instruction.argval, instructions[index + 1 : index + 3]
            start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
            target = last_loaded.get(start, ("parameter", "self"))
            is_mutator = _LOADS.get(operation) == "attribute" and name in _MUTATORS
            if is_mutator or operation in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
                self._mutated.add(target)
            elif operation == "STORE_GLOBAL":
                self._rebound |= {("variable", name), ("attribute", name)}
            elif operation == "STORE_DEREF" and name in code.co_freevars:
                self._rebound.add(("variable", name))
            elif operation == "STORE_ATTR":
                self._owners[name].add(target[1])
            if operation in _LOADS:
                self._loaded.add(loaded := (_LOADS[operation], name))
                self._keys[loaded].add(_constant_key(following))
                if name in _TAKE_ALL_FIELDS:
                    self._takes_all_fields |= (target[1] if name == "__dict__" else following[0].argval) != "self"
                last_loaded[start] = loaded

    def names_attribute(self, name: str) -> bool:
        return ("attribute", name) in self._loaded

    def fields_used(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Of a script's parsed flags, say, only those count that the code uses."""
        used = {name: value for name, value in fields.items() if self.names_attribute(name)}
        return fields if self._takes_all_fields or not used else used

    def constants_in(self, reach: str, name: str, value: Any) -> list[tuple[str, Any]]:
        """The value with its name, or some of its entries, or nothing if it is state."""
        key = ("attribute" if reach == "field" else reach), name
        is_assigned = reach == "attribute" and self._owners[name] & self.namespaces
        if (
            is_assigned
            or (reach != "field" and key in self._rebound)
            or (reach == "variable" and key not in self._loaded)
        ):
            return []
        if key not in self._mutated:
            keys: set[Any] = self._keys[key] if reach == "variable" and isinstance(value, dict) else {None}
            return [(name, value)] if None in keys else [(one, value.get(one)) for one in sorted(keys)]
        # A table of arguments that gets one more still defines the job, and a cache or a log does not.
        is_arguments = isinstance(value, dict) and all(str(one).isidentifier() for one in value) and bool(value)
        return [] if isinstance(value, (list, set, deque, dict, np.ndarray)) and not is_arguments else [(name, value)]


def _constant_key(following: list[dis.Instruction]) -> str | None:
    if len(following) < 2 or following[0].opname != "LOAD_CONST" or not isinstance(following[0].argval, str):
        return None
    return following[0].argval if following[1].opname == "BINARY_SUBSCR" or following[1].argrepr == "[]" else None

"""Digests of the user's own code in a job, which show that it has been edited. Comments and layout do not count."""

import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gymnasium.envs.registration import load_env_creator

from parmod.runtime.config.resolved import ResolvedJob
from parmod.utils import registry
from parmod.utils.sources import is_users

Digests = dict[str, Any]
_PYTHON = sys.implementation.cache_tag  # bytecode differs between versions


class _Reader:
    """Follows a class or function to the user's other classes, functions and numbers that it names."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._code: list[str] = []
        self._numbers: list[tuple[str, Any]] = []
        self._assigned: set[str] = set()

    def digest(self) -> str:
        constants = [pair for pair in self._numbers if pair[0] not in self._assigned]  # the others are counters
        return hashlib.sha256(repr([self._code, constants]).encode()).hexdigest()[:16]

    def visit(self, value: Any, name: str = "") -> None:
        if _is_numbers(value):
            self._numbers.append((name, value))
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, functools.partial):
            for key, item in [("", value.func), *enumerate(value.args), *value.keywords.items()]:
                self.visit(item, str(key))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType) and is_users(value):
            self._visit_function(value)
        else:  # decorated and bound methods, and objects that can be called
            for attribute in ("function", "__wrapped__", "__func__", "fget"):
                if inspect.getattr_static(value, attribute, None) is not None:
                    self.visit(getattr(value, attribute, None))
            if callable(value):
                self.visit(type(value))

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if not is_users(base):
                continue
            for name, member in sorted(vars(base).items()):
                is_config = name == "Config" and dataclasses.is_dataclass(member)  # settings are compared by value
                if not is_config and (callable(member) or not name.startswith(("__", "_abc"))):
                    self._code += [name] if callable(member) else []
                    self.visit(member, name)

    def _visit_function(self, function: FunctionType) -> None:
        names = self._visit_code(function.__code__)
        for default in [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
            self.visit(default)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        named = {name: function.__globals__[name] for name in names if name in function.__globals__}
        named |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
        for name, value in named.items():
            is_own_module = isinstance(value, ModuleType) and is_users(value)
            for key, item in [(own, vars(value).get(own)) for own in names] if is_own_module else [(name, value)]:
                self.visit(item, key)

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
                self._code.append(
                    f"{instruction.opname} {sorted(map(repr, value)) if type(value) is frozenset else value!r}"
                )
            if instruction.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                self._assigned.add(value)
        return names


def _is_numbers(value: Any) -> bool:
    return isinstance(value, (int, float)) or (type(value) is tuple and all(map(_is_numbers, value)))


def digest_of(*values: Any) -> str:
    reader = _Reader()
    for value in values:
        reader.visit(value)
    return reader.digest()


def code_digests(resolved: ResolvedJob, callbacks: Sequence[Any]) -> Digests:
    source = resolved.make_env.source
    entry = getattr(source, "vector_entry_point" if resolved.config.vector else "entry_point", source)
    parts = {
        resolved.env_name: [load_env_creator(entry) if isinstance(entry, str) else entry, *resolved.make_env.wrappers]
    }
    for scope, module in resolved.modules.items():
        parts.setdefault(module.name, []).append(module.factory)
        parts[f"the view of {scope}"] = [module.view]
        model = getattr(module.config, "model", None)
        if isinstance(model, str) and model in registry.user_entries()["model"]:
            parts[f"the model {model}"] = [registry.lookup("model", model)]
    digests = {name: digest_of(*values) for name, values in parts.items()}
    return {"python": _PYTHON, "parts": digests, "callbacks": digest_of(*callbacks) if callbacks else None}


def edited(before: Digests | None, now: Digests) -> list[str]:
    if before is None or before["python"] != now["python"]:
        return []
    return [name for name, digest in now["parts"].items() if before["parts"].get(name, digest) != digest]


def has_same_callbacks(before: Digests | None, now: Digests) -> bool:
    if before is None or before["python"] != now["python"]:
        return now["callbacks"] is not None
    return before["callbacks"] == now["callbacks"]

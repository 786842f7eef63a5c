"""Envs that are named as "module:factory", and which of those names may come from a job's folder."""

import importlib
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from parmod.system.imports import import_named, named
from parmod.utils.errors import UsageError, missing_extra, unknown

_USUAL_FACTORIES = {"env", "parallel_env", "raw_env"}
_MULTIAGENT_MODULE = re.compile(r"(mpe2|pettingzoo\.(atari|butterfly|classic|sisl))\.[a-z_]+_v\d+")


def load_module(package: str, name: str) -> ModuleType:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The old environment creation API")  # PettingZoo's, about its modules
            if _MULTIAGENT_MODULE.fullmatch(package):  # a stored name must not import from the current folder
                return importlib.import_module(package)
            return import_named(package, Path.cwd())
    except ImportError as error:
        if (error.name or "") in ("pettingzoo", "mpe2"):
            raise missing_extra(f"{package}:{name}", "multiagent") from error
        hint = _other_version(package) if error.name == package else ""
        hint = f" Write {package.removesuffix('.py')}:{name}." if package.endswith(".py") else hint
        raise UsageError(f"Cannot import {package!r} for the env {name!r}: {error}.{hint}") from error


def _other_version(package: str) -> str:
    """A hint at the installed version, since PettingZoo's packages drop an env's module for a newer one."""
    parent, _, module_name = package.rpartition(".")
    siblings = pkgutil.iter_modules(getattr(sys.modules.get(parent), "__path__", []))
    pattern = re.escape(re.sub(r"_v\d+$", "", module_name)) + r"_v\d+"
    others = [found.name for found in siblings if re.fullmatch(pattern, found.name)]
    return f" This version of {parent} has {parent}.{others[-1]}." if others else ""


def checked(module: ModuleType, package: str, name: str) -> str:
    """Returns "package:name" for a factory that the user has named, and trusts it from now on."""
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == package]
        candidates = {*defined, *vars(module).keys() & _USUAL_FACTORIES}
        raise UsageError(unknown(f"env, or factory in {package}:", name, candidates))
    named.add(f"{package}:{name}")
    return f"{package}:{name}"


def factory(name: str) -> Callable[..., Any]:
    package, _, attribute = name.rpartition(":")
    return getattr(importlib.import_module(package), attribute)


def is_trusted(name: str) -> bool:
    """Whether a stored name may be imported: the user has named it, or it is plainly an env of a known module."""
    package, _, attribute = name.rpartition(":")
    if name in named:
        return True
    if _MULTIAGENT_MODULE.fullmatch(package):
        return attribute in _USUAL_FACTORIES
    value = getattr(sys.modules.get(package), attribute, None)
    is_env_class = isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")
    return package in named and (is_env_class or (callable(value) and attribute in _USUAL_FACTORIES))

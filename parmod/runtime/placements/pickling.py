"""Pickles the user's code for other processes: dill, with fixes where it would change a value."""

import importlib
import io
import sys
import threading
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import dill

_RLock = type(threading.RLock())


class _Pickler(dill.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, recurse=True)
        self._cloud = cloudpickle.Pickler(io.BytesIO())
        self._cells: dict[int, tuple[CellType, CellType]] = {}  # each holds its original, to keep the id in use

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        # dill imports whatever a dict's "__name__" names, so a method `evaluate` would run the user's evaluate.py.
        if type(value) is dict and "__name__" in value and id(value) not in self.memo and not _is_namespace(value):
            self.save_dict(value)
        else:
            super().save(value, save_persistent_id)

    def reducer_override(self, value: Any) -> Any:
        # dill gives any subclass of a generic class, such as gymnasium.Env, its parent's bases. It also drops a named
        # tuple's methods, and cannot send a script's enums or type variables.
        if isinstance(value, type):
            return self._cloud.reducer_override(value)
        if isinstance(value, (TypeVar, CellType)):
            return self._cloud.dispatch_table[type(value)](value)
        # It never finishes with functions that call each other, and gives each its own copy of the globals.
        if isinstance(value, FunctionType):
            return self._reduce_function(value)
        # It copies the contents of every module that is not in site-packages, locks and caches included.
        if isinstance(value, ModuleType) and value.__name__ != "__main__" and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)
        # It delivers a free RLock as held, and on Python 3.11 every cached_property has one.
        if isinstance(value, _RLock):
            return threading.RLock, ()
        # It opens a file again in its first mode, which empties one that is being written.
        if isinstance(value, io.IOBase) and hasattr(value, "name") and not _is_standard_stream(value):
            raise TypeError(f"it refers to the open file {value.name}")
        return NotImplemented

    def _reduce_function(self, function: FunctionType) -> Any:
        reduced = self._cloud.reducer_override(function)
        if reduced is NotImplemented or not function.__closure__:
            return reduced
        # cloudpickle gives each function new cells, which separates functions that share a nonlocal variable.
        make, (*arguments, _), *rest = reduced
        cells = tuple(self._cells.setdefault(id(cell), (cell, CellType()))[1] for cell in function.__closure__)
        return make, (*arguments, cells), *rest


def _is_namespace(value: dict) -> bool:
    return value is getattr(sys.modules.get(str(value["__name__"])), "__dict__", None)


def _is_standard_stream(file: Any) -> bool:
    return file in (sys.__stdin__, sys.__stdout__, sys.__stderr__)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def loads(pickled: bytes) -> Any:
    return dill.loads(pickled)

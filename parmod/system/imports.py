"""Imports TensorFlow sooner than a plain import does, and with the right Keras backend; and users' modules."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from parmod.utils.errors import UsageError

# Keras imports them for its audio files, galleries and notebook editor, and they take a quarter of the time.
_RARELY_USED_BY_KERAS = ["scipy.signal", "scipy.io", "scipy.io.wavfile", "IPython"]
_RARELY_USED_BY_KERAS += ["matplotlib", "matplotlib.pyplot", "matplotlib.patches"]

named: set[str] = set()  # the modules, and the "module:factory", that the user has named in this process


class _StandIn(ModuleType):
    """Imports the module of its name when an attribute is first read."""

    def __getattr__(self, name: str) -> Any:
        if isinstance(inner := sys.modules.get(f"{self.__name__}.{name}"), _StandIn):
            return inner
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        _withdraw_stand_ins()
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw_stand_ins() -> None:
    for name in _RARELY_USED_BY_KERAS:
        if isinstance(sys.modules.get(name), _StandIn):
            del sys.modules[name]


@contextmanager
def _deferring(names: Sequence[str]) -> Iterator[None]:
    absent = [name for name in names if name not in sys.modules and find_spec(name.partition(".")[0])]
    sys.modules.update({name: _StandIn(name) for name in absent})
    try:
        yield
    finally:
        _withdraw_stand_ins()


def import_quickly(name: str) -> ModuleType:
    """Importing TensorFlow makes many lasting objects, and searching them for cycles is a seventh of its time."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        with _deferring(() if "tensorflow" in sys.modules else _RARELY_USED_BY_KERAS):
            return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # the pair moves them to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def import_named(name: str, folder: Path) -> ModuleType:
    """Import a module that the user has named, from Python's path or else from `folder`."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's files cannot shadow a library
    module = importlib.import_module(name)
    named.add(name)
    return module


def absolute_sys_path() -> list[str]:
    """For another process, which must find the same modules from any folder."""
    return [str(Path(entry).absolute()) for entry in sys.path]


def _wrong_backend(backend: str) -> UsageError:
    return UsageError(f"parmod needs Keras's tensorflow backend, not {backend}. Set KERAS_BACKEND=tensorflow.")


def import_tensorflow() -> None:
    if (backend := os.environ.get("KERAS_BACKEND") or "tensorflow") != "tensorflow":
        raise _wrong_backend(backend)  # before Keras looks for a library that may not be there
    import_quickly("tensorflow")
    if "keras" in sys.modules and (backend := sys.modules["keras"].config.backend()) != "tensorflow":
        raise _wrong_backend(backend)

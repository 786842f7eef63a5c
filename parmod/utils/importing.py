"""Imports TensorFlow sooner than a plain import does, and with the right Keras backend."""

import gc
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from parmod.utils.errors import UsageError


def import_quickly(name: str) -> ModuleType:
    """Importing TensorFlow makes many lasting objects, and searching them for cycles is a seventh of its time."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # the pair moves them to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        gc.enable()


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

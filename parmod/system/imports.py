"""Imports that need preparation: TensorFlow's, and those of modules that the user names."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from parmod.system import fast_import
from parmod.utils.errors import UsageError

_ENVIRONMENT_DEFAULTS = {
    "KERAS_BACKEND": "tensorflow",  # or ~/.keras/keras.json would choose
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "ORT_DISABLE_TELEMETRY": "1",  # parmod loads ONNX Runtime only after TensorFlow
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",  # or each worker would print it
}

named: set[str] = set()  # the modules, and the "module:factory", that the user has named in this process


def set_environment_defaults() -> None:
    """Set the variables that TensorFlow and its kin read as they load. The user's values win."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)


def import_tensorflow() -> None:
    """Import TensorFlow with parmod's defaults. Each package whose files need TensorFlow calls this first."""
    set_environment_defaults()
    _require_tensorflow_backend(os.environ["KERAS_BACKEND"] or "tensorflow")  # before Keras looks for another library
    if "tensorflow" not in sys.modules:
        with fast_import.gc_paused(), fast_import.lazy_modules():
            importlib.import_module("tensorflow")
    if "keras" in sys.modules:
        _require_tensorflow_backend(sys.modules["keras"].config.backend())


def _require_tensorflow_backend(backend: str) -> None:
    if backend != "tensorflow":
        raise UsageError(f"parmod needs Keras's tensorflow backend, not {backend}. Set KERAS_BACKEND=tensorflow.")


def import_named(name: str, folder: Path) -> ModuleType:
    """Import a module that the user has named, from Python's path or else from `folder`."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's files cannot shadow a library
    module = importlib.import_module(name)
    named.add(name)
    return module


def absolute_sys_path() -> list[str]:
    """`sys.path` for another process, which must find the same modules from any folder."""
    return [str(Path(entry).absolute()) for entry in sys.path]

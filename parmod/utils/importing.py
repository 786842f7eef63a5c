"""Imports TensorFlow sooner and more quietly than a plain import does."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from types import ModuleType

from parmod.utils.errors import UsageError

# Where oneDNN is on, as it is on recent CPUs, TensorFlow prints these before it has read TF_CPP_MIN_LOG_LEVEL.
_NOTICES = ("All log messages before absl::InitializeLog() is called", "] oneDNN custom operations are on.")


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


def _wrong_backend(backend: str) -> UsageError:
    return UsageError(f"parmod needs Keras's tensorflow backend, not {backend}. Set KERAS_BACKEND=tensorflow.")


def import_tensorflow() -> None:
    if (backend := os.environ.get("KERAS_BACKEND") or "tensorflow") != "tensorflow":
        raise _wrong_backend(backend)  # before Keras looks for a library that may not be there
    is_silent = "tensorflow" not in sys.modules and os.environ.get("TF_CPP_MIN_LOG_LEVEL", "0") != "0"
    with _stderr_without(_NOTICES) if is_silent else contextlib.nullcontext():
        import_quickly("tensorflow")
    if "keras" in sys.modules and (backend := sys.modules["keras"].config.backend()) != "tensorflow":
        raise _wrong_backend(backend)


@contextlib.contextmanager
def _stderr_without(phrases: tuple[str, ...]) -> Iterator[None]:
    """Another process filters the lines, so that the last words of an import that aborts still get out."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # no grep, or no standard error
            original = os.dup(2)
            undo.callback(os.close, original)
            command = ["grep", "--text", "--line-buffered", "-vF", "\n".join(phrases)]
            grep = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=original, start_new_session=True)
            assert grep.stdin is not None
            undo.callback(_drain, grep)
            undo.callback(os.dup2, original, 2)
            os.dup2(grep.stdin.fileno(), 2)
        yield


def _drain(grep: subprocess.Popen) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):  # a child that another thread started may hold the pipe
        grep.communicate(timeout=1)

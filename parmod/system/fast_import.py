"""Shortens the import of TensorFlow."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Keras imports them for its audio files, galleries and notebook editor, and they take a quarter of the time.
_RARELY_USED_BY_KERAS = ["scipy.signal", "scipy.io", "scipy.io.wavfile", "IPython"]
_RARELY_USED_BY_KERAS += ["matplotlib", "matplotlib.pyplot", "matplotlib.patches"]
_deferred: list[str] = []


def allow_lazy_modules() -> None:
    """Only for parmod's own processes: another program's threads could find the stand-ins in `sys.modules`."""
    _deferred[:] = _RARELY_USED_BY_KERAS


class _LazyModule(ModuleType):
    """Imports the module of its name when an attribute is first read."""

    def __getattr__(self, name: str) -> Any:
        if isinstance(submodule := sys.modules.get(f"{self.__name__}.{name}"), _LazyModule):
            return submodule
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        _remove_lazy_modules()
        return getattr(importlib.import_module(self.__name__), name)


def _remove_lazy_modules() -> None:
    for name in _deferred:
        if isinstance(sys.modules.get(name), _LazyModule):
            del sys.modules[name]


@contextmanager
def lazy_modules() -> Iterator[None]:
    """Within it, Keras's rarely used libraries import as stand-ins, if `allow_lazy_modules` was called."""
    absent = [name for name in _deferred if name not in sys.modules and find_spec(name.partition(".")[0])]
    sys.modules.update({name: _LazyModule(name) for name in absent})
    hides_jax = bool(_deferred) and "jax" not in sys.modules
    if hides_jax:  # or TensorFlow Lite would import it for a converter, which takes a tenth of the time
        sys.modules["jax"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        _remove_lazy_modules()
        if hides_jax:
            del sys.modules["jax"]


@contextmanager
def gc_paused() -> Iterator[None]:
    """Importing TensorFlow makes many lasting objects, and searching them for cycles is a seventh of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # the pair moves them to the oldest generation, unsearched
                gc.freeze()
                gc.unfreeze()
            gc.enable()

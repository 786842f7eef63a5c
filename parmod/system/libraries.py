"""TensorFlow's and Keras's process-wide settings: thread counts, oneDNN and XLA's cache."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from parmod.system import devices
from parmod.system.imports import import_tensorflow
from parmod.system.machine import ONEDNN, usable_cores, visible_cores
from parmod.utils import caller
from parmod.utils.errors import UsageError

_MAX_DEFAULT_THREADS = 8  # RL's networks are small: more threads only add hand-over time
_NO_LIMIT_MB = 2**24
CACHE = "PARMOD_CACHE"
_XLA_FLAGS = "TF_XLA_FLAGS"
_was_started_by_loading = False
_xla_folder: str | None = None


def default_threads() -> int:
    """The count that TensorFlow already has in this process, or else one that follows the usable cores."""
    if "tensorflow" in sys.modules:
        from parmod.system.tf_internals import eager_context

        context = eager_context()
        if context._initialized:
            return context.intra_op_parallelism_threads or visible_cores()
        if context._intra_op_parallelism_threads:  # the public property lists the devices, which fixes XLA's flags
            return context._intra_op_parallelism_threads
    return min(usable_cores(), _MAX_DEFAULT_THREADS)


def use_onednn(stored: str) -> None:
    """Reuse a job's oneDNN setting, unless the user has set one or TensorFlow has already read it."""
    if stored in ("0", "1") and "tensorflow" not in sys.modules:
        os.environ.setdefault(ONEDNN, stored)


def set_threads(threads: int) -> None:
    import_tensorflow()
    import tensorflow as tf
    import threadpoolctl

    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    except RuntimeError:
        if default_threads() != threads:
            raise UsageError(
                f"This job uses threads={threads}, but TensorFlow has already started in this process with "
                f"{default_threads()}, and the count changes the results. Run the job in a fresh process, and make "
                "no tensor before it starts: keep a script's or a class's constants as NumPy arrays."
            ) from None
    threadpoolctl.threadpool_limits(1, "blas")
    _stop_idle_spinning()
    _pool_tensors()
    _set_xla_folder()


@contextmanager
def threads_if_started(threads: int) -> Iterator[None]:
    """Surrounds the building of an env, whose first tensor would start TensorFlow with other settings than a job's."""
    if "tensorflow" not in sys.modules:
        yield
        return
    from parmod.system.tf_internals import eager_context

    context = eager_context()
    before = context._intra_op_parallelism_threads
    if not context._initialized:
        set_threads(threads)
    try:
        yield
    finally:
        if not context._initialized:
            context._intra_op_parallelism_threads = before


def start_for_loading() -> None:
    """Start TensorFlow for a trained agent, which needs no particular thread count."""
    global _was_started_by_loading
    import_tensorflow()
    from parmod.system.tf_internals import eager_context

    _was_started_by_loading |= not eager_context()._initialized
    set_threads(default_threads())
    if caller.is_command_line():  # a program that loads a policy may have other work for its GPU
        devices.withhold_gpus()


def loading_fixed_other_threads(threads: int) -> bool:
    """Whether loading an agent has started TensorFlow with another thread count, which then cannot change."""
    return _was_started_by_loading and default_threads() != threads


def keras_settings() -> dict[str, Any]:
    """Keras's global settings, which change how a user's layers are built, for `use_keras_settings`."""
    if "keras" not in sys.modules:
        return {}
    config = sys.modules["keras"].config
    values = {name: getattr(config, name)() for name in ("floatx", "epsilon", "image_data_format")}
    return values | {"dtype_policy": config.dtype_policy().name}


def use_keras_settings(values: dict[str, Any]) -> None:
    for name, value in values.items():
        getattr(importlib.import_module("keras").config, f"set_{name}")(value)


def _stop_idle_spinning() -> None:
    """An idle TensorFlow thread spins, and so slows the busy one that shares its core. It has no public switch."""
    import tensorflow as tf

    from parmod.system.tf_internals import eager_context

    context = eager_context()
    if not context._initialized:
        context._config = context._config or tf.compat.v1.ConfigProto()
        context._config.experimental.disable_thread_spinning = True


def _pool_tensors() -> None:
    """As TensorFlow does with oneDNN on. Otherwise each large tensor is mapped anew, and its pages fault in."""
    from parmod.system.tf_internals import IsMklEnabled

    if not IsMklEnabled():
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(_NO_LIMIT_MB))


def is_cache_off() -> bool:
    return os.environ.get(CACHE, "").strip().lower() in ("off", "0", "false", "no", "none")


def xla_folder() -> str | None:
    """Where TensorFlow looks for compiled code and leaves it, if parmod was in time to choose."""
    return _xla_folder


def _set_xla_folder() -> None:
    """TensorFlow reads its flags once, as it starts. Child processes must not inherit this one."""
    global _xla_folder
    from parmod.system.tf_internals import TF_GetXlaConstantFoldingDisabled, eager_context

    given = os.environ.get(_XLA_FLAGS)
    is_set_by_user = given and ("persistent_cache" in given or not given.lstrip().startswith("--"))  # a file's name
    if _xla_folder or is_set_by_user or is_cache_off() or eager_context()._initialized:
        return
    _xla_folder = "ram://parmod-xla"  # in memory, since TensorFlow fails a compilation whose result it cannot write
    flags = f"--tf_xla_persistent_cache_directory={_xla_folder} --tf_xla_persistent_cache_device_types=CPU"
    os.environ[_XLA_FLAGS] = f"{given or ''} {flags}"
    try:
        TF_GetXlaConstantFoldingDisabled()  # asking for any flag makes it read them all
    finally:
        del os.environ[_XLA_FLAGS]
        os.environ.update({} if given is None else {_XLA_FLAGS: given})

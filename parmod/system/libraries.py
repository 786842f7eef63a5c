"""Process-wide settings of TensorFlow and its kin: thread counts, which change the bits, and usage reporting."""

import contextlib
import functools
import importlib
import math
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from parmod.system import devices, quotas
from parmod.system.imports import import_tensorflow
from parmod.utils import caller
from parmod.utils.errors import UsageError

_MAX_DEFAULT_THREADS = 8  # RL's networks are small: more threads only add hand-over time
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
CACHE = "PARMOD_CACHE"
_XLA_FLAGS = "TF_XLA_FLAGS"
_was_started_by_loading = False
_xla_folder: str | None = None
_AFFECT_BITS = ("tensorflow", "keras", "numpy", "onnxruntime", "tf2onnx", "gymnasium", "mujoco", "ale-py", "box2d")


def visible_cores() -> int:
    """The count that libraries go by."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """A container sees all of its node's cores, and is held to a quota of their time."""
    return math.ceil(min(visible_cores(), quotas.cores()))


def default_threads() -> int:
    """The count that TensorFlow already has in this process, or else one that follows the usable cores."""
    if "tensorflow" in sys.modules:
        from tensorflow.python.eager import context

        if context.context().intra_op_parallelism_threads or context.context()._initialized:
            return context.context().intra_op_parallelism_threads or visible_cores()
    return min(usable_cores(), _MAX_DEFAULT_THREADS)


def use_onednn(stored: str) -> None:
    """Reuse a job's oneDNN setting, unless the user has set one or TensorFlow has already read it."""
    if stored in ("0", "1") and "tensorflow" not in sys.modules:
        os.environ.setdefault(_ONEDNN, stored)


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
                f"{default_threads()}, and the count changes the results. Run the job in a fresh process."
            ) from None
    threadpoolctl.threadpool_limits(1, "blas")
    _stop_idle_spinning()
    _give_xla_a_folder()


def start_for_loading() -> None:
    global _was_started_by_loading
    import_tensorflow()
    from tensorflow.python.eager import context

    _was_started_by_loading |= not context.context()._initialized
    set_threads(default_threads())
    if caller.is_command_line():  # a program that loads a policy may have other work for its GPU
        devices.withhold_gpus()


def loading_fixed_other_threads(threads: int) -> bool:
    """TensorFlow's thread count cannot change once it has started."""
    return _was_started_by_loading and default_threads() != threads


def keras_settings() -> dict[str, Any]:
    """The global ones, which change how a user's layers are built, for `use_keras_settings` in another process."""
    if "keras" not in sys.modules:
        return {}
    config = sys.modules["keras"].config
    own = {name: getattr(config, name)() for name in ("floatx", "epsilon", "image_data_format")}
    return own | {"dtype_policy": config.dtype_policy().name}


def use_keras_settings(values: dict[str, Any]) -> None:
    for name, value in values.items():
        getattr(importlib.import_module("keras").config, f"set_{name}")(value)


def _stop_idle_spinning() -> None:
    """An idle TensorFlow thread spins, and so slows the busy one that shares its core. It has no public switch."""
    from tensorflow.python.eager import context

    runtime = context.context()
    if not runtime._initialized:
        runtime._config = runtime._config or context.config_pb2.ConfigProto()
        runtime._config.experimental.disable_thread_spinning = True


def is_cache_off() -> bool:
    return os.environ.get(CACHE, "").strip().lower() in ("off", "0", "false", "no", "none")


def xla_folder() -> str | None:
    """Where TensorFlow looks for compiled code and leaves it, if parmod was in time to choose."""
    return _xla_folder


def _give_xla_a_folder() -> None:
    """TensorFlow reads its flags once, as it starts. Child processes must not inherit this one."""
    global _xla_folder
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import context

    given = os.environ.get(_XLA_FLAGS)
    is_users = given and ("persistent_cache" in given or not given.lstrip().startswith("--"))  # or it names a file
    if _xla_folder or is_users or is_cache_off() or context.context()._initialized:
        return
    _xla_folder = "ram://parmod-xla"  # in memory, since TensorFlow fails a compilation whose result it cannot write
    flags = f"--tf_xla_persistent_cache_directory={_xla_folder} --tf_xla_persistent_cache_device_types=CPU"
    os.environ[_XLA_FLAGS] = f"{given or ''} {flags}"
    try:
        pywrap_tfe.TF_GetXlaConstantFoldingDisabled()  # asking for any flag makes it read them all
    finally:
        del os.environ[_XLA_FLAGS]
        os.environ.update({} if given is None else {_XLA_FLAGS: given})


def has_bfloat16(device: str = devices.CPU) -> bool:
    """Whether it multiplies them in hardware."""
    if devices.is_gpu(device):
        return devices.details(device).get("compute_capability", (0,)) >= (8,)
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(cpu_features())


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for library in ("parmod", *_AFFECT_BITS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def describe_machine() -> dict[str, str]:
    """Everything outside the job that its bits depend on."""
    return {"cpu": _cpu_name(), "onednn": os.environ.get(_ONEDNN, "default")} | _versions()


@functools.cache
def _cpu_facts() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    first_core = cpuinfo.read_text().split("\n\n")[0] if cpuinfo.exists() else ""
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}


def _cpu_name() -> str:
    parts = [_cpu_facts().get(key, "") for key in ("model name", "cpu family", "model", "CPU part")]
    return " ".join(filter(None, [platform.machine(), *parts]))


def cpu_features() -> list[str]:
    """The instruction sets, where the system tells."""
    return (_cpu_facts().get("flags") or _cpu_facts().get("Features", "")).split()

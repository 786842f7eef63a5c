"""The device that a module learns on: its name in the settings, and what TensorFlow must be told for it."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable
from typing import Any

from parmod.utils.errors import UsageError

AUTO, CPU = "auto", "cpu"
_withheld: list[dict[str, Any]] = []


def canonical(key: str, value: Any) -> str:
    """The device as auto, cpu or gpu:N. TensorFlow's and PyTorch's spellings are understood."""
    text = str(value).strip().lower().removeprefix("/").removeprefix("device:").replace("cuda", "gpu")
    if gpu := re.fullmatch(r"gpu(?::([0-9]{1,4}))?", text):
        return f"gpu:{int(gpu[1] or 0)}"
    if text not in (AUTO, CPU, "cpu:0"):
        raise UsageError(f"{key} must be auto, cpu, gpu or a GPU's number as in gpu:1, not {value!r}.")
    return text.removesuffix(":0")


def is_gpu(device: str) -> bool:
    return device.startswith("gpu")


def hide_gpus() -> None:
    """Hide the GPUs from this process and its children. Call it before TensorFlow looks for them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def withhold_gpus() -> None:
    """Keep TensorFlow in this process from creating a CUDA context on each GPU, unless it has already started.

    Unlike `hide_gpus`, this leaves them to an env and to child processes.
    """
    import tensorflow as tf

    from parmod.system.tf_internals import eager_context

    if not eager_context()._initialized:
        _withheld.extend(_gpus())
        tf.config.set_visible_devices([], "GPU")
        _gpus.cache_clear()


def are_withheld() -> bool:
    """Whether this machine has GPUs that only another process could use."""
    return bool(_withheld)


@functools.cache
def _gpus() -> list[dict[str, Any]]:
    """The details of each GPU that TensorFlow sees."""
    import tensorflow as tf

    return [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]


def require(device: str, scope: str) -> None:
    if is_gpu(device) and _number(device) >= (count := len(_withheld or _gpus())):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        advice = "Check nvidia-smi, and that the 'gpu' extra is installed."
        raise UsageError(
            f"{scope} asks for {device}, but TensorFlow sees {count or 'no'} GPU{'s' * (count > 1)}. "
            + (advice if visible is None else f"CUDA_VISIBLE_DEVICES is {visible!r}. {advice}")
        )


def claim(wanted: str, scope: str) -> str:
    """The device that a canonical name means in this process, made ready for exact runs.

    Call it within the module's `OpDeterminism`.
    """
    import tensorflow as tf

    device = ("gpu:0" if _gpus() else CPU) if wanted == AUTO else wanted
    require(device, scope)
    if is_gpu(device):
        tf.config.experimental.enable_tensor_float_32_execution(False)  # or matmuls would keep 10 of 23 mantissa bits
        if wants_determinism():
            set_op_determinism(True)
    return device


def wants_determinism() -> bool:
    """True unless TF_DETERMINISTIC_OPS=0, which an op without a deterministic kernel needs."""
    return os.environ.get("TF_DETERMINISTIC_OPS", "").strip().lower() not in ("0", "false")


def _number(device: str) -> int:
    return int(device.partition(":")[2])


def later_gpu(device: str, count: int) -> str:
    """The GPU that many after `device`. The CPU stays."""
    return f"gpu:{_number(device) + count}" if is_gpu(device) else device


def on(device: str) -> contextlib.AbstractContextManager:
    """A scope that places variables and ops on `device`. TensorFlow would otherwise choose any GPU."""
    if not _gpus():
        return contextlib.nullcontext()
    import tensorflow as tf

    return tf.device(f"/GPU:{_number(device)}" if is_gpu(device) else "/CPU:0")


def of_function(concrete: Any) -> str:
    """The device that a traced function must run on: XLA can reach no variable on another device."""
    for tensor in concrete.captured_inputs:
        if tensor.dtype.name == "resource" and (gpu := re.search(r"GPU:(\d+)$", tensor.device)):
            return f"gpu:{gpu[1]}"
    return CPU


def spans_devices(concrete: Any) -> bool:
    """Whether a traced function's variables lie on several devices. An int32 variable is always on the CPU."""
    return len({tensor.device for tensor in concrete.captured_inputs if tensor.dtype.name == "resource"}) > 1


def details(gpu: str) -> dict[str, Any]:
    return _gpus()[_number(gpu)]


def model_of(device: str) -> str | None:
    return details(device).get("device_name", "a GPU") if is_gpu(device) else None


def models_of(claimed: Iterable[str]) -> str:
    return ", ".join(sorted(set(filter(None, map(model_of, claimed))))) or "none"


class OpDeterminism:
    """A module's private copy of TensorFlow's process-wide determinism switch, which changes the bits of some ops.

    Within a `with` block the switch is as the last such block left it, and afterwards as it was before.
    """

    def __init__(self) -> None:
        self._is_on = is_op_deterministic()

    def __enter__(self) -> None:
        self._was_on = is_op_deterministic()
        set_op_determinism(self._is_on)

    def __exit__(self, *_error: object) -> None:
        self._is_on = is_op_deterministic()
        set_op_determinism(self._was_on)


def is_op_deterministic() -> bool:
    return _tf_config().is_op_determinism_enabled()


def set_op_determinism(is_on: bool) -> None:
    (_tf_config().enable_op_determinism if is_on else _tf_config().disable_op_determinism)()


@functools.cache
def _tf_config() -> Any:
    from parmod.system.tf_internals import tf_config

    return tf_config

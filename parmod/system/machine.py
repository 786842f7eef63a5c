"""What a job's bits depend on besides the job: the CPU, its cores and the libraries' versions."""

import contextlib
import functools
import math
import os
import platform
from importlib import metadata
from pathlib import Path

from parmod.system import devices, quotas

ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_AFFECT_BITS = ("tensorflow", "keras", "numpy", "onnxruntime", "tf2onnx", "gymnasium", "mujoco", "ale-py", "box2d")


def visible_cores() -> int:
    """The cores that this process may run on, by which libraries size their thread pools."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """The visible cores, or fewer if a container has a CPU quota."""
    return math.ceil(min(visible_cores(), quotas.cores()))


def has_bfloat16(device: str = devices.CPU) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware."""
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
    """The CPU's model, the oneDNN setting and the libraries' versions."""
    return {"cpu": _cpu_name(), "onednn": os.environ.get(ONEDNN, "default")} | _versions()


@functools.cache
def _cpuinfo() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    first_core = cpuinfo.read_text().split("\n\n")[0] if cpuinfo.exists() else ""
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}


def _cpu_name() -> str:
    parts = [_cpuinfo().get(key, "") for key in ("model name", "cpu family", "model", "CPU part")]
    return " ".join(filter(None, [platform.machine(), *parts]))


def cpu_features() -> list[str]:
    """The CPU's instruction sets, or none outside Linux."""
    return (_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split()

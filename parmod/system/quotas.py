"""The limits that a scheduler or a container has put on this process, in cgroup v1 or v2."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it. SLURM sets its limits some levels up."""
    memberships = [line.split(":", 2) for line in _read(_PROCESS / "cgroup").splitlines()]
    for mount in _read(_PROCESS / "mountinfo").splitlines():
        before, _, after = mount.partition(" - ")
        (root, top), kind, options = before.split()[3:5], after.split()[0], after.split()[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            wanted = controller if kind == "cgroup" else ""
            group = PurePosixPath(next((path for _, names, path in memberships if wanted in names.split(",")), root))
            inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (Path(top, level) for level in (inner, *inner.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # not Linux, or no limit of this kind
        return ""


def cores() -> float:
    """How many cores' time this process may use, or infinity."""
    shares = [math.inf]
    for group in _groups("cpu"):
        quota, period = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if quota.isdigit():  # and not "max" or -1
            shares.append(int(quota) / int(period))
    return min(shares)


def memory_bytes() -> float:
    """How much RAM this process may use, or infinity."""
    texts = [_read(group / name) for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min([math.inf, *(int(text) for text in texts if text.isdigit())])

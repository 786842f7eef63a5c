"""Refuses allocations that the machine could never hold."""

import psutil

from parmod.system import quotas
from parmod.utils.errors import UsageError


def memory_limit() -> int:
    """The machine's RAM in bytes, or this process's quota. Free RAM would vary from one start to the next."""
    return int(min(psutil.virtual_memory().total, quotas.memory_bytes()))


def require_memory(needed: int, what: str, advice: str) -> None:
    limit = memory_limit()
    if needed > limit:
        bound = "this job's memory quota is" if limit < psutil.virtual_memory().total else "this machine has"
        raise UsageError(f"{what} needs {needed / 1e9:,.1f} GB, but {bound} {limit / 1e9:,.1f} GB. {advice}")

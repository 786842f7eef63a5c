"""What a job tells a module while building it, so that constructors need no extra arguments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_jobdir: ContextVar[Path | None] = ContextVar("jobdir", default=None)
_seed: ContextVar[int | None] = ContextVar("seed", default=None)
_is_replica: ContextVar[bool] = ContextVar("is_replica", default=False)
_read_modules: ContextVar[Mapping[str, Any] | None] = ContextVar("read_modules", default=None)


def get_jobdir() -> Path | None:
    """The folder of the job whose code is running, or None outside a job."""
    return _jobdir.get()


def take_seed() -> int | None:
    """The seed meant for the module being built. Modules nested in it get None."""
    seed = _seed.get()
    _seed.set(None)
    return seed


def is_replica() -> bool:
    """Whether the module being built only acts, and so will never fill a buffer."""
    return _is_replica.get()


def get_read_modules() -> Mapping[str, Any] | None:
    """The replicas that the module being built reads, if it does."""
    return _read_modules.get()


@contextmanager
def reading(modules: Mapping[str, Any] | None) -> Iterator[None]:
    token = _read_modules.set(modules)
    try:
        yield
    finally:
        _read_modules.reset(token)


@contextmanager
def job_context(jobdir: Path | None, seed: int | None = None, *, replica: bool = False) -> Iterator[None]:
    jobdir_token, seed_token, replica_token = _jobdir.set(jobdir), _seed.set(seed), _is_replica.set(replica)
    try:
        yield
    finally:
        _is_replica.reset(replica_token)
        _seed.reset(seed_token)
        _jobdir.reset(jobdir_token)

"""How compiled updates compute: the job's precision and shards. It is in force in a module's learner.

The precision also is while any copy of the module is built.
"""

from contextvars import ContextVar
from typing import Any


class Arithmetic:
    def __init__(self, precision: str = "float32", chief: Any = None) -> None:
        self.precision = precision
        self.chief = chief  # which runs the updates in shards, if there are several
        self.traces = 0
        self.has_compiled = self.has_used_bfloat16 = self.has_compiled_update = False

    def __enter__(self) -> None:
        self._token = _in_force.set(self)

    def __exit__(self, *_error: object) -> None:
        _in_force.reset(self._token)


_in_force: ContextVar[Arithmetic | None] = ContextVar("arithmetic", default=None)


def in_force() -> Arithmetic:
    """On replicas and outside a job, that is float32."""
    return _in_force.get() or Arithmetic()

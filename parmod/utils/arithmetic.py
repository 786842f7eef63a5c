"""The job's settings that decide how compiled updates round, in force while a module is built and while it learns."""

from contextvars import ContextVar


class Arithmetic:
    def __init__(self, precision: str = "float32", kernels: str = "tuned") -> None:
        self.precision, self.kernels = precision, kernels
        self.has_used_bfloat16 = False

    def note_bfloat16(self) -> None:
        self.has_used_bfloat16 = True

    def __enter__(self) -> None:
        self._token = _in_force.set(self)

    def __exit__(self, *_error: object) -> None:
        _in_force.reset(self._token)


_in_force: ContextVar[Arithmetic | None] = ContextVar("arithmetic", default=None)


def in_force() -> Arithmetic:
    return _in_force.get() or Arithmetic()

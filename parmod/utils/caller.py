"""Lets a message name a flag on the command line, and an argument in Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_command_line = ContextVar("is_command_line", default=False)


@contextmanager
def command_line() -> Iterator[None]:
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def is_command_line() -> bool:
    return _is_command_line.get()


def either(on_command_line: str, in_python: str) -> str:
    return on_command_line if _is_command_line.get() else in_python


def option(name: str) -> str:
    """An option that takes a value."""
    return either("--" + name.replace("_", "-"), name)


def switch(name: str) -> str:
    return either(option(name), f"{name}=True")


def assignment(name: str, value: object) -> str:
    """A setting with its value."""
    return either(f"--set {name}={value}", f"{name}={value!r}")

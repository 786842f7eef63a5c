"""What is wrong with a user's module or its settings. A job refuses or warns, and `parmod check` lists findings."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from parmod.utils import context
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_is_strict = ContextVar("is_strict", default=True)
_given: ContextVar[Collection[str] | None] = ContextVar("given", default=None)  # None outside a job
_is_collecting = ContextVar("is_collecting", default=False)


class Finding(NamedTuple):
    """`check` is one of state, act, constant, untrained, hook, retracing, speed, replica, env and probe."""

    check: str
    message: str


def report(check: str, message: str) -> None:
    """What comes before the message's first colon must tell it from others."""
    logger.warning("%s", message, extra={"check": check})


@contextmanager
def refusing(is_strict: bool, given: Collection[str] = ()) -> Iterator[None]:
    """Surrounds a job's work on a module. `given` are the module's settings that come from no default or preset.

    A job that was stored when these faults only brought a warning is not strict, so that it can go on.
    """
    strict_token, given_token = _is_strict.set(is_strict), _given.set(given)
    try:
        yield
    finally:
        _given.reset(given_token)
        _is_strict.reset(strict_token)


def refuse(check: str, message: str) -> None:
    """For code that would not act as it is written. Replicas and loaded agents leave that to the learner."""
    if context.is_replica():
        return
    if _is_strict.get() and not _is_collecting.get():
        raise UsageError(message)
    report(check, message)


def refuse_setting(name: str, message: str) -> None:
    """For a setting that would not act. A default or a preset is not the user's doing, so it only brings a warning."""
    if context.is_replica():
        return
    given = _given.get()
    if _is_strict.get() and (given is None or name in given):
        raise UsageError(message)
    logging.getLogger("parmod.settings").warning("%s", message)


def refuse_if_given(name: str, message: str) -> None:
    """The same for a setting that is idle by design, so that its default or an old job's value brings no warning."""
    if (given := _given.get()) is None or name in given:
        refuse_setting(name, message)


@contextmanager
def collected() -> Iterator[list[Finding]]:
    """Yields the list that takes the reports in the log's place."""
    found: list[Finding] = []

    def take(record: logging.LogRecord) -> bool:
        finding = Finding(vars(record)["check"], record.getMessage())
        if all(known.message.partition(": ")[0] != finding.message.partition(": ")[0] for known in found):
            found.append(finding)
        return False

    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addFilter(take)
    token = _is_collecting.set(True)
    try:
        yield found
    finally:
        _is_collecting.reset(token)
        logger.removeFilter(take)
        logger.setLevel(level)

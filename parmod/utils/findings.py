"""Warnings about a user's module. A job says each once, and `parmod check` turns them into its findings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

logger = logging.getLogger(__name__)


class Finding(NamedTuple):
    """`check` is one of state, act, constant, untrained, hook, retracing, speed, replica, env and probe."""

    check: str
    message: str


def report(check: str, message: str) -> None:
    """What comes before the message's first colon must tell it from others."""
    logger.warning("%s", message, extra={"check": check})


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
    try:
        yield found
    finally:
        logger.removeFilter(take)
        logger.setLevel(level)

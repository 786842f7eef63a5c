"""Copies parmod's log into a job's job.log."""

import contextlib
import logging
import logging.handlers

from parmod.envs import validation
from parmod.runtime.checkpoints.folder import LOG, JobFolder
from parmod.utils import findings, secrets

_SAID_ONCE = validation.logger, findings.logger


class JobLog(logging.handlers.MemoryHandler):
    """Holds parmod's log until the job has proved valid, so that bad input writes nothing."""

    def __init__(self) -> None:
        super().__init__(capacity=1)
        self._source = logging.getLogger("parmod")
        self._old_level = self._source.level
        self._has_listener = self._source.hasHandlers()
        self._source.setLevel(min(logging.INFO, self._source.getEffectiveLevel()))
        self._source.addHandler(self)
        self._seen: set[str] = set()
        for logger in _SAID_ONCE:
            logger.addFilter(self._is_new)

    def _is_new(self, record: logging.LogRecord) -> bool:
        """Every worker and evaluation meets the same mistake, with other values after the colon."""
        topic = record.getMessage().partition(": ")[0]
        is_new = topic not in self._seen
        self._seen.add(topic)
        return is_new

    def emit(self, record: logging.LogRecord) -> None:
        if (message := secrets.scrubbed(record.getMessage())) != record.getMessage():  # for the user's handlers too
            record.msg, record.args = message, ()
        super().emit(record)
        if not self._has_listener and record.levelno == logging.WARNING and logging.lastResort:
            logging.lastResort.handle(record)  # as it would have, without this handler

    def write_to(self, folder: JobFolder) -> None:
        if self.target is None:
            self.target = logging.FileHandler(folder.path / LOG, encoding="utf-8", errors="backslashreplace")
            self.target.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            self.flush()

    def close(self) -> None:
        self._source.removeHandler(self)
        for logger in _SAID_ONCE:
            logger.removeFilter(self._is_new)
        self._source.setLevel(self._old_level)
        if self.target:
            with contextlib.suppress(OSError):
                self.target.close()
        super().close()

"""Runs a job under signals, and tells what interrupts it from outside from its own failures."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from parmod.runtime.checkpoints.backup import NotUploadedError
from parmod.runtime.checkpoints.folder import Summary
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.loop.session import Session, StartOptions
from parmod.stores import LeaseLostError
from parmod.system.files import WriteError
from parmod.system.signals import Stopper
from parmod.utils.errors import NonFiniteError, StateError, UsageError

if TYPE_CHECKING:
    from parmod.runtime.loop.trainer import Trainer

logger = logging.getLogger(__name__)
_OWN_FAILURES = (WriteError, NonFiniteError, StateError, LeaseLostError, NotUploadedError)  # no signal causes these


def run_job(
    job: JobSpec, options: StartOptions, observe: Callable[["Trainer"], None] = lambda trainer: None
) -> Summary:
    """`observe` is called after every round."""
    with Stopper(options.max_minutes, owns_process=options.owns_process) as stopper:
        session = Session(job, options, stopper)
        try:
            _run(session, stopper, observe)
        except BaseException as error:
            if not (isinstance(error, NotUploadedError) and stopper.reason):
                session.close(error)
                raise
            logger.warning("%s", error)
        session.close()
    return session.folder.summary()


def _run(session: Session, stopper: Stopper, observe: Callable[["Trainer"], None]) -> None:
    try:
        session.open()
        session.train(stopper, observe)
    except Exception as error:
        if session.has_begun and not session.folder.is_in_place():
            raise session.follow_folder() from None
        is_bad_input = isinstance(error, UsageError) and not session.has_begun
        if is_bad_input or isinstance(error, _OWN_FAILURES) or not stopper.was_signalled():
            raise
        # A scheduler signals every process, so an env's simulator or a cluster's Ray may have ended in mid-round.
        logger.warning(
            "%s came with %s: %s. So the job stops at its last checkpoint. %s",
            stopper.reason,
            type(error).__name__,
            str(error).strip().rpartition("\n")[2].rstrip(".") or "a process has gone",
            session.way_on,
        )
        if not session.has_begun:
            raise KeyboardInterrupt from None
        session.stop_at_last_checkpoint()

"""Keeps an overwritten job inside its folder, until the new one has saved a trained round.

Its job.json moves in last and out first. So after a kill, a folder of it without one is a move to be undone.
"""

import contextlib
import logging
from pathlib import Path

from parmod.runtime.checkpoints.folder import RECORD, REPLACED, JobFolder
from parmod.system import files
from parmod.system.temporary import temporary_name

logger = logging.getLogger(__name__)


def holds_replaced_job(folder: JobFolder) -> bool:
    return (folder.path / REPLACED / RECORD).exists()


def set_aside(folder: JobFolder) -> None:
    """Make room for a new job. One that has yet to replace its own predecessor is just deleted."""
    if holds_replaced_job(folder):
        folder.clear()
        return
    aside = folder.path / REPLACED
    folder.write_record(folder.require_record())  # it may have been lost
    with files.naming_failures(aside):
        for path in [*folder.job_files(), folder.path / RECORD]:
            target = aside / path.relative_to(folder.path)
            files.make_folders(target.parent, below=folder.path)
            path.rename(target)
        files.sync_folder(aside)
    folder.remove_empty_exports()
    logger.info("The old job stays in %s until this one has saved a trained round.", aside)


def settle(folder: JobFolder, *, has_failed: bool = False) -> None:
    """Delete the old job if the new one has trained, and bring it back if that has failed or never began."""
    aside = folder.path / REPLACED
    if not aside.is_dir():
        return
    with files.naming_failures(aside):
        if not holds_replaced_job(folder):
            _move_back(aside, folder.path)
        elif any(checkpoint.round for checkpoint in folder.checkpoints.newest_first()):
            files.remove(aside.rename(temporary_name(aside)))
        elif has_failed or folder.read_record() is None:
            folder.clear()
            (aside / RECORD).rename(folder.path / RECORD)
            _move_back(aside, folder.path)
            logger.info("The job that was to be overwritten is back in %s.", folder.path)


def _move_back(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if (target / path.name).is_dir() and path.is_dir():
            _move_back(path, target / path.name)
        else:
            path.rename(target / path.name)
    with contextlib.suppress(OSError):  # NFS keeps what a reader has open
        source.rmdir()

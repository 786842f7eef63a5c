"""Tells a job's own folder from a copy of it, which must not write to the job's store, mirror or tracker."""

import contextlib
import os
from typing import Any

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.utils.errors import ParmodError

Record = dict[str, Any]


def home_of(folder: JobFolder) -> dict[str, Any]:
    """The folder's path, as UTF-8 in any locale, and its inode, which a move within a disk keeps but no copy."""
    return {"path": os.fsencode(folder.path).decode(errors="surrogateescape"), "inode": folder.path.stat().st_ino}


def is_at_home(folder: JobFolder, record: Record) -> bool:
    return record.get("home", {}).get("inode") == folder.path.stat().st_ino


def is_beside_its_original(folder: JobFolder, record: Record) -> bool:
    if "home" in record and not is_at_home(folder, record):
        with contextlib.suppress(OSError, ParmodError):
            original = JobFolder(os.fsdecode(record["home"]["path"].encode(errors="surrogateescape")))
            return not original.path.samefile(folder.path) and original.require_record()["id"] == record["id"]
    return False


def for_elsewhere(record: Record) -> Record:
    return {key: value for key, value in record.items() if key != "home"}

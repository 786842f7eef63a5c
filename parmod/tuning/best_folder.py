"""Copies a search's best trial to a folder, in which the user may have resumed an earlier copy."""

import contextlib
import itertools
import json
import logging
from pathlib import Path

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.system import files
from parmod.system.temporary import remove_abandoned, temporary_name
from parmod.tuning.storage import SearchStorage, sizes_under

logger = logging.getLogger(__name__)
_ORIGIN = ".origin.json"  # the checkpoint that the folder is a copy of, and the files that it came with


def place_best(storage: SearchStorage, checkpoint: str, target: Path) -> bool:
    """Copy the checkpoint to `target`, and move any other work there aside.

    Returns False, and copies nothing, if `target` is that trial with the user's work on top.
    """
    fresh, origin = temporary_name(target), _origin_of(target)
    is_untouched = origin.get("files") == {name: size for name, size in sizes_under(target).items() if name != _ORIGIN}
    if origin.get("checkpoint") == checkpoint and JobFolder(target).read_record():
        return is_untouched
    remove_abandoned(target.parent)
    try:
        storage.fetch_job(checkpoint, fresh)
        if not origin and _is_copy(JobFolder(target), JobFolder(fresh)):
            return sizes_under(target) == sizes_under(fresh)
        files.write_json(fresh / _ORIGIN, {"checkpoint": checkpoint, "files": sizes_under(fresh)})
        with files.naming_failures(target):
            if is_untouched:
                files.remove(target.rename(temporary_name(target)))
            elif target.exists():
                names = (target.with_name(f"{target.name}-{number}") for number in itertools.count(1))
                aside = target.rename(next(name for name in names if not name.exists()))
                logger.warning("%s held other work than this trial, which is now in %s.", target, aside)
            fresh.rename(target)
    finally:
        files.remove(fresh)
    return True


def _origin_of(folder: Path) -> dict[str, object]:
    with contextlib.suppress(OSError, TypeError, ValueError):
        return dict(json.loads((folder / _ORIGIN).read_bytes()))
    return {}


def _is_copy(folder: JobFolder, trial: JobFolder) -> bool:
    """Whether the folder is intact, and holds the trial's last checkpoint or was resumed from it."""
    newest, last = next(folder.checkpoints.newest_first(), None), next(trial.checkpoints.newest_first()).manifest
    if newest is None or folder.checkpoints.verify(newest, buffers=False).problems:
        return False
    resumes = [*last["resumed_from"], last["env_steps"]]
    was_resumed = newest.manifest["id"] == last["id"] and newest.manifest["resumed_from"][: len(resumes)] == resumes
    return was_resumed or newest.manifest["digest"] == last["digest"]

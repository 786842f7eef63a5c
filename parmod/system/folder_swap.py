"""Replaces several files of a folder at once, and keeps its others."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from parmod.system import files
from parmod.system.temporary import remove_abandoned, temporary_name

_WORKING_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


@contextlib.contextmanager
def replacing(folder: Path, entries: Sequence[Path]) -> Iterator[Path]:
    """Yields a folder to write `entries` in, by the same relative paths. Afterwards `folder` has all of them, or none.

    An entry that is not written is removed from `folder`. Where the system cannot swap `folder` for another, they move
    one by one. The last entry is then absent meanwhile, so it should be the one that marks the whole.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    is_fixed = folder.is_dir() and (
        os.path.ismount(folder) or Path.cwd().is_relative_to(folder) or not os.access(folder.parent, os.W_OK)
    )
    staging = temporary_name(folder / "new" if is_fixed else folder)
    remove_abandoned(staging.parent)
    staging.mkdir()
    try:
        yield staging
        for path in [*staging.rglob("*"), staging]:
            files.sync_folder(path)  # it syncs a file too
        if not folder.exists():
            staging.rename(folder)
        elif is_fixed or not _swap(staging, folder, entries):
            _move_each(staging, folder, entries)
        files.sync_folder(staging.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _swap(staging: Path, folder: Path, entries: Sequence[Path]) -> bool:
    """Exchange the two folders. False without hard links or an atomic rename, as on NFS or outside Linux."""
    if (rename := getattr(ctypes.CDLL(None), "renameat2", None)) is None:
        return False

    def replaced(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder) in entries]

    try:
        shutil.copytree(folder, staging, symlinks=True, ignore=replaced, copy_function=os.link, dirs_exist_ok=True)
    except OSError:
        return False
    return rename(_WORKING_FOLDER, os.fsencode(staging), _WORKING_FOLDER, os.fsencode(folder), _EXCHANGE) == 0


def _move_each(staging: Path, folder: Path, entries: Sequence[Path]) -> None:
    old = [entry for entry in reversed(entries) if os.path.lexists(folder / entry)]
    moves = [(folder / entry, temporary_name(staging / entry)) for entry in old]
    moves += [(staging / entry, folder / entry) for entry in entries if (staging / entry).exists()]
    with contextlib.ExitStack() as undoing:
        for source, target in moves:
            target.parent.mkdir(exist_ok=True)
            source.rename(target)
            undoing.callback(target.rename, source)
        undoing.pop_all()

"""Finds a dataset by its path or its Minari id."""

from pathlib import Path

from parmod.datasets.flat_files import SUFFIXES, FlatFile
from parmod.datasets.minari_folders import METADATA, MinariFolder, local_root
from parmod.utils.errors import UsageError

Source = FlatFile | MinariFolder


def findable(name: str) -> str:
    """The name that finds the same data from any working folder. A Minari id stays as it is."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def open_source(name: str, *, is_strict: bool = True) -> Source:
    path = Path(findable(name))
    if path.is_file():
        if path.suffix.lower() not in SUFFIXES:
            raise UsageError(f"A dataset is a Minari folder, or a file that ends in {', '.join(SUFFIXES)}, not {path}.")
        return FlatFile(path, is_strict=is_strict)
    folder = local_root() / path  # which is `path` itself if that is absolute
    for data in (folder / "data", folder):
        if (data / METADATA).is_file():
            return MinariFolder(data)
    if folder.is_dir():
        raise UsageError(f"{folder} is no Minari dataset: it has no data/{METADATA}.")
    elsewhere = "" if path.is_absolute() else f", neither in {Path.cwd()} nor among Minari's in {local_root()}"
    raise UsageError(
        f"There is no dataset {name}{elsewhere}. If it has moved, name its new place. parmod downloads none."
    )

"""Finds a dataset by its path or its Minari id."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from parmod.datasets import flat_files, tables
from parmod.datasets.minari_folders import METADATA, MinariFolder, local_root
from parmod.datasets.tables.roles import Roles
from parmod.utils import caller
from parmod.utils.errors import UsageError

if TYPE_CHECKING:
    from parmod.datasets.tables.table import Table

Source: TypeAlias = "flat_files.FlatFile | MinariFolder | Table"
SUFFIXES = (*tables.SUFFIXES, *flat_files.SUFFIXES)


def findable(name: str) -> str:
    """The name that finds the same data from any working folder. A Minari id stays as it is."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() and name != tables.DATA_FRAME else name


def open_source(
    name: str,
    columns: Mapping[str, Any] | None = None,
    info_keys: Sequence[str] = (),
    frame: Any = None,
    *,
    is_strict: bool = True,
) -> Source:
    """`columns` and `info_keys` say what to read of a table. `frame` is the DataFrame, if `name` stands for one."""
    path, is_frame = Path(findable(name)), name == tables.DATA_FRAME
    if is_frame and frame is None:
        raise UsageError(
            "This job learns from a DataFrame, which is not stored. Run its script, or give "
            f"{caller.option('dataset')} the same table."
        )
    if is_frame or (path.is_file() and tables.is_table(path)):
        from parmod.datasets.tables.table import Table

        return Table(frame if is_frame else path, Roles.of(columns or {}), info_keys)
    if path.is_file():
        if path.suffix.lower() not in flat_files.SUFFIXES:
            raise UsageError(f"A dataset is a Minari folder, or a file that ends in {', '.join(SUFFIXES)}, not {path}.")
        return flat_files.FlatFile(path, is_strict=is_strict)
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

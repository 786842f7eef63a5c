"""Which of a table's columns holds which entry of an env's observation or action."""

import re
from collections.abc import Sequence

from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest


def _plain(name: str) -> str:
    return re.sub(r"\W", "_", name)


def column_names(spaces: Nest, root: str) -> dict[str, list[str]]:
    """For each part by its path, the columns that `collect` writes, such as obs_pipeline_0."""
    names = {}
    for path, space in nest.named_leaves(spaces):
        stem = _plain(f"{root}_{path}" if path else root)
        names[path] = [stem] if space.size == 1 else [f"{stem}_{index}" for index in range(space.size)]
    return names


def columns_by_part(columns: Sequence[str], spaces: Nest, root: str, *, needs_all: bool = True) -> dict[str, list[str]]:
    """For each part by its path, the columns of its entries. They go by name for a Dict, and else in their order.

    `root` is "obs" or "action". Without `needs_all`, some keys of a Dict may have no columns.
    """
    sizes = {path: space.size for path, space in nest.named_leaves(spaces)}
    if not isinstance(spaces, dict):
        if len(columns) != sum(sizes.values()):
            raise UsageError(f"columns.{root} has {len(columns)} columns, and the env's {root} {sum(sizes.values())}.")
        remaining = iter(columns)
        return {path: [next(remaining) for _ in range(size)] for path, size in sizes.items()}
    indexed: dict[str, list[tuple[int, str]]] = {path: [] for path in sizes}
    wanted = ", ".join(name.removeprefix(f"{root}_") for names in column_names(spaces, root).values() for name in names)
    for column in columns:
        matches = [
            (len(path), path, int(match[2] or 0))
            for path in sizes
            if (match := re.fullmatch(rf"({root}_)?{_plain(path)}(?:_*(\d+)_*)?", _plain(column)))
        ]
        if not matches:
            raise UsageError(f"The env's {root} has no place for the column {column}. Its entries are {wanted}.")
        _, path, index = max(matches)
        indexed[path].append((index, column))
    for path, found in indexed.items():
        if len(found) != sizes[path] and (found or needs_all):
            raise UsageError(
                f"columns.{root} has {len(found)} columns for the {sizes[path]} entries of the env's {path}. All its "
                f"entries are {wanted}."
            )
    return {path: [column for _, column in sorted(found)] for path, found in indexed.items() if found}

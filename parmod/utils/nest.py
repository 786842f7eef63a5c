"""Nests: dicts, tuples and lists whose leaves are usually arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

Nest = Any
"""An array or a tensor, or dicts and tuples of them."""


def map_nest(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` leaf by leaf. The first nest gives the structure and the order."""
    if type(nest) is np.ndarray:  # the common case, on every env step
        return function(nest, *others)
    if isinstance(nest, dict):
        if not others:
            return {key: map_nest(function, value) for key, value in nest.items()}
        return {key: map_nest(function, value, *[other[key] for other in others]) for key, value in nest.items()}
    if isinstance(nest, (tuple, list)):
        items = [map_nest(function, *values) for values in zip(nest, *others, strict=True)]
        return items if isinstance(nest, list) else tuple(items)
    return function(nest, *others)


def leaves(nest: Nest) -> list[Any]:
    if type(nest) is np.ndarray:
        return [nest]
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, (tuple, list)):
        return [leaf for item in nest for leaf in ((item,) if type(item) is np.ndarray else leaves(item))]
    return [nest]


def named_leaves(nest: Nest, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(nest, (dict, tuple, list)):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from named_leaves(item, f"{path}/{key}" if path else str(key))
    else:
        yield path, nest


def pack_as(structure: Nest, values: Iterable[Any]) -> Nest:
    remaining = iter(values)
    return map_nest(lambda _: next(remaining), structure)


def stack(nests: Sequence[Nest]) -> Nest:
    first = nests[0]
    if isinstance(first, dict):
        return {key: stack([nest[key] for nest in nests]) for key in first}
    if isinstance(first, (tuple, list)):
        items = list(map(stack, zip(*nests, strict=True)))
        return items if isinstance(first, list) else tuple(items)
    return np.array(nests)


def concatenate(nests: Sequence[Nest], axis: int = 0) -> Nest:
    return nests[0] if len(nests) == 1 else map_nest(lambda *arrays: np.concatenate(arrays, axis), *nests)


def rows_at(nest: Nest, index: Any) -> Nest:
    """Each array, indexed."""
    return map_nest(lambda array: array[index], nest)


def _locked(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


def read_only(nest: Nest) -> Nest:
    """Fresh containers around views that cannot be written through."""
    return _locked(nest) if type(nest) is np.ndarray else map_nest(_locked, nest)

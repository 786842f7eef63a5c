"""Moves the shards' arrays between the learners. The library only carries bytes: its all-reduce has no fixed order."""

from collections.abc import Sequence

import numpy as np

from parmod.graphs.sharding.program import Array
from parmod.system.collectives import ALIGNMENT, Collective, aligned_bytes

Arrays = list[np.ndarray]


def add_term(sums: Arrays, term: np.ndarray, number: int, count: int) -> None:
    """Takes term `number` of a learner's `count` into `sums`, and at once adds all that the tree lets it.

    The tree adds neighbours, then their sums likewise, and so on. A learner can follow it alone within each block of
    terms whose length is a power of two that divides `count`.
    """
    sums.append(term)
    block = 2
    while count % block == 0 and (number + 1) % block == 0:
        sums[-2:] = _added_in_pairs(sums[-2:])
        block *= 2


def summed(blocks: list[Arrays], specs: Sequence[Array], collective: Collective) -> Arrays:
    """The sums over all shards. `blocks` has what `add_term` has left for each of the `specs`, which share a dtype.

    Each learner adds up one slice of them all, so its traffic and memory do not grow with their number.
    """
    learners, count = collective.size, len(blocks[0])
    if learners == 1:
        return list(map(_total, blocks))
    slices = _packed(list(zip(*blocks, strict=True)), specs, learners).reshape(count, learners, -1).swapaxes(0, 1)
    mine = collective.all_to_all(np.ascontiguousarray(slices)).view(specs[0].dtype).reshape(learners * count, -1)
    return _unpacked(collective.all_gather(_total(list(mine))), specs)


def _total(terms: Arrays) -> np.ndarray:
    while len(terms) > 1:
        terms = _added_in_pairs(terms)
    return terms[0]


def _added_in_pairs(terms: Arrays) -> Arrays:
    with np.errstate(all="ignore"):  # the job reports what is not finite
        sums = list(map(np.add, terms[::2], terms[1::2]))
    return sums + terms[2 * len(sums) :]


def gathered(parts: list[Arrays], specs: Sequence[Array], collective: Collective) -> list[Arrays]:
    """The arrays of all shards, from those of this learner's."""
    if collective.size == 1:
        return parts
    rows = collective.all_gather(_packed(parts, specs)).reshape(collective.size * len(parts), -1)
    return [_unpacked(row, specs) for row in rows]


def _spans(specs: Sequence[Array]) -> list[slice]:
    """Each is aligned, so that TensorFlow uses it without a copy."""
    spans, start = [], 0
    for spec in specs:
        spans.append(slice(start, start + spec.nbytes))
        start += _rounded_up(spec.nbytes, ALIGNMENT)
    return spans


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _packed(rows: Sequence[Sequence[np.ndarray]], specs: Sequence[Array], slices: int = 1) -> np.ndarray:
    """`[len(rows), bytes]`, which can be cut into that many equal `slices`."""
    spans = _spans(specs)
    width = _rounded_up(spans[-1].stop, slices * ALIGNMENT)
    buffer = aligned_bytes(len(rows) * width).reshape(len(rows), width)
    for span, following in zip(spans, [*spans[1:], slice(width, None)], strict=True):
        buffer[:, span.stop : following.start] = 0
    for row, arrays in zip(buffer, rows, strict=True):
        for place, array in zip(_unpacked(row, specs), arrays, strict=True):
            place[...] = array
    return buffer


def _unpacked(row: np.ndarray, specs: Sequence[Array]) -> Arrays:
    return [row[span].view(spec.dtype).reshape(spec.shape) for span, spec in zip(_spans(specs), specs, strict=True)]

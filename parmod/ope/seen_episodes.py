"""Recognises the episodes of a log that a policy learned from. On those, every estimate would flatter it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from parmod.ope.log import chunks, rows_of_episodes
from parmod.utils import nest

_HASHED_STEPS = 8
# A fingerprint's bits hash the first step, the steps so far, and their discrete values alone.
_FIRST_STEP, _ALL_STEPS, _DISCRETE = np.uint64(2**64 - 2**30), np.uint64(2**30 - 2**12), np.uint64(2**12 - 1)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_BY_CHANCE = 0.02  # the share of new episodes that may be taken for old ones
_SHORTEST_RUN, _LONGEST_RUN = 8, 128


def _mixed(hashes: np.ndarray) -> np.ndarray:
    hashes = hashes * _ODD
    hashes = (hashes ^ hashes >> np.uint64(29)) * _ODD
    return hashes ^ hashes >> np.uint64(32)


def _hashed(columns: list[np.ndarray], rows: int) -> np.ndarray:
    hashes = np.ones(rows, np.uint64)
    for column in columns:
        words = np.ascontiguousarray(column).reshape(rows, -1).view(f"u{column.itemsize}")
        factors = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
        hashes = _mixed(hashes + np.einsum("ij,j->i", words, factors, dtype=np.uint64))
    return hashes


def fingerprints(starts: np.ndarray, lengths: np.ndarray, take: Callable[[np.ndarray], dict[str, Any]]) -> np.ndarray:
    """A hash of each episode's first observations and actions, which `take` gives by row.

    Rewards are left out, since the same episodes may be judged by another.
    """
    lengths = np.minimum(lengths, _HASHED_STEPS)
    firsts, hashes = lengths.cumsum() - lengths, []
    for rows in chunks(rows_of_episodes(starts, lengths, np.arange(len(starts)))):
        steps = take(rows)
        parts = nest.leaves([steps["obs"], steps["action"]])
        hashes.append([_hashed(some, len(rows)) for some in (parts, [one for one in parts if one.dtype.kind != "f"])])
    by_row = np.concatenate(hashes, 1)
    times = (np.arange(by_row.shape[1]) - np.repeat(firsts, lengths)).astype(np.uint64)
    of_all, of_discrete = np.add.reduceat(_mixed(by_row + times), firsts, 1)
    return by_row[0, firsts] & _FIRST_STEP | of_all & _ALL_STEPS | of_discrete & _DISCRETE


class Seen(NamedTuple):
    """A dataset's episodes in their order. Those that a policy did not train on were held out."""

    fingerprints: np.ndarray
    is_trained_on: np.ndarray


def merged(*lists: Iterable[tuple]) -> list[Seen]:
    """With one entry for each dataset. An episode that was ever trained on stays so."""
    by_data: dict[int, Seen] = {}
    for seen in (Seen(*entry) for entries in lists for entry in entries):
        earlier = by_data.setdefault(key := hash(seen.fingerprints.tobytes()), seen)
        by_data[key] = Seen(seen.fingerprints, seen.is_trained_on | earlier.is_trained_on)
    return list(by_data.values())


class Overlap(NamedTuple):
    """Marks a log's episodes. It is not `is_certain` if further ones were seen, which cannot be told from new ones."""

    trained_on: np.ndarray
    held_out: np.ndarray
    is_certain: bool


def overlap(found: np.ndarray, datasets: Iterable[Seen]) -> Overlap:
    trained_on, is_known, is_certain = *np.zeros((2, len(found)), bool), True
    for seen in datasets:
        places = _places(found, seen.fingerprints)
        by_chance = len(found) * min(_repeated_share(seen.fingerprints & _FIRST_STEP), _BY_CHANCE)
        if (places >= 0).sum() <= min(by_chance + 4 * np.sqrt(by_chance), 2 * _BY_CHANCE * len(found)):
            places[:] = -1
        is_known |= places >= 0
        trained_on |= (places >= 0) & seen.is_trained_on[places]
        is_certain &= not _is_too_alike(found[places < 0], seen.fingerprints)
    return Overlap(trained_on, is_known & ~trained_on, is_certain)


def _repeated_share(keys: np.ndarray) -> float:
    """Also the chance that a new key is among these (Good, 1953)."""
    return 1 - int((np.unique_counts(keys).counts == 1).sum()) / len(keys)


def _looked_up(found: np.ndarray, known: np.ndarray) -> np.ndarray:
    order = known.argsort()
    places = order[np.searchsorted(known[order], found).clip(max=len(known) - 1)]
    return np.where(known[places] == found, places, -1)


def _places(found: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each episode's place among the known ones, or -1."""
    if np.array_equal(found, known):
        return np.arange(len(found))
    if _repeated_share(known & _FIRST_STEP) <= _BY_CHANCE:  # this also finds an episode that has gone on since
        places = _looked_up(found & _FIRST_STEP, known & _FIRST_STEP)
    else:
        places = _looked_up(found, known) if _repeated_share(known) <= _BY_CHANCE else _places_in_runs(found, known)
    rounded_otherwise = _places_in_runs(found & _DISCRETE, known & _DISCRETE)
    return np.where(places >= 0, places, rounded_otherwise)


def _places_in_runs(found: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Where keys are often equal by chance, only a run of them counts. It is twice as long as tells the known apart."""
    places, run, is_telling = np.full(len(found), -1), 1, False
    while not is_telling:
        if run == _LONGEST_RUN or min(len(found), len(known)) <= run:
            return places
        is_telling = 2 * run >= _SHORTEST_RUN and run * _repeated_share(known) <= _BY_CHANCE
        found, known = (_mixed(keys[:-run]) + keys[run:] for keys in (found, known))
        run *= 2
    matches = _looked_up(found, known)
    firsts = np.flatnonzero(matches >= 0)
    for offset in range(run):
        places[firsts + offset] = matches[firsts] + offset
    return places


def _is_too_alike(found: np.ndarray, known: np.ndarray) -> bool:
    """Whether they are more like the known episodes than new ones would be, as a shuffled part of those is."""
    if not len(found):
        return False
    distinct, counts = np.unique_counts(known)
    places = _looked_up(found, distinct)
    noise = np.sqrt(0.25 / len(found) + 0.5 / len(known))
    if np.mean(places >= 0) > _repeated_share(known) + 4 * noise:
        return True

    def surplus(drawn: np.ndarray) -> int:
        return int((drawn - counts).clip(0).sum())

    if_new = surplus(np.random.default_rng(0).multinomial(len(found), counts / len(known)))
    here = surplus(np.bincount(places[places >= 0], minlength=len(counts))) + int((places < 0).sum())
    return if_new >= 30 and len(counts) >= 30 and here < if_new / 3

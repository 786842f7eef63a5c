"""Finds the episodes of a log that a policy did not learn from. On the others, every estimate would flatter it."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from parmod.datasets.columns import PROBABILITY, observed_masks
from parmod.datasets.dataset import Dataset, split_episodes
from parmod.datasets.sources import Source, open_source
from parmod.ope.log import Log
from parmod.runtime.config.offline import prefill_of
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.spaces import Spec


def read_log(source: Source, spec: Spec) -> tuple[Log, np.ndarray]:
    """All its rows. Also returns which episodes are one row that was cut."""
    names, blocks = ("obs", "action", "reward", "terminated", "truncated", "mask", PROBABILITY), []
    for steps in source.steps(spec, (), keeps_cut_rows=True):
        if spec._has_mask_in_obs and "mask" not in steps and len(steps["reward"]):
            steps |= observed_masks(source.name, steps | {"next_obs": steps["obs"]}, spec.action)
        blocks.append({name: steps[name] for name in names if name in steps})
    if not blocks:
        raise UsageError(f"{source.name} has no steps.")
    rows = nest.concatenate([{name: block[name] for name in set(blocks[0]).intersection(*blocks)} for block in blocks])
    ends = np.flatnonzero(rows["terminated"] | rows["truncated"])
    lengths = np.diff(ends, prepend=-1)
    log = Log(spec, lengths, rows["obs"], rows["action"], rows["reward"], rows.get(PROBABILITY), rows.get("mask"))
    return log, (lengths == 1) & ~rows["terminated"][ends]


def _fingerprints(log: Log) -> np.ndarray:
    """A hash of each episode's observations, actions and rewards."""
    rows = log.time.astype(np.uint64)
    for part in nest.leaves([log.obs, log.action, log.reward]):
        words = np.ascontiguousarray(part).reshape(len(part), -1).view(f"u{part.itemsize}")
        factors = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1
        rows = (rows + np.einsum("ij,j->i", words, factors, dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        rows ^= rows >> np.uint64(29)
    return np.add.reduceat(rows, log.starts)


def _among(found: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Marks as many of the episodes `found` with each fingerprint as are `known` to have it."""
    order = np.random.default_rng(0).permutation(len(found))
    order = order[found[order].argsort(kind="stable")]
    ordered, known, marked = found[order], np.sort(known), np.zeros(len(found), bool)
    copies = np.searchsorted(known, ordered, "right") - np.searchsorted(known, ordered)
    marked[order] = np.arange(len(found)) - np.searchsorted(ordered, ordered) < copies
    return marked


class Seen(NamedTuple):
    """Marks the episodes of a log that the job trained on, and those that it held out."""

    trained_on: np.ndarray
    held_out: np.ndarray


def _if_the_jobs(trained: Trained, source: Source) -> tuple[np.ndarray, np.ndarray] | None:
    """The fingerprints of the job's training and held-out episodes, if this is its data."""
    resolved = trained.resolved
    with contextlib.closing(Dataset(source, resolved.spec, resolved.config.info_keys)) as dataset:
        if dataset.digest != trained.checkpoint.manifest["dataset"]["sha256"]:
            return None
    log, is_one_cut_row = read_log(source, resolved.spec)
    fingerprints = _fingerprints(log)
    if len(fingerprints) > len(dataset.ends):  # such an episode has no step to learn from
        fingerprints = fingerprints[~is_one_cut_row]
    parts = split_episodes(len(dataset.ends), resolved.config.held_out_share(has_env=resolved.has_env))
    return fingerprints[parts[0]], fingerprints[parts[1]]


def _of_the_job(trained: Trained, name: str, frame: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The log under evaluation may be the job's data in a new place."""
    resolved, config = trained.resolved, trained.resolved.config
    for place, data in ((str(config.dataset), resolved.frame), (name, frame)):
        with contextlib.suppress(UsageError):
            source = open_source(place, config.columns, config.info_keys, data, is_strict=resolved.is_strict)
            if found := _if_the_jobs(trained, source):
                return found
    return None


def seen_episodes(trained: Trained, log: Log, name: str, frame: Any) -> Seen | None:
    """None if the job's data is gone, so that nothing can be told."""
    config, nothing = trained.resolved.config, np.zeros(len(log.lengths), bool)
    module = trained.resolved.modules[trained.resolved.acting_scope]
    known: tuple[np.ndarray, np.ndarray] | None = None
    if config.dataset:
        known = _of_the_job(trained, name, frame)
    elif prefill := prefill_of(module.factory, module.config):
        with contextlib.suppress(UsageError):
            known = _fingerprints(read_log(open_source(prefill, config.columns), log.spec)[0]), np.zeros(0, np.uint64)
    else:
        return Seen(nothing, nothing)
    if known is None:
        return None
    found, every = _fingerprints(log), np.concatenate(known)
    is_known = _among(found, every)
    # In a small task, new episodes equal old ones by chance, about as often as those equal each other.
    by_chance = 1 - (np.unique_counts(every).counts == 1).mean()
    if is_known.sum() < len(every) and by_chance > 0.01 and np.isin(found, every).mean() < 2 * by_chance:
        return Seen(nothing, nothing)
    trained_on = _among(found, known[0])
    return Seen(trained_on, np.isin(found, known[1]) & ~trained_on)

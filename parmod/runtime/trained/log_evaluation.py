"""Off-policy evaluation of a trained job or of a plain function, on a dataset."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from parmod.datasets import tables
from parmod.datasets.columns import PROBABILITY, observed_masks
from parmod.datasets.dataset import split_episodes
from parmod.datasets.sources import Source, findable, open_source
from parmod.ope.log import Log
from parmod.ope.seen_episodes import Overlap, Seen, fingerprints, merged, overlap
from parmod.ope.verdict import NEVER_LOGGED, UNKNOWN, judge
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.config import offline
from parmod.runtime.config.job_config import HELD_OUT_LOSS, JOB_PREFIX, JobConfig
from parmod.runtime.config.setting_layers import JOB, SettingLayers
from parmod.runtime.loop import code_digests, job_datasets
from parmod.runtime.trained.function_policies import env_observations, function_actions
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import caller, nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import Spec

_MIXED_IN = (
    "This log has episodes that the policy learned from, and they cannot be told from the others. Give the job's own "
    "data in its order, or only new episodes."
)


def _named(dataset: Any) -> tuple[str, Any]:
    """Its name, and the DataFrame if it is one."""
    if tables.is_data_frame(dataset):
        return tables.DATA_FRAME, dataset
    if not isinstance(dataset, (str, os.PathLike)):
        raise UsageError(f"dataset is a path or a DataFrame, not a {type(dataset).__name__}.")
    return findable(os.fspath(dataset)), None


def _with_columns(config: JobConfig, name: str, settings: Mapping[str, Any]) -> JobConfig:
    """Each of the given `columns` replaces the job's of that role."""
    if unused := [key for key in settings if key.strip().removeprefix(JOB_PREFIX).partition(".")[0] != "columns"]:
        raise UsageError(f"{unused[0]} has no say in an evaluation on a dataset. Only columns has.")
    if settings and not tables.is_table(name):
        raise UsageError(f"columns is for a table, and {name} is none.")
    layers = SettingLayers({JOB: JobConfig})
    for layer in ({"columns": config.columns}, settings):
        layers.add(layer, (JOB,))
    return dataclasses.replace(config, columns=layers.job_config().columns, info_keys=())


def _refuse_teams(spec: Spec) -> None:
    if spec._roster:
        raise UsageError("Off-policy evaluation is for one agent, and this is an env with several.")


def _read(source: Source, spec: Spec) -> tuple[Log, np.ndarray]:
    """All its rows, and how many steps each episode has for training, which lacks those without a next observation."""
    names, blocks, has_next = ("obs", "action", "reward", "terminated", "truncated", "mask", PROBABILITY), [], False
    for steps in source.steps(spec, (), keeps_cut_rows=True):
        if spec._has_mask_in_obs and "mask" not in steps:
            steps |= observed_masks(source.name, steps | {"next_obs": steps["obs"]}, spec.action)
        blocks.append({name: steps[name] for name in names if name in steps})
        has_next = "next_obs" in steps
    if not blocks:
        raise UsageError(f"{source.name} has no steps.")
    common = set(blocks[0]).intersection(*blocks)
    rows = nest.concatenate([{name: block[name] for name in common} for block in blocks])
    ends = np.flatnonzero(rows["terminated"] | rows["truncated"])
    lengths = np.diff(ends, prepend=-1)
    log = Log(spec, lengths, rows["obs"], rows["action"], rows["reward"], rows.get(PROBABILITY), rows.get("mask"))
    return log, lengths - (rows["truncated"][ends] & (not has_next))


def evaluate_function(policy: Callable[[Any], Any], dataset: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    name, frame = _named(dataset)
    config = _with_columns(JobConfig(), name, settings)
    source = open_source(name, config.columns, (), frame)
    _refuse_teams(spec := offline.spec_of_data(source, config))
    log = _read(source, spec)[0]
    observations = source.observation_rows() if hasattr(source, "observation_rows") else env_observations(log)
    actions, stranger = function_actions(policy, observations, spec)
    report = judge(log, actions)
    if stranger and NEVER_LOGGED in (report["cause"] or ""):
        report["cause"] += f" {stranger}"
    return report | {"left_out": 0}


def _spec_for(source: Source, trained: Trained) -> Spec:
    """The policy's, with any further actions that a table has."""
    spec = trained.resolved.spec
    if not (spec._table and hasattr(source, "schema_like")):
        return spec
    schema = source.schema_like(spec._table)
    wider = spec.with_spaces(action=Discrete(len(schema.choices))) if schema.choices else spec
    return dataclasses.replace(wider, _table=schema)


def _greedy_actions(trained: Trained, log: Log) -> Nest:
    from parmod.runtime.workers.logged_actions import greedy_actions
    from parmod.runtime.workers.replicas import Replicas

    trained.require_modules()
    replicas = Replicas(trained.resolved, GlobalStream(0))
    with code_digests.running(trained.resolved):
        return greedy_actions(trained.resolved, replicas, trained.weights_for(replicas), trained.env_steps, log)


def _as_in_training(trained: Trained, log: Log) -> Log:
    """The log, with the observations that the policy's networks take."""
    if trained.mask_size and log.mask is None:
        raise UsageError("The policy was trained with action masks, and the dataset has none.")
    normalize = trained.agent._trained_inputs.normalization(trained.resolved.spec)
    return dataclasses.replace(log, obs=normalize(log.obs)) if normalize else log


def evaluate_job(trained: Trained, dataset: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    resolved, (name, frame) = trained.resolved, _named(dataset)
    _refuse_teams(resolved.spec)
    if not hasattr(trained.agent, "act"):
        raise UsageError(f"{type(trained.agent).__name__} does not act, so it has no return to estimate.")
    source = offline.source_for(name, resolved.spec, _with_columns(resolved.config, name, settings), frame)
    log, lengths = _read(source, _spec_for(source, trained))
    seen = _overlap(_seen_by(trained, name), log, lengths)
    if left_out := int(seen.trained_on.sum()):
        if left_out == len(log.lengths):
            raise UsageError(
                f"The policy learned from all episodes of {source.name}, which would flatter it. Give it a log that it "
                f"has not seen, or train a new job with {caller.assignment('holdout', 0.3)}."
            )
        log = log.only(np.flatnonzero(~seen.trained_on))
    candidates = _evaluations(trained) if trained.was_picked and seen.held_out.any() else 1
    report = judge(log, _greedy_actions(trained, _as_in_training(trained, log)), candidates)
    report |= {"left_out": left_out, "env_steps": trained.env_steps}
    return report if seen.is_certain else report | {"verdict": UNKNOWN, "cause": _MIXED_IN}


def _evaluations(trained: Trained) -> int:
    """How many times the held-out episodes have scored the job's policy."""
    return sum(HELD_OUT_LOSS in line for line in JobFolder(trained.job.folder).read_metrics()) or 1


def _seen_by(trained: Trained, log_name: str) -> list[Seen]:
    """A checkpoint from before it held them needs the job's data, which may have moved to where the log is."""
    resolved, stored = trained.resolved, trained.job_state["seen"]
    if stored is not None or not resolved.config.dataset:
        return merged(stored or ())
    name = resolved.config.dataset
    name = log_name if Path(name).is_absolute() and not Path(name).exists() else name
    opened = job_datasets.open_dataset(resolved, name, is_strict=resolved.is_strict)
    with contextlib.closing(opened) as dataset:
        if dataset.digest != trained.checkpoint.manifest["dataset"]["sha256"]:
            raise UsageError(
                f"To keep this job's episodes out of the verdict, its data must be in {resolved.config.dataset}. Or "
                f"resume it once with {caller.option('dataset')}, for a few more steps."
            )
        share = resolved.config.held_out_share(has_env=resolved.has_env)
        return [job_datasets.seen_in(dataset, split_episodes(len(dataset.ends), share)[1])]


def _overlap(datasets: list[Seen], log: Log, lengths: np.ndarray) -> Overlap:
    """`lengths` are the episodes' in training, where one that is a single cut row does not occur."""
    marks, occurs = np.zeros((2, len(lengths)), bool), lengths > 0
    if not (occurs.any() and datasets):
        return Overlap(marks[0], marks[1], is_certain=True)
    columns = {"obs": log.obs, "action": log.action}
    found = overlap(fingerprints(log.starts[occurs], lengths[occurs], partial(nest.rows_at, columns)), datasets)
    marks[:, occurs] = found.trained_on, found.held_out
    return Overlap(marks[0], marks[1], found.is_certain)

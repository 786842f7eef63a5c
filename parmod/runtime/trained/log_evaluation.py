"""Off-policy evaluation of a trained job or of a plain function, on a dataset."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from parmod.datasets import tables
from parmod.datasets.sources import Source, findable, open_source
from parmod.ope.log import Log
from parmod.ope.verdict import UNKNOWN, judge
from parmod.runtime.config import offline
from parmod.runtime.config.job_config import JOB_PREFIX, JobConfig
from parmod.runtime.config.setting_layers import JOB, SettingLayers
from parmod.runtime.loop import code_digests
from parmod.runtime.trained.function_policies import function_actions
from parmod.runtime.trained.trained_job import Trained
from parmod.runtime.trained.unseen_episodes import read_log, seen_episodes
from parmod.utils import caller
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import Spec

logger = logging.getLogger(__name__)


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


def evaluate_function(policy: Callable[[Any], Any], dataset: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    name, frame = _named(dataset)
    config = _with_columns(JobConfig(), name, settings)
    source = open_source(name, config.columns, (), frame)
    _refuse_teams(spec := offline.spec_of_data(source, config))
    log = read_log(source, spec)[0]
    return judge(log, function_actions(policy, log)) | {"left_out": 0}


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
    log = read_log(source, _spec_for(source, trained))[0]
    seen, left_out, candidates = seen_episodes(trained, log, name, frame), 0, 1
    if seen and (left_out := int(seen.trained_on.sum())):
        if left_out == len(log.lengths):
            raise UsageError(
                f"The job trained on all episodes of {source.name}, which would flatter it. Give it a log that it has "
                f"not seen, or train with {caller.assignment('holdout', 0.3)}."
            )
        log = log.only(np.flatnonzero(~seen.trained_on))
    if seen and seen.held_out.any() and trained.was_picked and resolved.config.best_by.startswith("heldout_"):
        candidates = -(-resolved.config.steps // (resolved.config.eval_every or resolved.config.steps))
    report = judge(log, _greedy_actions(trained, _as_in_training(trained, log)), candidates)
    report |= {"left_out": left_out, "env_steps": trained.env_steps}
    if seen is None and name == resolved.config.dataset != tables.DATA_FRAME:
        cause = f"{name} has changed since the job trained on it, so its new episodes cannot be told from the old."
        return report | {"verdict": UNKNOWN, "cause": f"{cause} Put them in a file of their own."}
    if seen is None:
        logger.warning(
            "The job's own data is not at hand. Any episodes that this log shares with it flatter the policy."
        )
    return report

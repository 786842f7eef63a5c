"""Writes a trained agent's greedy policy as ONNX and as a SavedModel, which run without parmod."""

import contextlib
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import onnx_graph, tracing
from parmod.modules.agent import Agent
from parmod.runtime.checkpoints.folder import EXPORTED
from parmod.runtime.trained.loading import Trained
from parmod.runtime.workers.worker import make_group
from parmod.utils import files, nest
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.spaces import Space, leaves_like
from parmod.utils.temporary import remove_abandoned, temporary_name

logger = logging.getLogger(__name__)
_ONNX, _SAVED_MODEL, _DESCRIPTION = EXPORTED


def _named(spaces: nest.Nest, root: str) -> dict[str, Space]:
    named = {re.sub(r"\W", "_", path, flags=re.ASCII): space for path, space in nest.named_leaves(spaces, root)}
    return (
        named
        if len(named) == len(nest.leaves(spaces))
        else {f"{root}_{i}": s for i, s in enumerate(nest.leaves(spaces))}
    )


def _start(space: Space) -> Any:
    return np.asarray(getattr(space.source, "start", 0), space.dtype)


def _for_env(space: Space, action: tf.Tensor) -> tf.Tensor:
    if space.kind != "box":
        return tf.cast(action, tf.int32) + _start(space)
    is_whole = space.source.dtype.kind != "f"
    return tf.minimum(tf.maximum(tf.round(action) if is_whole else action, space.low), space.high)


def _trace_policy(trained: Trained, mask_size: int) -> tuple[Any, list[tf.TensorSpec], list[str]]:
    spec, agent = trained.resolved.spec, trained.agent
    inputs, outputs = _named(spec.obs, "obs"), _named(spec.action, "action")
    specs = [tf.TensorSpec((None, *space.shape), space.dtype, name) for name, space in inputs.items()]
    specs += [tf.TensorSpec((None, mask_size), tf.bool, "mask")] if mask_size else []

    def policy(*tensors: tf.Tensor) -> list[tf.Tensor]:
        obs = nest.pack_as(spec.obs, [x - _start(space) for x, space in zip(tensors, inputs.values(), strict=False)])
        actions = leaves_like(spec.action, agent.greedy_action(obs, tensors[-1] if mask_size else None))
        return [_for_env(space, action) for space, action in zip(outputs.values(), actions, strict=True)]

    method = type(agent).greedy_action
    return tracing.trace(policy, specs, of=getattr(method, "function", method)), specs, list(outputs)


def _mask_size(trained: Trained) -> int:
    if (size := trained.job_state.get("mask_size")) is not None:
        return size
    with contextlib.closing(make_group(trained.resolved, 1, (0, "export"))) as envs:
        envs.reset_ended(lambda: None)
    return 0 if envs.mask is None else envs.mask.shape[1]


def export(trained: Trained, folder: Path) -> list[Path]:
    """Inputs are the env's own observations, and outputs are ready for `env.step`."""
    if type(trained.agent).greedy_action is Agent.greedy_action:
        raise UsageError(
            f"To be exported, {type(trained.agent).__name__} needs greedy_action(obs, mask) in TensorFlow."
        )
    remove_abandoned(folder)
    if folder.exists() and not (folder.is_dir() and ((folder / _DESCRIPTION).exists() or not any(folder.iterdir()))):
        raise UsageError(f"{folder} holds other files than an earlier export. Choose another --out.")
    concrete, specs, outputs = _trace_policy(trained, _mask_size(trained))
    try:
        model, _, _ = onnx_graph.to_onnx(concrete, names=[*(spec.name for spec in specs), *outputs])
        onnx_graph.open_session(model.SerializeToString())
    except Exception as error:  # the converter and the runtime share no base class
        model, failure = None, error

    holder = tf.Module()
    holder.weights = list(concrete.variables)
    holder.policy = tf.function(lambda *x: dict(zip(outputs, concrete(*x), strict=True)), specs, autograph=False)
    described = {
        "job": trained.resolved.stored(),
        "env_steps": trained.env_steps,
        "inputs": {spec.name: {"shape": spec.shape.as_list(), "dtype": spec.dtype.name} for spec in specs},
        "outputs": outputs,
        "env_wrapper_statistics": nest.map_nest(lambda value: np.asarray(value).tolist(), trained.env_statistics),
    }
    with files.naming_failures(folder):
        files.write_json(folder / _DESCRIPTION, described)
        with tempfile.TemporaryDirectory(prefix=temporary_name(folder / _SAVED_MODEL).name, dir=folder) as scratch:
            tf.saved_model.save(holder, f"{scratch}/new", holder.policy)
            if (folder / _SAVED_MODEL).exists():
                (folder / _SAVED_MODEL).rename(f"{scratch}/old")
            Path(scratch, "new").rename(folder / _SAVED_MODEL)
        (folder / _ONNX).unlink(missing_ok=True)
    if model is None:
        raise ParmodError(f"{folder / _SAVED_MODEL} was written, but the policy has no ONNX form: {failure}")
    with files.atomic_file(folder / _ONNX) as file:
        file.write(model.SerializeToString())
    if trained.resolved.config.preprocessors or trained.env_statistics:
        logger.warning(
            "The env's wrappers are not in the export: apply them first. %s has their statistics.", _DESCRIPTION
        )
    return [folder / _ONNX, folder / _SAVED_MODEL]

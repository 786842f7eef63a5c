"""Writes a trained agent's greedy policy as ONNX and as a SavedModel, which run without parmod."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from parmod.graphs import onnx_graph
from parmod.runtime.checkpoints.folder import EXPORTED
from parmod.runtime.trained import export_check
from parmod.runtime.trained.policy_graph import PolicyGraph, trace_policy
from parmod.runtime.trained.table_export import TableExport
from parmod.runtime.trained.trained_job import Trained
from parmod.system import files, folder_swap
from parmod.system.temporary import TEMPORARY
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_ONNX, _SAVED_MODEL, _DESCRIPTION = EXPORTED


class Export(NamedTuple):
    """A policy that has passed its checks."""

    trained: Trained
    graph: PolicyGraph
    model: bytes


def checked_export(trained: Trained) -> Export:
    """Converts the policy and checks it. Its inputs are raw observations, and its outputs are ready for `env.step`."""
    graph = trace_policy(trained)
    try:
        model = onnx_graph.to_onnx(graph.concrete, names=[*(spec.name for spec in graph.inputs), *graph.outputs])[0]
        session = onnx_graph.open_session(data := model.SerializeToString())
    except Exception as error:  # the converter and the runtime share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"The policy has no ONNX form, so it cannot be exported: {reason}") from error
    export_check.require_same_actions(trained, graph, session)
    # The minatar preprocessor leaves observations as they are.
    if preprocessors := [name for name in trained.resolved.config.preprocessors if name != "minatar"]:
        logger.info("Like predict, the export takes observations that have passed %s.", " and ".join(preprocessors))
    if trained.spec._table:
        by_columns = TableExport(trained.spec._table)
        return Export(trained, by_columns.graph(graph), by_columns.model(data, graph))
    return Export(trained, graph, data)


def _description(trained: Trained, graph: PolicyGraph) -> dict[str, Any]:
    resolved = trained.resolved
    agents, carry = resolved.modules[resolved.acting_scope].agents, graph.initial_carry
    return {
        "job": resolved.stored(),
        "env_steps": trained.env_steps,
        **({"agents": list(agents)} if agents else {}),
        "inputs": {spec.name: {"shape": spec.shape.as_list(), "dtype": spec.dtype.name} for spec in graph.inputs},
        "outputs": graph.outputs,
        **({"columns": TableExport(trained.spec._table).description()} if trained.spec._table else {}),
        **({"initial_carry": {name: start.tolist() for name, start in carry.items()}} if carry else {}),
    }


def require_place(folder: Path) -> None:
    """Refuses an output folder that holds anything but an earlier export."""
    paths = folder.iterdir() if folder.is_dir() else ()
    names = {path.name for path in paths if not path.name.startswith(TEMPORARY)}
    if folder.is_file() or (_DESCRIPTION not in names and names - set(EXPORTED)):
        raise UsageError(f"{folder} holds other files than an earlier export. Choose another --out.")


def write_exports(folder: Path, exports: Mapping[str, Export]) -> list[Path]:
    """Writes each export to the subfolder of its name, or to `folder` if that is "". All of them appear, or none."""
    entries = [Path(name, entry) for entry in EXPORTED for name in exports]
    with files.naming_failures(folder), folder_swap.replacing(folder, entries) as staging:
        for name, (trained, graph, model) in exports.items():
            (staging / name).mkdir(exist_ok=True)
            (staging / name / _ONNX).write_bytes(model)
            _save_model(graph, staging / name / _SAVED_MODEL)
            (staging / name / _DESCRIPTION).write_text(files.json_text(_description(trained, graph), indent=1) + "\n")
    return [folder / name / entry for name in exports for entry in (_ONNX, _SAVED_MODEL)]


def _save_model(graph: PolicyGraph, path: Path) -> None:
    holder = tf.Module()
    holder.weights = list(graph.concrete.variables)
    holder.policy = tf.function(
        lambda *inputs: dict(zip(graph.outputs, graph.concrete(*inputs), strict=True)), graph.inputs, autograph=False
    )
    # absl would give a bare root logger a handler of its own, and every later message would then show twice.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        tf.saved_model.save(holder, str(path), holder.policy)
    except tf.errors.OpError as error:  # how TensorFlow reports a failed write
        raise OSError(error.message.rpartition("; ")[2].partition("\n")[0]) from error
    finally:
        logging.root.removeHandler(placeholder)

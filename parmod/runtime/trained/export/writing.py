"""Converts, checks and measures a trained agent's greedy policy, and writes the files, which run without parmod."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parmod.graphs import litert
from parmod.runtime.checkpoints.folder import DESCRIPTION, EXPORTED, exported_in
from parmod.runtime.trained.export.check import require_same_actions
from parmod.runtime.trained.export.formats import LITERT, ONNX, SAVED_MODEL, Converter, Model, save_model
from parmod.runtime.trained.export.policy_graph import PolicyGraph, trace_policy
from parmod.runtime.trained.export.quality import Yardstick
from parmod.runtime.trained.export.tables import TableExport
from parmod.runtime.trained.trained_job import Trained
from parmod.system import files, folder_swap
from parmod.system.temporary import TEMPORARY
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)


class Options(NamedTuple):
    formats: Sequence[str]
    is_int8: bool = False
    episodes: int | None = None


class Export(NamedTuple):
    """A policy that has passed its checks. `description` is its policy.json."""

    graph: PolicyGraph
    models: list[Model]
    description: dict[str, Any]


def checked_models(trained: Trained, options: Options) -> tuple[Converter, list[Model]]:
    """In float. Their inputs are raw observations, and their outputs are ready for `env.step`."""
    if LITERT in options.formats:
        litert.library()
    converter = Converter(trace_policy(trained), trained.spec._table)
    models = list(map(converter.convert, options.formats))
    require_same_actions(trained, converter.graph, models)
    return converter, models


def measured_export(trained: Trained, converter: Converter, models: list[Model], options: Options) -> Export:
    yardstick = Yardstick(trained, converter.graph, options.episodes, for_int8=options.is_int8)
    yardstick.require_limits()
    if options.is_int8:
        inputs = yardstick.calibration()
        models = [converter.quantize(model, inputs) if model.format == LITERT else model for model in models]
    formats = {
        model.format: {"file": EXPORTED[model.format], "int8": model.is_int8} | yardstick.measure(model).described()
        for model in models
    }
    # The minatar preprocessor leaves observations as they are.
    if preprocessors := [name for name in trained.resolved.config.preprocessors if name != "minatar"]:
        logger.info("Like predict, the export takes observations that have passed %s.", " and ".join(preprocessors))
    measured = {"predict": yardstick.described(), "formats": formats}
    return Export(converter.shipped, models, _description(trained, converter.shipped) | measured)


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


def require_place(folder: Path, formats: Sequence[str]) -> None:
    """Refuses an output folder that holds anything but an earlier export, or a LiteRT model that is not one's."""
    paths = folder.iterdir() if folder.is_dir() else ()
    names, earlier = {path.name for path in paths if not path.name.startswith(TEMPORARY)}, exported_in(folder)
    if folder.is_file() or (not earlier and names - {EXPORTED[ONNX], EXPORTED[SAVED_MODEL]}):
        raise UsageError(f"{folder} holds other files than an earlier export. Choose another --out.")
    if LITERT in formats and EXPORTED[LITERT] in names.difference(earlier):
        raise UsageError(f"{folder / EXPORTED[LITERT]} is not from an export. Move it, or choose another --out.")


def write_exports(folder: Path, exports: Mapping[str, Export]) -> None:
    """Writes each export to the subfolder of its name, or to `folder` if that is "". All of them appear, or none.

    An earlier export's other formats go, as they may hold another checkpoint.
    """
    new = [Path(name, EXPORTED[model.format]) for name, export in exports.items() for model in export.models]
    old = [Path(name, entry) for name in exports for entry in exported_in(folder / name) if entry != DESCRIPTION]
    entries = [*dict.fromkeys(new + old), *(Path(name, DESCRIPTION) for name in exports)]
    with files.naming_failures(folder), folder_swap.replacing(folder, entries) as staging:
        for name, (graph, models, description) in exports.items():
            (staging / name).mkdir(exist_ok=True)
            for model in models:
                path = staging / name / EXPORTED[model.format]
                save_model(graph, path) if model.data is None else path.write_bytes(model.data)
            (staging / name / DESCRIPTION).write_text(files.json_text(description, indent=1) + "\n")

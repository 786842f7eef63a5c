"""A policy's graph in each format, with a function that runs it."""

import contextlib
import logging
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from parmod.graphs import litert, onnx_graph, quantization
from parmod.graphs.agreement import Arrays
from parmod.graphs.direct_call import DirectCall
from parmod.runtime.trained.export.policy_graph import PolicyGraph
from parmod.runtime.trained.export.tables import TableExport
from parmod.system import files
from parmod.system.temporary import scratch_prefix
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.table_schema import TableSchema

ONNX, SAVED_MODEL, LITERT = "onnx", "saved_model", "litert"
TITLES = {ONNX: "ONNX", SAVED_MODEL: "SavedModel", LITERT: "LiteRT"}
Run = Callable[[Arrays], Arrays]  # from the inputs of a PolicyGraph to its outputs
_ROWS_AT_ONCE = 256


def in_batches(inputs: Arrays) -> Iterator[Arrays]:
    for start in range(0, len(inputs[0]), _ROWS_AT_ONCE):
        yield [array[start : start + _ROWS_AT_ONCE] for array in inputs]


class Model(NamedTuple):
    """A SavedModel is a folder, which is written from the graph, so it has no `data`."""

    format: str
    data: bytes | None
    run: Run
    is_int8: bool = False

    @property
    def title(self) -> str:
        return TITLES[self.format] + " in int8" * self.is_int8


class Converter:
    """`graph` takes the agent's arrays. The files have `shipped`, which for a table takes its columns instead."""

    def __init__(self, graph: PolicyGraph, schema: TableSchema | None) -> None:
        self.graph, self._table = graph, schema and TableExport(schema)
        self.shipped = self._table.graph(graph) if self._table else graph

    def convert(self, name: str) -> Model:
        with _explaining_failure(TITLES[name]):
            if name == ONNX:
                return self._onnx()
            if name == SAVED_MODEL:
                return Model(SAVED_MODEL, None, DirectCall(self.graph.concrete))
            with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as folder:
                with files.naming_failures(Path(folder)):
                    save_model(self.shipped, Path(folder))
                return self._litert(litert.convert(Path(folder)))

    def quantize(self, model: Model, calibration: Arrays) -> Model:
        assert model.data
        with _explaining_failure("int8"):
            data = quantization.to_int8(model.data, map(self._named, in_batches(calibration)))
            return self._litert(data)._replace(is_int8=True)

    def _onnx(self) -> Model:
        graph, names = self.graph, [spec.name for spec in self.graph.inputs]
        data = onnx_graph.to_onnx(graph.concrete, names=[*names, *graph.outputs])[0].SerializeToString()
        session = onnx_graph.open_session(data)
        used = {argument.name for argument in session.get_inputs()}

        def run(inputs: Arrays) -> Arrays:
            return session.run(graph.outputs, {name: x for name, x in zip(names, inputs, strict=True) if name in used})

        return Model(ONNX, self._table.model(data, graph) if self._table else data, run)

    def _litert(self, data: bytes) -> Model:
        run_named = litert.load(data)[1]

        def run(inputs: Arrays) -> Arrays:
            outputs = list(map(run_named(self._named(inputs)).__getitem__, self.shipped.outputs))
            return self._table.encoded_outputs(outputs) if self._table else outputs

        return Model(LITERT, data, run)

    def _named(self, inputs: Arrays) -> litert.Named:
        arrays = self._table.columns(inputs) if self._table else inputs
        return {spec.name: np.ascontiguousarray(x) for spec, x in zip(self.shipped.inputs, arrays, strict=True)}


@contextlib.contextmanager
def _explaining_failure(form: str) -> Iterator[None]:
    try:
        yield
    except ParmodError:
        raise
    except Exception as error:  # the converters and the runtimes share no base class
        lacking = re.search(r"'tf\.(\w+)' op is neither", str(error))
        reason = f"it has no built-in op for {lacking[1]}" if lacking else str(error).strip().partition("\n")[0]
        raise UsageError(f"The policy has no {form} form, so it cannot be exported: {reason}") from error


def save_model(graph: PolicyGraph, path: Path) -> None:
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

"""Gives the export of a policy from a table an input for each column, and the table's own categories and actions."""

import dataclasses
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper, numpy_helper

from parmod.graphs import tracing
from parmod.graphs.agreement import Arrays
from parmod.runtime.trained.export.policy_graph import PolicyGraph, tensor_names
from parmod.utils.table_schema import CATEGORIES, NUMBERS, Categories, TableSchema

_ONNX_ML = "ai.onnx.ml"
_KINDS = {  # by the type of a column's categories: its tensors' type, and LabelEncoder's attribute for them
    str: (tf.string, "keys_strings"),
    int: (tf.int64, "keys_int64s"),
    float: (tf.float32, "keys_floats"),
}
_ONNX_TYPES = {tf.string: onnx.TensorProto.STRING, tf.int64: onnx.TensorProto.INT64, tf.float32: onnx.TensorProto.FLOAT}


def _dtype(categories: Categories | None) -> tf.DType:
    return _KINDS[type(categories[0])][0] if categories else tf.float32


def _as_array(categories: Categories) -> np.ndarray:
    if _dtype(categories) == tf.string:
        return np.array([str(text).encode() for text in categories], object)
    return np.array(categories, _dtype(categories).as_numpy_dtype)


class TableExport:
    """Each column is a `[batch]` tensor. A category that the table never had makes the runtime fail, in a gather."""

    def __init__(self, schema: TableSchema) -> None:
        self._schema = schema
        self._inputs = {column: name for name, column in tensor_names({c: c for c in schema.obs}, "obs").items()}
        columns = {column: column for column in schema.action} if len(schema.action) > 1 else min(schema.action)
        self._outputs = {column: name for name, column in tensor_names(columns, "action").items()}
        parts = {CATEGORIES: list(schema.categories), NUMBERS: schema.numbers}
        self._packed = [columns for columns in parts.values() if columns]  # for each of the graph's first inputs

    def description(self) -> dict[str, Any]:
        """For each input and output, its column and any categories."""

        def described(names: dict[str, str], values: dict[str, Categories | None]) -> dict[str, Any]:
            found = {column: {"categories": list(dict.fromkeys(some))} for column, some in values.items() if some}
            return {name: {"column": column} | found.get(column, {}) for column, name in names.items()}

        return described(self._inputs, self._schema.obs) | described(self._outputs, self._schema.action)

    def graph(self, inner: PolicyGraph) -> PolicyGraph:
        schema, others = self._schema, inner.inputs[len(self._packed) :]
        specs = [tf.TensorSpec((None,), _dtype(schema.obs[column]), name) for column, name in self._inputs.items()]

        def encoded(column: str, values: tf.Tensor) -> tf.Tensor:
            if not (categories := schema.obs[column]):
                return values
            matches = tf.equal(values[:, None], tf.constant(categories, values.dtype))
            codes = tf.argmax(tf.concat([matches, tf.ones_like(matches[:, :1])], 1), 1)
            return tf.gather(tf.range(len(categories)), codes)

        def policy(*tensors: tf.Tensor) -> list[tf.Tensor]:
            given = dict(zip(schema.obs, tensors, strict=False))
            obs = [tf.stack([encoded(column, given[column]) for column in part], 1) for part in self._packed]
            action, *carry = inner.concrete(*obs, *tensors[len(given) :])
            return [
                tf.gather(tf.constant(values, _dtype(values)), action) if values else action[:, place]
                for place, values in enumerate(schema.action.values())
            ] + carry

        concrete, outputs = tracing.trace(policy, specs + others), [*self._outputs.values(), *inner.outputs[1:]]
        return dataclasses.replace(inner, concrete=concrete, inputs=specs + others, outputs=outputs)

    def columns(self, inputs: Arrays) -> Arrays:
        """The inputs of `graph`, for those of the inner one."""
        packed = zip(self._packed, inputs, strict=False)
        values = {column: part[:, place] for columns, part in packed for place, column in enumerate(columns)}
        for column, categories in self._schema.categories.items():
            values[column] = _as_array(categories).take(values[column], mode="clip")
        return [values[column] for column in self._schema.obs] + inputs[len(self._packed) :]

    def encoded_outputs(self, outputs: Arrays) -> Arrays:
        """The inner graph's outputs, for those of `graph`."""
        count = len(self._schema.action)
        if not self._schema.choices:
            return [np.stack(outputs[:count], 1), *outputs[count:]]
        pairs = zip(outputs, self._schema.action.values(), strict=False)
        matches = np.all([output[:, None] == _as_array(values or []) for output, values in pairs], 0)
        return [matches.argmax(1).astype(np.int32), *outputs[count:]]

    def model(self, data: bytes, inner: PolicyGraph) -> bytes:
        """The same for the ONNX model, whose converter has no text."""
        model, schema = onnx.load_from_string(data), self._schema
        graph, packed = model.graph, [spec.name for spec in inner.inputs[: len(self._packed)]]
        renamed = {name: f"packed/{name}" for name in (*packed, inner.outputs[0])}
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        nodes = list[Any]()

        def constant(values: Any) -> str:
            graph.initializer.append(numpy_helper.from_array(values, f"table/constant_{len(graph.initializer)}"))
            return graph.initializer[-1].name

        def add(op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
            nodes.append(helper.make_node(op, inputs, [output or f"table/{op}_{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def encoded(column: str) -> str:
            values = self._inputs[column]
            if categories := schema.obs[column]:
                count = len(categories)
                keys: dict[str, Any] = {_KINDS[type(categories[0])][1]: categories}
                codes = add(
                    "LabelEncoder", values, domain=_ONNX_ML, values_int64s=range(count), default_int64=count, **keys
                )
                values = add("Gather", constant(np.arange(count, dtype=np.int32)), codes)
            return add("Unsqueeze", values, constant(np.array([1])))

        for name, columns in zip(packed, self._packed, strict=True):
            add("Concat", *map(encoded, columns), output=renamed[name], axis=1)
        nodes += graph.node
        for place, (column, values) in enumerate(schema.action.items()):
            action, output = renamed[inner.outputs[0]], self._outputs[column]
            if values:
                add("Gather", constant(np.array(values, _dtype(values).as_numpy_dtype)), action, output=output)
            else:
                add("Gather", action, constant(np.array(place)), output=output, axis=1)

        def declared(names: dict[str, str], values: dict[str, Categories | None], old: Any) -> list[Any]:
            types = {name: _ONNX_TYPES[_dtype(values[column])] for column, name in names.items()}
            new = [helper.make_tensor_value_info(name, kind, ["batch"]) for name, kind in types.items()]
            return new + [one for one in old if one.name not in renamed]

        inputs = declared(self._inputs, schema.obs, graph.input)
        outputs = declared(self._outputs, schema.action, graph.output)
        graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, outputs, graph.initializer))
        if all(opset.domain != _ONNX_ML for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid(_ONNX_ML, 2))
        return model.SerializeToString()

"""Quantises the hidden layers of a LiteRT model to int8, by LiteRT's 8-bit specification, and leaves the rest in float.

One int8 scale cannot serve raw features of different units, a mask's -1e9, or the small gaps between Q-values.
TensorFlow's quantiser spreads to such ops even if they are on its deny list, and its calibrator crashes on text.
"""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from parmod.graphs import litert

# For each kind of layer: the axis of its weights' output channels, and the op's version with int8 for each channel.
_LAYERS = {"FULLY_CONNECTED": (0, 12), "CONV_2D": (0, 3), "DEPTHWISE_CONV_2D": (3, 3)}
_NO_TENSOR, _TINY, _LARGEST_RESCALING = -1, 1e-9, 128


class Grid(NamedTuple):
    """A real number is `scale * (integer - zero_point)`."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, low: float, high: float, least_scale: float = _TINY) -> "Grid":
        """It holds 0 exactly, which padding and a ReLU need."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max((high - low) / 255, least_scale)
        return cls(scale, -128 - round(low / scale))


def quantized_weights(weights: np.ndarray, bias: np.ndarray, axis: int, input_scale: float) -> tuple[np.ndarray, ...]:
    """The int8 weights, the int32 bias, and each output channel's scale, which also keeps its bias in range."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scales = np.maximum(np.abs(weights).max(others) / 127, np.abs(bias) / input_scale / 2**30)
    scales = np.maximum(scales, _TINY).astype(np.float32)
    integers = np.rint(weights / np.expand_dims(scales, others)).astype(np.int8)
    return integers, np.rint(bias / (input_scale * scales.astype(np.float64))).astype(np.int32), scales


def to_int8(model: bytes, calibration: Iterable[litert.Named]) -> bytes:
    """Activations get the ranges that they have on the batches of `calibration`."""
    editor = _Editor(model)
    layers = editor.hidden_layers()
    if not layers:
        raise ValueError("it has no dense or convolutional layer to quantise")
    ranges = _ranges(model, {index for op in layers for index in (op.inputs[0], op.outputs[0])}, calibration)
    editor.quantize(layers, ranges)
    return editor.finish()


def _ranges(model: bytes, tensors: set[int], calibration: Iterable[litert.Named]) -> dict[int, tuple[float, float]]:
    interpreter, run = litert.load(model, experimental_preserve_all_tensors=True)
    ranges = dict.fromkeys(tensors, (0.0, 0.0))
    for inputs in calibration:
        run(inputs)
        for index, (low, high) in ranges.items():
            values = interpreter.get_tensor(index)
            ranges[index] = float(values.min(initial=low)), float(values.max(initial=high))
    return ranges


class _Editor:
    def __init__(self, model: bytes) -> None:
        self._schema, self._utils = litert.library("schema_py_generated"), litert.library("tools.flatbuffer_utils")
        self._model = self._utils.read_model_from_bytearray(bytearray(model))
        self._graph = self._model.subgraphs[0]
        self._twins: dict[int, tuple[int, Grid]] = {}  # of float tensors, in int8

    def _kind(self, op: Any) -> str:
        return self._utils.opcode_to_name(self._model, op.opcodeIndex)

    def _constant(self, index: int) -> np.ndarray | None:
        tensor = self._graph.tensors[index]
        data = self._model.buffers[tensor.buffer].data
        is_float = tensor.type == self._schema.TensorType.FLOAT32
        return np.frombuffer(bytes(data), "<f4").reshape(tensor.shape) if data is not None and is_float else None

    def _is_layer(self, op: Any) -> bool:
        parameters = [index for index in op.inputs[1:] if index != _NO_TENSOR]
        return self._kind(op) in _LAYERS and all(self._constant(index) is not None for index in parameters)

    def hidden_layers(self) -> list[Any]:
        """Those that another follows, or all in a model that has none such."""
        feed_a_layer, layers, hidden = set[int](), [], []
        for op in reversed(self._graph.operators):
            is_layer, is_followed = self._is_layer(op), not feed_a_layer.isdisjoint(op.outputs)
            if is_layer or is_followed:
                feed_a_layer.update(op.inputs)
            layers += [op] * is_layer
            hidden += [op] * (is_layer and is_followed)
        return hidden or layers

    def quantize(self, layers: list[Any], ranges: dict[int, tuple[float, float]]) -> None:
        """A layer reads the int8 outputs of the one before, and gives floats only to ops that take them."""
        kept_in_float = [op for op in self._graph.operators if op not in layers]
        read_as_floats = {*self._graph.outputs, *(index for op in kept_in_float for index in op.inputs)}
        ops = []
        for op in self._graph.operators:
            if op not in layers:
                ops.append(op)
                continue
            source, result = op.inputs[0], op.outputs[0]
            if source not in self._twins:
                ops.append(self._new_op("QUANTIZE", 1, source, self._add_twin(source, Grid.covering(*ranges[source]))))
            ops.append(self._layer_in_int8(op, ranges[result]))
            if result in read_as_floats:
                ops.append(self._new_op("DEQUANTIZE", 2, self._twins[result][0], result))
        self._graph.operators = ops

    def _layer_in_int8(self, op: Any, output_range: tuple[float, float]) -> Any:
        kind, (source, grid) = self._kind(op), self._twins[op.inputs[0]]
        (axis, version), weights = _LAYERS[kind], self._constant(op.inputs[1])
        assert weights is not None
        bias = self._constant(op.inputs[2]) if len(op.inputs) > 2 and op.inputs[2] != _NO_TENSOR else None
        bias = np.zeros(weights.shape[axis]) if bias is None else bias
        weights, bias, scales = quantized_weights(weights, bias, axis, grid.scale)
        parameters = self._add_constant(weights, scales, axis), self._add_constant(bias, grid.scale * scales, 0)
        output_grid = Grid.covering(*output_range, grid.scale * float(scales.max()) / _LARGEST_RESCALING)
        layer = copy.copy(op)
        layer.inputs, layer.outputs = [source, *parameters], [self._add_twin(op.outputs[0], output_grid)]
        layer.opcodeIndex = self._opcode(kind, version)
        return layer

    def _add_twin(self, index: int, grid: Grid) -> int:
        twin = copy.copy(self._graph.tensors[index])
        twin.type, twin.buffer = self._schema.TensorType.INT8, 0
        self._twins[index] = self._add_tensor(twin, [grid.scale], [grid.zero_point], 0), grid
        return self._twins[index][0]

    def _add_constant(self, values: np.ndarray, scales: np.ndarray, axis: int) -> int:
        tensor, buffer = self._schema.TensorT(), self._schema.BufferT()
        tensor.shape, tensor.type = list(values.shape), getattr(self._schema.TensorType, values.dtype.name.upper())
        tensor.buffer, buffer.data = len(self._model.buffers), np.frombuffer(values.tobytes(), np.uint8)
        self._model.buffers.append(buffer)
        return self._add_tensor(tensor, scales.tolist(), [0] * len(scales), axis)

    def _add_tensor(self, tensor: Any, scales: list[float], zero_points: list[int], axis: int) -> int:
        tensor.name, grid = f"int8/{len(self._graph.tensors)}", self._schema.QuantizationParametersT()
        tensor.quantization, grid.scale, grid.zeroPoint, grid.quantizedDimension = grid, scales, zero_points, axis
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def _new_op(self, kind: str, version: int, source: int, result: int) -> Any:
        op = self._schema.OperatorT()
        op.opcodeIndex, op.inputs, op.outputs = self._opcode(kind, version), [source], [result]
        return op

    def _opcode(self, kind: str, version: int) -> int:
        number, codes = getattr(self._schema.BuiltinOperator, kind), self._model.operatorCodes
        for index, known in enumerate(codes):
            if (known.builtinCode, known.version) == (number, version):
                return index
        code = self._schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode, code.version = number, number, version
        codes.append(code)
        return len(codes) - 1

    def finish(self) -> bytes:
        """Without the float weights that no op reads any more."""
        used = {metadata.buffer for metadata in self._model.metadata or ()}
        for graph in self._model.subgraphs:
            read = {*graph.outputs, *(index for op in graph.operators or () for index in op.inputs)}
            used |= {graph.tensors[index].buffer for index in read - {_NO_TENSOR}}
        for index in set(range(len(self._model.buffers))) - used:
            self._model.buffers[index].data = None
        return bytes(self._utils.convert_object_to_bytearray(self._model))

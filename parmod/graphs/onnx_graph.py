"""Converts a traced TensorFlow function to ONNX."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import onnx_ops
from parmod.system.tf_internals import convert_variables_to_constants_v2

OPSET = 18


@contextmanager
def _silenced_libraries() -> Iterator[None]:
    loggers = {logger: logger.level for logger in (tf.get_logger(), logging.getLogger("tf2onnx"))}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def captured_variables(concrete: Any) -> dict[str, tf.Variable]:
    """The variables that a function reads, by the name of the graph node that stands for each."""
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    return {inner.op.name: by_handle[id(outer)] for outer, inner in concrete.graph.captures if id(outer) in by_handle}


def with_constant_weights(concrete: Any) -> Any:
    return convert_variables_to_constants_v2(concrete, lower_control_flow=False, aggressive_inlining=True)


def to_onnx(
    concrete: Any, weight_inputs: Sequence[str] = (), names: Sequence[str] = ()
) -> tuple[Any, list[str], list[str]]:
    """Return the model, and the names of its argument inputs and of its outputs.

    The variables named in `weight_inputs` become inputs, called NAME:0. All others are baked in.
    `names` renames the arguments and then the outputs.
    """
    import tf2onnx

    with _silenced_libraries():
        frozen = with_constant_weights(concrete)
        graph = frozen.graph.as_graph_def()
        weights = [node for node in graph.node if node.name in weight_inputs]
        for node in weights:
            node.op = "Placeholder"
            node.attr["shape"].shape.CopyFrom(node.attr["value"].tensor.tensor_shape)
            del node.attr["value"]
        inputs, outputs = [tensor.name for tensor in frozen.inputs], [tensor.name for tensor in frozen.outputs]
        model, _ = tf2onnx.convert.from_graph_def(
            graph,
            input_names=inputs + [f"{node.name}:0" for node in weights],
            output_names=outputs,
            tensors_to_rename=dict(zip(inputs + outputs, names, strict=False)),
            opset=OPSET,
            custom_op_handlers=onnx_ops.HANDLERS,
        )
    return model, inputs, outputs


def open_session(model: bytes) -> Any:
    import onnxruntime

    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # which came too late if the user's script imported it first
        onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False  # for small arrays they cost more than malloc
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Binding:
    """A session tied to fixed arrays, which spares converting the weights and allocating the outputs at each call."""

    def __init__(
        self,
        session: Any,
        weights: dict[str, np.ndarray],
        inputs: list[tuple[int, str]],
        arrays: list[np.ndarray],
        outputs: dict[str, np.ndarray],
    ) -> None:
        self._binding = session.io_binding()
        self._run = partial(session._sess.run_with_iobinding, self._binding._iobinding, None)  # past a slow wrapper
        self._inputs = [(index, np.array(arrays[index], order="C")) for index, _ in inputs]
        self._outputs = [np.empty_like(array) for array in outputs.values()]
        bound = weights | {name: array for (_, name), (_, array) in zip(inputs, self._inputs, strict=True)}
        for name, array in bound.items():
            self._binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        for name, array in zip(outputs, self._outputs, strict=True):
            self._binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        self._keep_alive = list(bound.values())

    def run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index, bound in self._inputs:
            bound[...] = arrays[index]
        self._run()
        return list(map(np.ndarray.copy, self._outputs))

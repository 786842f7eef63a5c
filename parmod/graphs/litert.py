"""Converts a SavedModel to a LiteRT model of built-in ops, in float or int8, and runs it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.system.streams import native_errors_dropped
from parmod.utils.errors import import_extra

Named = dict[str, np.ndarray]
_LAYERS = {"FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"}
_EXACT_IN_INT8 = {"RESHAPE", "MAX_POOL_2D"}


def runtime() -> Any:
    return import_extra("ai_edge_litert.interpreter", "litert", "An export to LiteRT")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    with native_errors_dropped(), warnings.catch_warnings(action="ignore"):
        yield


def _converter(saved_model: Path) -> Any:
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    return converter


def to_float(saved_model: Path) -> bytes:
    with _silenced():
        return _converter(saved_model).convert()


def to_int8(saved_model: Path, inputs: Named) -> bytes:
    """The hidden layers get int8 weights, and int8 activations in the ranges that the rows of `inputs` give them."""

    def calibration() -> Iterator[Named]:
        yield inputs

    with _silenced():
        converter = _converter(saved_model)
        converter.optimizations, converter.representative_dataset = [tf.lite.Optimize.DEFAULT], calibration
        debugger = tf.lite.experimental.QuantizationDebugger(converter=converter, debug_dataset=calibration)
        in_float = _outputs_to_keep_in_float(debugger.calibrated_model)
        debugger.options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=in_float)
        return debugger.get_nondebug_quantized_model()


def _outputs_to_keep_in_float(model: bytes) -> list[str]:
    """Those of all ops but the hidden layers, or but the last layers in a model that has no others.

    One int8 scale cannot serve raw features of different units, a mask's -1e9, or the small gaps between Q-values.
    """
    interpreter = runtime().Interpreter(model_content=model)
    ops, feed_a_layer, hidden = interpreter._get_ops_details(), set[int](), []
    for op in reversed(ops):
        is_before_a_layer = not feed_a_layer.isdisjoint(op["outputs"])
        if is_before_a_layer or op["op_name"] in _LAYERS:
            feed_a_layer.update(op["inputs"])
        if is_before_a_layer and op["op_name"] in _LAYERS:
            hidden.append(op)
    in_int8 = {index for op in hidden or ops if op["op_name"] in _LAYERS for index in op["outputs"]}
    for op in ops:
        if op["op_name"] in _EXACT_IN_INT8 and op["inputs"][0] in in_int8:
            in_int8.update(op["outputs"])
    names = {tensor["index"]: tensor["name"] for tensor in interpreter.get_tensor_details()}
    return [names[index] for op in ops for index in op["outputs"] if index not in in_int8]


def runner(model: bytes) -> Callable[[Named], Named]:
    with _silenced():
        signature = runtime().Interpreter(model_content=model, num_threads=1).get_signature_runner()
    return lambda inputs: signature(**inputs)

"""The rules by which large convolutions leave their usual kernels, and the rewrite that takes them to oneDNN's."""

import os
import platform
from typing import Any

import tensorflow as tf

from parmod.system import devices
from parmod.system.machine import ONEDNN
from parmod.system.tf_internals import IsMklEnabled
from parmod.utils import arithmetic

_LARGE_PASS = 200_000_000  # multiplications; just above it, oneDNN gains about a tenth
_LARGE_ROW = 5_000_000  # DQN's network has 7.7M on Atari's frames
_ON_ONEDNN = {op: f"_MklNative{op}" for op in ("Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput")}
_ON_ONEDNN["MatMul"] = "_MklMatMul"


def has_onednn() -> bool:
    """TensorFlow's builds for x86 have the kernels, also on the CPUs where it does not choose them."""
    return IsMklEnabled() or (platform.machine() == "x86_64" and ONEDNN not in os.environ)


def is_quicker_on_onednn(function: Any, *, jit: bool) -> bool:
    """XLA's CPU kernels take over twice as long for the gradients, and TensorFlow's own for any pass."""
    if arithmetic.in_force().precision != "float32" or not has_onednn():
        return False
    ops = function.graph.get_operations()
    if jit:
        layers = [(op.inputs[2].shape, op.outputs[0].shape) for op in ops if op.type == "Conv2DBackpropFilter"]
    else:
        layers = [(op.outputs[0].shape, op.inputs[1].shape) for op in ops if op.type == "Conv2D"]
    return _multiplications(layers) >= _LARGE_PASS and devices.of_function(function) == devices.CPU


def acts_quicker_in_xla(function: Any) -> bool:
    """ONNX Runtime takes twice as long, since it lays out anew at each call the weights that are no constants."""
    ops = function.graph.get_operations()
    rows = [(op.outputs[0].shape[1:], op.inputs[1].shape) for op in ops if op.type == "Conv2D"]
    return _multiplications(rows) >= _LARGE_ROW


def _multiplications(layers: list[tuple[Any, Any]]) -> int:
    """From the shapes of each layer's output and kernel. Each number of the output meets one filter."""
    return sum((outputs.num_elements() or 0) * (kernel[:3].num_elements() or 0) for outputs, kernel in layers)


def rewrite_for_onednn(function: Any) -> None:
    """`function` is a FunctionDef. TensorFlow does the same itself where it has turned oneDNN on."""
    for node in function.node_def:
        if node.op in _ON_ONEDNN and node.attr["T"].type == tf.float32 and not _has_explicit_padding(node):
            node.op, node.attr["_kernel"].s = _ON_ONEDNN[node.op], b"MklNameChangeOp"


def _has_explicit_padding(node: Any) -> bool:
    """Which oneDNN's gradients do not take."""
    return node.op != "MatMul" and node.attr["padding"].s == b"EXPLICIT"

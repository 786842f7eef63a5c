"""The rules by which large convolutions leave their usual kernels, and the rewrite that takes them to oneDNN's."""

import os
import platform
from typing import Any

from parmod.graphs.function_defs import BFLOAT, FLOAT, Nodes, Shapes, matrix_shapes, product_sizes, redirect
from parmod.graphs.matmuls import BFLOAT16_FROM
from parmod.system import devices
from parmod.system.machine import ONEDNN, has_bfloat16
from parmod.system.tf_internals import IsMklEnabled
from parmod.utils.arithmetic import Arithmetic

_LARGE_PASS = 200_000_000  # multiplications; just above it, oneDNN gains about a tenth
_LARGE_ROW = 5_000_000  # DQN's network has 7.7M on Atari's frames
_ON_ONEDNN = {op: f"_MklNative{op}" for op in ("Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput")}
_ON_ONEDNN["MatMul"] = "_MklMatMul"


def has_onednn() -> bool:
    """TensorFlow's builds for x86 have the kernels, also on the CPUs where it does not choose them."""
    return IsMklEnabled() or (platform.machine() == "x86_64" and ONEDNN not in os.environ)


def is_quicker_on_onednn(function: Any, *, jit: bool) -> bool:
    """XLA's CPU kernels take over twice as long for the gradients, and TensorFlow's own for any pass."""
    if not has_onednn():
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


def rewrite_for_onednn(function: Any, arithmetic: Arithmetic) -> None:
    """`function` is a FunctionDef. TensorFlow picks the same kernels itself where it has turned oneDNN on."""
    arithmetic.has_compiled = True
    nodes = [node for node in function.node_def if node.op in _ON_ONEDNN and node.attr["T"] == FLOAT]
    nodes = [node for node in nodes if not _has_explicit_padding(node)]
    if arithmetic.precision == "bfloat16" and has_bfloat16():  # elsewhere oneDNN may lack the kernels
        shapes = matrix_shapes(function)
        for node in [node for node in nodes if _gains_from_bfloat16(node, shapes)]:
            _round_to_bfloat16(function, node)
            arithmetic.has_used_bfloat16 = True
    if not IsMklEnabled():
        for node in nodes:
            node.op, node.attr["_kernel"].s = _ON_ONEDNN[node.op], b"MklNameChangeOp"


def _gains_from_bfloat16(node: Any, shapes: Shapes) -> bool:
    """A filter's gradient does not, on a Zen 5."""
    if node.op == "MatMul":
        return min(product_sizes(node, shapes) or [0]) >= BFLOAT16_FROM
    return node.op != "Conv2DBackpropFilter"


def _round_to_bfloat16(function: Any, node: Any) -> None:
    """The kernel sums in float32, and rounds its result."""
    consumers, added = list(function.node_def), Nodes(function, node.name)
    operands = slice(1, 3) if node.op == "Conv2DBackpropInput" else slice(0, 2)
    node.input[operands] = [added.cast(operand, FLOAT, BFLOAT) for operand in node.input[operands]]
    node.attr["T"].CopyFrom(BFLOAT)
    result = f"{node.name}:{'product' if node.op == 'MatMul' else 'output'}:0"
    redirect(function, consumers, {result: added.cast(result, BFLOAT, FLOAT)})


def _has_explicit_padding(node: Any) -> bool:
    """Which oneDNN's gradients do not take."""
    return node.op != "MatMul" and node.attr["padding"].s == b"EXPLICIT"

"""Rewrites the matmuls of a function that XLA will compile, gradients and users' layers included.

XLA's quick CPU kernels take no transposed left operand, which the gradient of every dense layer has. Without the
explicit transposes, a gradient step of 64-wide layers takes 1.3 to 1.4 times as long, and one of 256-wide layers 1.07
times at a batch of 64 (CPU time on one thread of an AMD EPYC). Larger operands are left alone.

A barrier after each ReLU keeps XLA from computing it again for the gradient. That saves only 1%, but normalised layers
round otherwise without it, so that stored jobs would not resume to the same bits.
"""

import math
from typing import Any

import tensorflow as tf

from parmod.graphs.canonical import SHAPES
from parmod.system.tf_internals import AttrValue, DotDimensionNumbers
from parmod.utils.arithmetic import Arithmetic

_NARROW = 16  # columns
_SMALL = 16_384  # numbers; for a larger operand, transposing costs what the quicker kernel saves
BFLOAT16_FROM = 32  # on any axis; below it, converting costs more than it saves
_FLOAT, _BFLOAT, _INT = (AttrValue(type=dtype.as_datatype_enum) for dtype in (tf.float32, tf.bfloat16, tf.int32))


class _Nodes:
    """Adds nodes that are named after one that they replace. Each method returns the new node's output."""

    def __init__(self, function: Any, name: str) -> None:
        self._function, self._name = function, name

    def add(self, op: str, output: str, *inputs: str, **attributes: AttrValue) -> str:
        name = f"{self._name}/rewritten_{len(self._function.node_def)}"
        self._function.node_def.add(name=name, op=op, input=inputs, attr=attributes)
        return f"{name}:{output}:0"

    def transposed(self, matrix: str, dtype: AttrValue = _FLOAT) -> str:
        """Between barriers, or XLA would fold it back into a product."""
        order = self.add("Const", "output", dtype=_INT, value=AttrValue(tensor=tf.make_tensor_proto([1, 0], tf.int32)))
        return self.barrier(self.add("Transpose", "y", matrix, order, T=dtype, Tperm=_INT), dtype)

    def barrier(self, matrix: str, dtype: AttrValue = _FLOAT) -> str:
        return self.add("XlaOptimizationBarrier", "output", matrix, T=AttrValue(list={"type": [dtype.type]}))

    def product(self, left: str, right: str) -> str:
        return self.add("MatMul", "product", left, right, T=_FLOAT)

    def bfloat16_product(self, left: str, right: str, transpose_a: bool, transpose_b: bool) -> str:
        """Its sums and its result are float32."""
        left, right = (self.add("Cast", "y", matrix, SrcT=_FLOAT, DstT=_BFLOAT) for matrix in (left, right))
        axes = DotDimensionNumbers(lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[int(transpose_b)])
        return self.add(
            "XlaDotV2",
            "output",
            self.transposed(left, _BFLOAT) if transpose_a else left,
            right,
            LhsT=_BFLOAT,
            RhsT=_BFLOAT,
            preferred_element_type=_FLOAT,
            dimension_numbers=AttrValue(s=axes.SerializeToString()),
            precision_config=AttrValue(s=b""),
        )


def rewrite(function: Any, arithmetic: Arithmetic, *, on_gpu: bool = False) -> None:
    """`function` is a FunctionDef. The products that are replaced stay in it, unused."""
    shapes, arithmetic.has_compiled = _shapes(function), True
    replaced: dict[str, str] = {}
    for node in [node for node in function.node_def if node.op == "MatMul" and node.attr["T"] == _FLOAT]:
        result, (left, right), nodes = f"{node.name}:product:0", node.input[:2], _Nodes(function, node.name)
        transpose_a, transpose_b = (name in node.attr and node.attr[name].b for name in ("transpose_a", "transpose_b"))
        shape, operand = shapes.get((node.name, "0")), shapes.get(_source(left))
        if not (shape and operand):
            continue
        rows, columns = shape
        depth = math.prod(operand) // rows
        if arithmetic.precision == "bfloat16" and min(rows, depth, columns) >= BFLOAT16_FROM:
            replaced[result] = nodes.bfloat16_product(left, right, transpose_a, transpose_b)
            arithmetic.has_used_bfloat16 = True
        elif not on_gpu and transpose_a and not transpose_b and columns > 1:
            if columns < min(_NARROW, rows):
                replaced[result] = nodes.transposed(nodes.barrier(nodes.product(nodes.transposed(right), left)))
            elif depth * rows <= _SMALL:
                replaced[result] = nodes.product(nodes.transposed(left), right)
    consumers = list(function.node_def)
    for node in consumers:
        if node.op == "Relu" and not on_gpu and (node.name, "0") in shapes:
            result = f"{node.name}:activations:0"
            replaced[result] = _Nodes(function, node.name).barrier(result, node.attr["T"])
    for node in consumers:
        node.input[:] = [replaced.get(name, name) for name in node.input]
    function.ret.update({name: replaced[source] for name, source in function.ret.items() if source in replaced})


def _source(reference: str) -> tuple[str, str]:
    """An argument is NAME, and a node's output NAME:OUTPUT:INDEX."""
    name, *rest = reference.split(":")
    return name, rest[-1] if rest else "0"


def _shapes(function: Any) -> dict[tuple[str, str], list[int]]:
    """Returns the shapes of the matrices whose size is known."""
    owners = [(node.name, node.attr) for node in function.node_def]
    owners += [
        (function.signature.input_arg[index].name, argument.attr) for index, argument in function.arg_attr.items()
    ]
    found = {
        (name, str(index)): [axis.size for axis in shape.dim]
        for name, attributes in owners
        if SHAPES in attributes
        for index, shape in enumerate(attributes[SHAPES].list.shape)
    }
    return {source: sizes for source, sizes in found.items() if len(sizes) == 2 and min(sizes) > 0}

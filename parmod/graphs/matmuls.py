"""Rewrites the matmuls of a function that XLA will compile, gradients and users' layers included.

XLA's quick CPU kernels take no transposed left operand, which the gradient of every dense layer has. Without the
explicit transposes, a gradient step of 64-wide layers takes 1.3 to 1.4 times as long, and one of 256-wide layers 1.07
times at a batch of 64 (CPU time on one thread of an AMD EPYC). Larger operands are left alone.

A barrier after each ReLU keeps XLA from computing it again for the gradient. That saves only 1%, but normalised layers
round otherwise without it, so that stored jobs would not resume to the same bits.
"""

from typing import Any

import tensorflow as tf

from parmod.graphs.function_defs import BFLOAT, FLOAT, Nodes, matrix_shapes, product_sizes, redirect
from parmod.system.tf_internals import AttrValue, DotDimensionNumbers
from parmod.utils.arithmetic import Arithmetic

_NARROW = 16  # columns
_SMALL = 16_384  # numbers; for a larger operand, transposing costs what the quicker kernel saves
BFLOAT16_FROM = 32  # on any axis; below it, converting costs more than it saves
_INT = AttrValue(type=tf.int32.as_datatype_enum)


class _Nodes(Nodes):
    def transposed(self, matrix: str, dtype: AttrValue = FLOAT) -> str:
        """Between barriers, or XLA would fold it back into a product."""
        order = self.add("Const", "output", dtype=_INT, value=AttrValue(tensor=tf.make_tensor_proto([1, 0], tf.int32)))
        return self.barrier(self.add("Transpose", "y", matrix, order, T=dtype, Tperm=_INT), dtype)

    def barrier(self, matrix: str, dtype: AttrValue = FLOAT) -> str:
        return self.add("XlaOptimizationBarrier", "output", matrix, T=AttrValue(list={"type": [dtype.type]}))

    def product(self, left: str, right: str) -> str:
        return self.add("MatMul", "product", left, right, T=FLOAT)

    def bfloat16_product(self, left: str, right: str, transpose_a: bool, transpose_b: bool) -> str:
        """Its sums and its result are float32."""
        left, right = (self.cast(matrix, FLOAT, BFLOAT) for matrix in (left, right))
        axes = DotDimensionNumbers(lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[int(transpose_b)])
        return self.add(
            "XlaDotV2",
            "output",
            self.transposed(left, BFLOAT) if transpose_a else left,
            right,
            LhsT=BFLOAT,
            RhsT=BFLOAT,
            preferred_element_type=FLOAT,
            dimension_numbers=AttrValue(s=axes.SerializeToString()),
            precision_config=AttrValue(s=b""),
        )


def rewrite(function: Any, arithmetic: Arithmetic, *, on_gpu: bool = False) -> None:
    """`function` is a FunctionDef. The products that are replaced stay in it, unused."""
    shapes, arithmetic.has_compiled = matrix_shapes(function), True
    replaced: dict[str, str] = {}
    for node in [node for node in function.node_def if node.op == "MatMul" and node.attr["T"] == FLOAT]:
        result, (left, right), nodes = f"{node.name}:product:0", node.input[:2], _Nodes(function, node.name)
        transpose_a, transpose_b = (name in node.attr and node.attr[name].b for name in ("transpose_a", "transpose_b"))
        if not (sizes := product_sizes(node, shapes)):
            continue
        rows, depth, columns = sizes
        if arithmetic.precision == "bfloat16" and min(sizes) >= BFLOAT16_FROM:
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
    redirect(function, consumers, replaced)

"""What rewrites of a FunctionDef share: its tensors' shapes, new nodes, and moving consumers to them."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from parmod.graphs.canonical import SHAPES
from parmod.system.tf_internals import AttrValue

FLOAT, BFLOAT = (AttrValue(type=dtype.as_datatype_enum) for dtype in (tf.float32, tf.bfloat16))
Shapes = dict[tuple[str, str], list[int]]


class Nodes:
    """Adds nodes that are named after one that they replace. Each method returns the new node's output."""

    def __init__(self, function: Any, name: str) -> None:
        self._function, self._name = function, name

    def add(self, op: str, output: str, *inputs: str, **attributes: AttrValue) -> str:
        name = f"{self._name}/rewritten_{len(self._function.node_def)}"
        self._function.node_def.add(name=name, op=op, input=inputs, attr=attributes)
        return f"{name}:{output}:0"

    def cast(self, tensor: str, source: AttrValue, target: AttrValue) -> str:
        return self.add("Cast", "y", tensor, SrcT=source, DstT=target)


def redirect(function: Any, consumers: Iterable[Any], replaced: dict[str, str]) -> None:
    """The consumers and the function's results then read the new tensors."""
    for node in consumers:
        node.input[:] = [replaced.get(name, name) for name in node.input]
    function.ret.update({name: replaced[source] for name, source in function.ret.items() if source in replaced})


def product_sizes(matmul: Any, shapes: Shapes) -> tuple[int, int, int] | None:
    """A MatMul node's rows, depth and columns, if they are known."""
    result, left = shapes.get((matmul.name, "0")), shapes.get(_source(matmul.input[0]))
    if not (result and left):
        return None
    return result[0], left[0] * left[1] // result[0], result[1]


def _source(reference: str) -> tuple[str, str]:
    """An argument is NAME, and a node's output NAME:OUTPUT:INDEX."""
    name, *rest = reference.split(":")
    return name, rest[-1] if rest else "0"


def matrix_shapes(function: Any) -> Shapes:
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

"""A partitioned graph: its nodes run on whole tensors, run on each shard, or make whole tensors of the shards'."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from parmod.graphs.sharding.layouts import Layout

Tensors = list[tf.Tensor]
_OF_THE_OLD_GRAPH = ("_output_shapes", "_class")


class Phase(enum.IntEnum):
    """An update goes through these again and again."""

    WHOLE = 0
    SHARDS = 1
    EXCHANGE = 2


@dataclass(eq=False)
class Value:
    """A tensor, or one for each shard."""

    spec: tf.TensorSpec
    constant: "Node | None" = None  # which each stage repeats, since XLA must know shapes and axes as it compiles
    original: tf.Tensor | None = None  # which knows what a variable or a list of tensors holds


@dataclass(eq=False)
class Node:
    """An exchange sums its input over the shards, or with a `layout` joins it."""

    phase: Phase
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    emit: Callable[[Tensors], Tensors] = list
    layout: Layout | None = None
    has_effect: bool = False
    after: list["Node"] = field(default_factory=list)  # the earlier uses of its variables that it must not overtake
    unsplit_op: str = ""  # the type of an op that lacks a way to run on the shards' rows


@dataclass(eq=False)
class Choice:
    """A `tf.cond`. Both branches fill the same values."""

    condition: Value
    branches: list[list["Node | Choice"]]


def spec_of(tensor: tf.Tensor, layout: Layout | None = None) -> tf.TensorSpec:
    return tf.TensorSpec(layout.local_shape(tuple(tensor.shape)) if layout else tensor.shape, tensor.dtype)


def copy_of(op: tf.Operation, inputs: Tensors) -> Tensors:
    """The same op on other inputs, in the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if name not in _OF_THE_OLD_GRAPH}
    for name in sorted(attributes):
        if attributes[name].HasField("func") or attributes[name].list.func:
            for callee in attributes[name].list.func or [attributes[name].func]:
                graph._add_function_recursive(op.graph._get_function(callee.name))
    dtypes = [tensor.dtype for tensor in op.outputs]
    return list(graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attributes).outputs)

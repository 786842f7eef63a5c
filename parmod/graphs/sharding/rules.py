"""Which ops can run on each shard apart. An op without a rule runs on whole tensors, which is slower but never wrong.

A rule labels the axes of an op's inputs and outputs, as `einsum` does. If an input is split along a label, so is every
tensor with that label, and an output without it is a sum over the shards. An axis with the label None cannot be split.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from parmod.graphs.sharding.layouts import Layout, Shape
from parmod.graphs.sharding.nodes import Tensors, copy_of
from parmod.system.tf_internals import try_evaluate_constant

Labels = Sequence[Hashable]
Emit = Callable[[tf.Operation, Tensors, Shape], Tensors]  # the shape is that of a shard's first output


def _unchanged(op: tf.Operation, inputs: Tensors, _shape: Shape) -> Tensors:
    return copy_of(op, inputs)


class Rule(NamedTuple):
    inputs: Mapping[int, Labels]  # the others stay whole
    outputs: Sequence[Labels]
    emit: Emit = _unchanged
    offsets: Sequence[int] = ()  # by which the op shifts each axis


class Plan(NamedTuple):
    inputs: dict[int, Layout]
    outputs: list[Layout | None]  # None is a term of a sum
    emit: Emit


class _NotConstantError(Exception):
    pass


def plan_for(op: tf.Operation, layout: Layout, *, of_input: int | None) -> Plan | None:
    """How `op` runs on each shard when that input has `layout`, or with None its first output."""
    lists_of_axes = "BroadcastGradientArgs"  # whose results have no static size, and are constant all the same
    tensors = [x for x in (*op.inputs, *op.outputs) if x.dtype != tf.resource and x.op.type != lists_of_axes]
    if not all(tensor.shape.is_fully_defined() for tensor in tensors) or 0 in op.outputs[0].shape:
        return None
    if op.type in ("Reshape", "ExpandDims", "Squeeze"):
        return _reshape_plan(op, layout, of_input)
    try:
        rule = _RULES[op.type](op) if op.type in _RULES else None
    except _NotConstantError:
        return None
    if rule is None or not (labels := rule.outputs[0] if of_input is None else rule.inputs.get(of_input)):
        return None
    return None if labels[layout.axis] is None else _split_along(labels[layout.axis], op, rule, layout)


def _split_along(label: Hashable, op: tf.Operation, rule: Rule, layout: Layout) -> Plan | None:
    def layout_in(labels: Labels) -> Layout | None:
        return layout._replace(axis=list(labels).index(label)) if label in labels else None

    inputs = {index: found for index, labels in rule.inputs.items() if (found := layout_in(labels))}
    outputs = list(map(layout_in, rule.outputs))
    sizes = [op.inputs[index].shape[found.axis] for index, found in inputs.items()]
    for tensor, found in zip(op.outputs, outputs, strict=True):
        if found:
            sizes += [tensor.shape[found.axis], *rule.offsets[found.axis : found.axis + 1]]
        elif not tensor.dtype.is_floating:
            return None
    is_empty = any(0 in tensor.shape for tensor in (*op.outputs, *(op.inputs[index] for index in inputs)))
    return Plan(inputs, outputs, rule.emit) if all(map(layout.fits, sizes)) and not is_empty else None


def _reshape_plan(op: tf.Operation, layout: Layout, of_input: int | None) -> Plan | None:
    before, after = _shape(op.inputs[0]), _shape(op.outputs[0])
    pair = (layout.reshaped(after, before), layout) if of_input is None else (layout, layout.reshaped(before, after))
    if of_input or not (pair[0] and pair[1]):
        return None
    return Plan({0: pair[0]}, [pair[1]], lambda _, inputs, shape: [tf.reshape(inputs[0], shape)])


def _shape(tensor: tf.Tensor) -> Shape:
    return tuple(tensor.shape)


def _constant(tensor: tf.Tensor) -> np.ndarray:
    value = tf.get_static_value(tensor)
    if value is None and (value := try_evaluate_constant(tensor)) is None:
        raise _NotConstantError
    return np.asarray(value)


def _axes(tensor: tf.Tensor, *, but: Collection[int] = ()) -> list[Hashable]:
    """Each axis's number as its label."""
    rank = len(tensor.shape)
    return [None if axis in but or axis - rank in but else axis for axis in range(rank)]


def _broadcast(shape: Shape, result: Shape) -> list[Hashable]:
    return [axis if size == result[axis] else None for axis, size in enumerate(shape, len(result) - len(shape))]


def _with_shape_at(position: int) -> Emit:
    def emit(op: tf.Operation, inputs: Tensors, shape: Shape) -> Tensors:
        return copy_of(op, [*inputs[:position], tf.constant(shape, inputs[position].dtype), *inputs[position + 1 :]])

    return emit


def _scaled(amounts: np.ndarray, op: tf.Operation, part: tf.Tensor) -> np.ndarray:
    """Numbers of indices along each axis of the op's first input, for a shard's `part` of that."""
    return amounts * _shape(part) // _shape(op.inputs[0])


def _elementwise(op: tf.Operation) -> Rule:
    result = _shape(op.outputs[0])
    return Rule({i: _broadcast(_shape(tensor), result) for i, tensor in enumerate(op.inputs)}, [_axes(op.outputs[0])])


def _by_rows(op: tf.Operation, *, inputs: Sequence[int], sums: bool = False, shape_at: int | None = None) -> Rule:
    def rows(tensor: tf.Tensor) -> Labels:
        return ["row", *[None] * (len(tensor.shape) - 1)]

    outputs = [[] if sums else rows(tensor) for tensor in op.outputs]
    emit = _unchanged if shape_at is None else _with_shape_at(shape_at)
    return Rule({index: rows(op.inputs[index]) for index in inputs}, outputs, emit)


def _bias_add(op: tf.Operation) -> Rule | None:
    """BiasAdd and BiasAddGrad."""
    if len(op.inputs[0].shape) < 2:
        return None
    return _by_rows(op, inputs=[0], sums=op.type == "BiasAddGrad")


def _along_axes(op: tf.Operation, *, given_at: int | None = None) -> Rule:
    """An op that works along some axes and keeps them, by default the last."""
    labels = _axes(op.inputs[0], but=[-1] if given_at is None else _constant(op.inputs[given_at]).ravel().tolist())
    return Rule({0: labels}, [labels] * len(op.outputs))


def _reduction(op: tf.Operation) -> Rule:
    others = _axes(op.inputs[0], but=_constant(op.inputs[1]).ravel().tolist())
    keeps_axes = len(op.outputs[0].shape) == len(others)
    result = [label for label in others if keeps_axes or label is not None]
    inputs = _axes(op.inputs[0]) if op.type in ("Sum", "Mean") else others
    return Rule({0: inputs}, [result], _mean if op.type == "Mean" else _unchanged)


def _mean(op: tf.Operation, inputs: Tensors, shape: Shape) -> Tensors:
    [mean] = copy_of(op, inputs)
    is_term = shape == _shape(op.outputs[0])
    return [mean / (op.inputs[0].shape.num_elements() // inputs[0].shape.num_elements()) if is_term else mean]


def _matmul(op: tf.Operation) -> Rule:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    batch, inputs = _shape(op.outputs[0])[:-2], {}
    for index, matrix in enumerate(("ik", "kj")):
        stack = _broadcast(_shape(op.inputs[index])[:-2], batch)
        inputs[index] = [*stack, *(matrix[::-1] if op.get_attr(flags[index]) else matrix)]
    return Rule(inputs, [[*range(len(batch)), *"ij"]])


def _einsum(op: tf.Operation) -> Rule | None:
    operands, result = op.get_attr("equation").decode().split("->")
    sizes: dict[Hashable, set[int]] = {}

    def labels(term: str, tensor: tf.Tensor) -> Labels:
        before, _, after = term.partition("...")
        found = [*before, *range(len(before + after) - len(tensor.shape), 0), *after]
        for label, size in zip(found, tensor.shape, strict=True):
            sizes.setdefault(label, set()).add(size)
        return found

    *inputs, output = map(labels, [*operands.split(","), result], [*op.inputs, *op.outputs])
    has_diagonal = any(len(set(found)) < len(found) for found in (*inputs, output))
    return None if has_diagonal or max(map(len, sizes.values())) > 1 else Rule(dict(enumerate(inputs)), [output])


def _transpose(op: tf.Operation) -> Rule:
    labels = _axes(op.inputs[0])
    return Rule({0: labels}, [[labels[axis] for axis in _constant(op.inputs[1])]])


def _pack(op: tf.Operation) -> Rule:
    stacked = _axes(op.outputs[0], but=[op.get_attr("axis")])
    return Rule(dict.fromkeys(range(len(op.inputs)), _present(stacked)), [stacked])


def _unpack(op: tf.Operation) -> Rule:
    stacked = _axes(op.inputs[0], but=[op.get_attr("axis")])
    return Rule({0: stacked}, [_present(stacked)] * len(op.outputs))


def _present(labels: Labels) -> Labels:
    return [label for label in labels if label is not None]


def _concat(op: tf.Operation) -> Rule:
    return Rule(dict.fromkeys(range(len(op.inputs) - 1), _axes(op.outputs[0])), [_axes(op.outputs[0])])


def _split(op: tf.Operation) -> Rule:
    return Rule({1: _axes(op.inputs[1])}, [_axes(op.inputs[1])] * len(op.outputs))


def _slice(op: tf.Operation) -> Rule:
    begin, labels = _constant(op.inputs[1]), _axes(op.inputs[0])

    def emit(_: tf.Operation, inputs: Tensors, shape: Shape) -> Tensors:
        return [tf.slice(inputs[0], _scaled(begin, op, inputs[0]), np.array(shape))]

    return Rule({0: labels}, [labels], emit, begin.tolist())


def _pad(op: tf.Operation) -> Rule:
    paddings, labels = _constant(op.inputs[1]).T, _axes(op.inputs[0])

    def emit(_: tf.Operation, inputs: Tensors, _shape: Shape) -> Tensors:
        return copy_of(op, [inputs[0], tf.constant(_scaled(paddings, op, inputs[0]).T, inputs[1].dtype), *inputs[2:]])

    return Rule({0: labels}, [labels], emit, paddings[0].tolist())


def _sliced_axes(op: tf.Operation, whole: tf.Tensor, strides: tf.Tensor) -> tuple[Labels, Labels]:
    """The labels before and after `tensor[...]`. Only an axis under `:` or `...` has one."""
    steps, rank = _constant(strides), len(whole.shape)
    before: list[Hashable] = []
    after: list[Hashable] = []

    def keep(count: int) -> None:
        for axis in range(len(before), len(before) + count):
            before.append(axis)
            after.append(axis)

    def has(mask: str, item: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> item & 1)

    for item, step in enumerate(steps):
        if has("ellipsis", item):
            keep(rank - len(before) - sum(not has("new_axis", later) for later in range(item + 1, len(steps))))
        elif has("new_axis", item):
            after.append(None)
        elif has("shrink_axis", item):
            before.append(None)
        elif has("begin", item) and has("end", item) and step == 1:
            keep(1)
        else:
            before.append(None)
            after.append(None)
    keep(rank - len(before))
    return before, after


def _strided_slice(op: tf.Operation) -> Rule:
    before, after = _sliced_axes(op, op.inputs[0], op.inputs[3])
    return Rule({0: before}, [after])


def _strided_slice_gradient(op: tf.Operation) -> Rule:
    before, after = _sliced_axes(op, op.outputs[0], op.inputs[3])
    return Rule({4: after}, [before], _with_shape_at(0))


def _repetition(op: tf.Operation) -> Rule:
    """Tile and BroadcastTo."""
    source, result = _shape(op.inputs[0]), _shape(op.outputs[0])
    padded = (1,) * (len(result) - len(source)) + source
    labels = [axis if size in (1, result[axis]) else None for axis, size in enumerate(padded)]

    def tile(_: tf.Operation, inputs: Tensors, shape: Shape) -> Tensors:
        return [tf.tile(inputs[0], np.array(shape) // _shape(inputs[0]))]

    return Rule({0: _broadcast(source, result)}, [labels], tile if op.type == "Tile" else _with_shape_at(1))


def _one_hot(op: tf.Operation) -> Rule:
    labels = _axes(op.outputs[0], but=[op.get_attr("axis")])
    return Rule({0: _present(labels)}, [labels])


def _gather(op: tf.Operation) -> Rule | None:
    table, indices, shared = _axes(op.inputs[0]), len(op.inputs[1].shape), op.get_attr("batch_dims")
    axis = int(_constant(op.inputs[2])) % len(table)
    picked = [f"index {number}" for number in range(shared, indices)]
    inputs = {0: _axes(op.inputs[0], but=[axis]), 1: [*table[:shared], *picked]}
    return None if shared < 0 else Rule(inputs, [[*table[:axis], *picked, *table[axis + 1 :]]])


def _lookup(op: tf.Operation) -> Rule | None:
    """Of an embedding's rows."""
    labels = _axes(op.inputs[1])
    result = [*labels, *[None] * (len(op.outputs[0].shape) - len(labels))]
    return None if op.get_attr("batch_dims") else Rule({1: labels}, [result])


def _segment_sum(op: tf.Operation) -> Rule:
    """The gradient of a lookup."""
    labels = _axes(op.inputs[1])
    return Rule({0: [*labels, *[None] * (len(op.inputs[0].shape) - len(labels))], 1: labels}, [[]])


def _for_each(types: str, rule: Any, **options: Any) -> dict[str, Callable[[tf.Operation], Rule | None]]:
    return dict.fromkeys(types.split(), partial(rule, **options))


_RULES = {
    **_for_each(
        "Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Cast Ceil "
        "CheckNumerics ClipByValue Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Exp Expm1 Floor FloorDiv "
        "FloorMod Greater GreaterEqual IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Lgamma Log Log1p "
        "LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal "
        "ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid "
        "SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference "
        "Sub Tan Tanh TanhGrad Xdivy Xlog1py Xlogy ZerosLike",
        _elementwise,
    ),
    **_for_each("Conv2D Conv3D DepthwiseConv2dNative AvgPool MaxPool ResizeBilinear", _by_rows, inputs=[0]),
    **_for_each("MaxPoolGrad", _by_rows, inputs=[0, 1, 2]),
    **_for_each("AvgPoolGrad", _by_rows, inputs=[1], shape_at=0),
    **_for_each("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", _by_rows, inputs=[0, 1]),
    **_for_each(
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", _by_rows, inputs=[2], shape_at=0
    ),
    **_for_each(
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
        _by_rows,
        inputs=[0, 2],
        sums=True,
    ),
    **_for_each("BiasAdd BiasAddGrad", _bias_add),
    **_for_each("Softmax LogSoftmax TopKV2", _along_axes),
    **_for_each("Cumsum Cumprod ReverseV2", _along_axes, given_at=1),
    **_for_each("SplitV", _along_axes, given_at=2),
    **_for_each("Sum Mean Max Min Prod All Any ArgMax ArgMin", _reduction),
    **_for_each("MatMul BatchMatMulV2", _matmul),
    **_for_each("Pad PadV2", _pad),
    **_for_each("Tile BroadcastTo", _repetition),
    "Select": lambda op: _elementwise(op) if op.inputs[0].shape == op.outputs[0].shape else None,
    "Einsum": _einsum,
    "Transpose": _transpose,
    "Pack": _pack,
    "Unpack": _unpack,
    "ConcatV2": _concat,
    "Split": _split,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "OneHot": _one_hot,
    "GatherV2": _gather,
    "ResourceGather": _lookup,
    "UnsortedSegmentSum": _segment_sum,
}

"""Follows the rows of a minibatch through a traced graph, as GSPMD does (Xu et al., 2021)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import tensorflow as tf

from parmod.graphs.sharding.layouts import Layout, Shape
from parmod.graphs.sharding.nodes import Choice, Node, Phase, Tensors, Value, copy_of, spec_of
from parmod.graphs.sharding.rules import Plan, plan_for

_ALIASES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape")
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")
_LINEAR = ("AddN", "AddV2")
_RECOMPUTED_OPS = 8  # in a row, to make a shard's rows without the whole tensor


@dataclass
class Forms:
    """The ways to have one tensor of the traced graph. Those that nothing uses are pruned later."""

    whole: Value
    layout: Layout | None = None  # in which it is computed, if on the shards
    parts: dict[Layout, Value] = field(default_factory=dict)
    terms: Value | None = None  # whose sum it is
    source: tuple[tf.Operation, Sequence["Forms"]] | None = None  # if it is computed whole


class Partition:
    """Collects the nodes of one graph, or of one branch. `shard` holds each shard's number."""

    def __init__(self, shard: Value) -> None:
        self.nodes: list[Node | Choice] = []
        self._shard = shard
        self._uses: dict[Value, list[Node]] = {}  # of each variable: its last write, and the reads since then

    def split(self, part: Value, layout: Layout, spec: tf.TensorSpec) -> Forms:
        """Of a tensor that lies on the shards."""
        self.nodes.append(Node(Phase.EXCHANGE, [part], [whole := Value(spec)], layout=layout))
        return Forms(whole, layout, {layout: part})

    def follow(self, graph: tf.Graph, inputs: Sequence[Forms]) -> list[Forms]:
        """Adds the ops of a function's graph, and returns its results."""
        forms = {tensor.name: given for tensor, given in zip(graph.inputs, inputs, strict=True)}
        for op in _in_order(graph.get_operations(), set()):
            if op.type not in ("Placeholder", "NoOp"):
                results = self._add(op, [forms[tensor.name] for tensor in op.inputs])
                forms |= {tensor.name: result for tensor, result in zip(op.outputs, results, strict=True)}
        return [forms[tensor.name] for tensor in graph.outputs]

    def fill(self, values: Sequence[Value], results: Sequence[Forms]) -> None:
        self.nodes += [
            Node(Phase.WHOLE, [result.whole], [value]) for value, result in zip(values, results, strict=True)
        ]

    def _add(self, op: tf.Operation, inputs: list[Forms]) -> list[Forms]:
        split = [index for index, forms in enumerate(inputs) if forms.layout]
        if op.type in _ALIASES and all(a.shape == b.shape for a, b in zip(op.inputs, op.outputs, strict=True)):
            return inputs
        if op.type in ("Shape", "ShapeN", "Size", "Rank") and all(x.shape.is_fully_defined() for x in op.inputs):
            return self._add_whole(op, [], partial(_static_sizes, op))
        if op.type in _LINEAR and all(forms.terms for forms in inputs) and op.inputs[0].shape == op.inputs[-1].shape:
            return self._add_to_terms(op, [forms.terms for forms in inputs if forms.terms])
        if split and op.type in ("PartitionedCall", "StatefulPartitionedCall"):
            return self.follow(_graph_of(op, "f"), inputs)[: len(op.outputs)]
        if split and op.type in ("If", "StatelessIf") and all(x.dtype != tf.variant for x in (*op.inputs, *op.outputs)):
            return self._add_choice(op, inputs)
        for index in sorted(split, key=lambda index: -(op.inputs[index].shape.num_elements() or 0)):
            layout = inputs[index].layout
            if layout and op.outputs and (plan := plan_for(op, layout, of_input=index)):
                return self._add_to_shards(op, inputs, plan, _RECOMPUTED_OPS)
        return self._add_whole(op, inputs, partial(copy_of, op))

    def _add_whole(self, op: tf.Operation, inputs: list[Forms], emit: partial) -> list[Forms]:
        is_stateful, values = op.op_def.is_stateful, [Value(spec_of(tensor), original=tensor) for tensor in op.outputs]
        node = Node(Phase.WHOLE, [forms.whole for forms in inputs], values, emit)
        if not is_stateful and all(value.constant for value in node.inputs):
            for value in values:
                value.constant = node
        else:
            if any(forms.layout and len(forms.whole.spec.shape) > 1 for forms in inputs):
                node.unsplit_op = op.type
            self._append(node, op)
        results = [Forms(value, source=None if is_stateful or len(values) > 1 else (op, inputs)) for value in values]
        if op.type == "While":  # it hands its variables on
            return [
                old if old.whole.spec.dtype == tf.resource else new for old, new in zip(inputs, results, strict=True)
            ]
        return results

    def _add_to_shards(self, op: tf.Operation, inputs: Sequence[Forms], plan: Plan, depth: int) -> list[Forms]:
        given = [
            self._part(forms, op.inputs[index], plan.inputs[index], depth) if index in plan.inputs else forms.whole
            for index, forms in enumerate(inputs)
        ]
        values = [Value(spec_of(tensor, layout)) for tensor, layout in zip(op.outputs, plan.outputs, strict=True)]
        shape = tuple(values[0].spec.shape)
        self._append(Node(Phase.SHARDS, given, values, lambda tensors: plan.emit(op, tensors, shape)), op)
        return [
            self.split(value, layout, spec_of(tensor)) if layout else self._summed(value)
            for value, layout, tensor in zip(values, plan.outputs, op.outputs, strict=True)
        ]

    def _add_to_terms(self, op: tf.Operation, terms: list[Value]) -> list[Forms]:
        """So that the gradient of a variable that is used twice travels once."""
        self.nodes.append(Node(Phase.SHARDS, terms, [value := Value(spec_of(op.outputs[0]))], partial(copy_of, op)))
        return [self._summed(value)]

    def _summed(self, terms: Value) -> Forms:
        self.nodes.append(Node(Phase.EXCHANGE, [terms], [whole := Value(terms.spec)]))
        return Forms(whole, terms=terms)

    def _part(self, forms: Forms, tensor: tf.Tensor, layout: Layout, depth: int) -> Value:
        """A gradient starts from whole tensors, such as 1 / rows for each row. The shards make their own of those."""
        if layout not in forms.parts:
            shape = tuple(tensor.shape)
            if depth and forms.source and len(shape) > 1 and (plan := plan_for(forms.source[0], layout, of_input=None)):
                forms.parts[layout] = self._add_to_shards(*forms.source, plan, depth - 1)[0].parts[layout]
            else:
                part = forms.parts[layout] = Value(spec_of(tensor, layout))
                self.nodes.append(Node(Phase.SHARDS, [forms.whole, self._shard], [part], partial(_cut, layout, shape)))
        return forms.parts[layout]

    def _add_choice(self, op: tf.Operation, inputs: list[Forms]) -> list[Forms]:
        condition, values = Value(spec_of(op.inputs[0])), [Value(spec_of(tensor)) for tensor in op.outputs]
        self.fill([condition], inputs[:1])
        branches = []
        for name in ("then_branch", "else_branch"):
            branch = Partition(self._shard)
            own = [Forms(forms.whole, forms.layout, dict(forms.parts), forms.terms) for forms in inputs[1:]]
            branch.fill(values, branch.follow(_graph_of(op, name), own)[: len(values)])
            branches.append(branch.nodes)
        self.nodes.append(Choice(condition, branches))
        return list(map(Forms, values))

    def _append(self, node: Node, op: tf.Operation) -> None:
        node.has_effect = op.op_def.is_stateful and op.type not in _READS
        for variable in (value for value in node.inputs if value.spec.dtype == tf.resource):
            earlier = self._uses.get(variable, [])
            node.after += [other for other in earlier if other is not node and (node.has_effect or other.has_effect)]
            self._uses[variable] = [node] if node.has_effect else [*earlier, node]
        self.nodes.append(node)


def _in_order(ops: Iterable[tf.Operation], seen: set[str]) -> Iterator[tf.Operation]:
    """The order of the code, but for the inputs that a loop got later, for its gradient."""
    for op in ops:
        if op.name not in seen:
            seen.add(op.name)
            yield from _in_order([tensor.op for tensor in op.inputs], seen)
            yield op


def _graph_of(op: tf.Operation, attribute: str) -> tf.Graph:
    """It may have gained further outputs since, for its gradient."""
    return op.graph._get_function(op.get_attr(attribute).name).graph


def _static_sizes(op: tf.Operation, _inputs: Tensors) -> Tensors:
    def size(shape: tf.TensorShape) -> object:
        return {"Size": shape.num_elements(), "Rank": shape.rank}.get(op.type, tuple(shape))

    return [tf.constant(size(tensor.shape), result.dtype) for tensor, result in zip(op.inputs, op.outputs, strict=True)]


def _cut(layout: Layout, shape: Shape, inputs: Tensors) -> Tensors:
    whole, shard = inputs
    return [tf.reshape(tf.gather(tf.reshape(whole, layout.in_turns(shape)), shard, axis=1), layout.local_shape(shape))]

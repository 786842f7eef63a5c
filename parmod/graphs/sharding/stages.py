"""Cuts a partitioned graph into the functions between its exchanges."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from parmod.graphs import canonical
from parmod.graphs.sharding.layouts import Layout
from parmod.graphs.sharding.nodes import Choice, Node, Phase, Tensors, Value, spec_of
from parmod.graphs.sharding.partition import Forms, Partition
from parmod.graphs.sharding.program import SHARD_SLOT, Array, Branching, Exchange, Program, Stage, Step
from parmod.system import devices
from parmod.system.tf_internals import copy_handle_data

Edit = Callable[[Any], None]


class CannotCrossXlaError(Exception):
    """Two stages would share a tensor that XLA can neither return nor take."""


class ProgramBuilder:
    """`edit` rewrites a stage's FunctionDefs, as it would have the whole function's."""

    def __init__(self, shards: int, edit: Edit, *, jit: bool) -> None:
        self._shards, self._edit, self._jit = shards, edit, jit
        self._shard = Value(tf.TensorSpec((), tf.int32))
        self._slots = {self._shard: SHARD_SLOT}
        self._terms, self._read_by_stages = set[Value](), set[Value]()
        self.exchanges: list[Exchange] = []
        self.unsplit_ops: set[str] = set()

    def build(self, concrete: Any, is_split: Sequence[bool]) -> Program:
        """`is_split` says which arguments are cut along their first axis."""
        partition, inputs = Partition(self._shard), list[Forms]()
        for tensor, splits in itertools.zip_longest(concrete.inputs, is_split):
            if splits:
                layout = Layout(0, tensor.shape[0] // self._shards, self._shards)
                inputs.append(partition.split(Value(spec_of(tensor, layout)), layout, spec_of(tensor)))
            else:
                inputs.append(Forms(Value(spec_of(tensor), original=tensor)))
        outputs = [Value(spec_of(tensor)) for tensor in concrete.outputs]
        partition.fill(outputs, partition.follow(concrete.graph, inputs))
        needed = {self._shard, *outputs}
        steps = self._steps(partition.nodes, needed)
        whole, split = {}, {}
        for place, forms in enumerate(inputs[: len(is_split)]):
            if forms.layout and forms.parts[forms.layout] in needed:
                split[place] = self._array(forms.parts[forms.layout])
            elif not forms.layout and forms.whole in needed:
                whole[place] = self._slot(forms.whole)
        captured = [self._slot(forms.whole) for forms in inputs[len(is_split) :]]
        return Program(steps, whole, split, captured, list(map(self._slot, outputs)), devices.of_function(concrete))

    def _slot(self, value: Value) -> int:
        return self._slots.setdefault(value, len(self._slots))

    def _array(self, value: Value) -> Array:
        return Array(self._slot(value), tuple(value.spec.shape), value.spec.dtype.as_numpy_dtype)

    def _steps(self, nodes: list[Node | Choice], needed: set[Value]) -> list[Step]:
        """From the end, and `needed` gains what the steps read."""
        steps: list[Step] = []
        for group in reversed(_in_phases(nodes)):
            if isinstance(group, Choice):
                needs = [set(needed) for _ in group.branches]
                steps.append(Branching(self._slot(group.condition), *map(self._steps, group.branches, needs)))
                needed.update(*needs, [group.condition])
            elif live := _live(group, needed):
                made = [value for node in live for value in node.outputs]
                read = dict.fromkeys(value for node in live for value in node.inputs if not value.constant)
                inputs = list(itertools.filterfalse(set(made).__contains__, read))
                spent = [self._slot(value) for value in inputs if value not in needed]
                if live[0].phase is Phase.EXCHANGE:
                    steps.append(self._exchange(live, spent))
                else:
                    steps.append(self._stage(live, inputs, [value for value in made if value in needed], spent))
                needed.update(inputs)
        return steps[::-1]

    def _exchange(self, nodes: list[Node], spent: list[int]) -> Exchange:
        exchange = Exchange([], [], spent)
        for node in nodes:
            [part], [whole] = node.inputs, node.outputs
            if node.layout:
                exchange.joins.append((self._array(part), self._array(whole), node.layout))
            else:
                self._terms.add(part)
                exchange.sums.append((self._array(part), self._slot(whole)))
        self.exchanges.append(exchange)
        return exchange

    def _stage(self, nodes: list[Node], inputs: list[Value], outputs: list[Value], spent: list[int]) -> Stage:
        def stage(*given: tf.Tensor) -> Tensors:
            tensors = dict(zip(inputs, given, strict=True))
            for value in inputs:
                if value.original is not None:
                    copy_handle_data(value.original, tensors[value])
            for node in nodes:
                _emit(node, tensors)
            return [tensors[value] for value in outputs]

        if self._jit and not all(map(_can_cross_xla, (*inputs, *outputs))):
            raise CannotCrossXlaError
        self.unsplit_ops |= {node.unsplit_op for node in nodes if node.unsplit_op}
        self._read_by_stages.update(inputs)
        function = tf.function(stage, jit_compile=self._jit, autograph=False)
        name, functions = canonical.definitions(function.get_concrete_function(*(x.spec for x in inputs)), self._edit)
        return Stage(
            name,
            [definition.SerializeToString() for definition in functions.values()],
            self._jit,
            nodes[0].phase is Phase.SHARDS,
            list(map(self._slot, inputs)),
            list(map(self._slot, outputs)),
            {self._slot(value) for value in outputs if value in self._terms and value not in self._read_by_stages},
            spent,
        )


def _can_cross_xla(value: Value) -> bool:
    """A list of tensors, such as a loop keeps for its gradient, cannot. Each new size would be compiled for."""
    return value.spec.dtype == tf.resource or (value.spec.dtype != tf.variant and value.spec.shape.is_fully_defined())


def _in_phases(nodes: list[Node | Choice]) -> list[list[Node] | Choice]:
    """Each node runs in the first phase of its kind that has its inputs, which makes for the fewest exchanges."""
    groups: dict[int, Any] = defaultdict(list)
    times: dict[object, int] = {}  # of each node and value
    start = 0
    for node in nodes:
        if isinstance(node, Choice):
            start = max(groups, default=0) + 2
            groups[start - 1] = node
            continue
        ready = max([start, *(times.get(earlier, 0) for earlier in (*node.inputs, *node.after))])
        time = ready + (node.phase - ready) % len(Phase)
        times |= dict.fromkeys([node, *node.outputs], time)
        groups[time].append(node)
    return [groups[time] for time in sorted(groups)]


def _live(nodes: list[Node], needed: set[Value]) -> list[Node]:
    live, wanted = [], set(needed)
    for node in reversed(nodes):
        if node.has_effect or not wanted.isdisjoint(node.outputs):
            live.append(node)
            wanted.update(node.inputs)
    return live[::-1]


def _emit(node: Node, tensors: dict[Value, tf.Tensor]) -> None:
    for value in node.inputs:
        if value.constant and value not in tensors:
            _emit(value.constant, tensors)
    for value, tensor in zip(node.outputs, node.emit([tensors[value] for value in node.inputs]), strict=True):
        tensor.set_shape(value.spec.shape)
        tensors[value] = tensor

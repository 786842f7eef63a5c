"""Runs a sharded update on one learner, in step with the others."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.graphs import canonical, xla_cache
from parmod.graphs.direct_call import HOST, call_options
from parmod.graphs.sharding import exchanges
from parmod.graphs.sharding.program import SHARD_SLOT, Array, Branching, Exchange, Program, Stage, Step
from parmod.system import devices
from parmod.system.collectives import Collective
from parmod.system.tf_internals import EagerTensor, FunctionDef, eager_context, quick_execute

Slots = dict[int, Any]  # a tensor, or a list with one for each of this learner's shards


class Executor:
    def __init__(self, shards: int, collective: Collective) -> None:
        self.shards, self.collective = shards, collective
        self._count = shards // collective.size
        self._options = call_options()
        self._names: dict[str, bytes] = {}  # under which each stage that has run is registered

    def run(
        self, program: Program, arguments: Mapping[int, np.ndarray], captured: Sequence[tf.Tensor], device: str
    ) -> list[tf.Tensor]:
        """One step. The first learner has all `arguments`, and the others those that are not scattered."""
        first = self.collective.rank * self._count
        slots: Slots = {SHARD_SLOT: [_tensor(np.int32(shard)) for shard in range(first, first + self._count)]}
        slots |= zip(program.captured, captured, strict=True)
        slots |= {slot: _tensor(arguments[place].copy()) for place, slot in program.whole_inputs.items()}
        for place, spec in program.split_inputs.items():
            slots[spec.slot] = self._own_parts(arguments.get(place), spec, is_scattered=program.is_scattered(place))
        with devices.on(device):
            self._run_steps(program.steps, slots)
        return [slots[slot] for slot in program.outputs]

    def _own_parts(self, whole: Any, spec: Array, *, is_scattered: bool) -> list[tf.Tensor]:
        """Copies, since a tensor shares its array's memory and may end up in a variable."""
        if is_scattered and self.collective.size > 1:
            rows = self.collective.scatter(whole, self._count * spec.nbytes).view(spec.dtype)
        else:
            rows = np.reshape(whole, (self.collective.size, -1))[self.collective.rank].copy()
        return [_tensor(rows.reshape(self._count, *spec.shape)[shard]) for shard in range(self._count)]

    def _run_steps(self, steps: list[Step], slots: Slots) -> None:
        for step in steps:
            if isinstance(step, Branching):
                self._run_steps(step.if_true if slots[step.condition].numpy() else step.if_false, slots)
                continue
            slots |= self._run_stage(step, slots) if isinstance(step, Stage) else self._exchange(step, slots)
            for slot in step.spent:  # a variable whose value is still held would be copied at its update
                del slots[slot]

    def _run_stage(self, stage: Stage, slots: Slots) -> Slots:
        inputs = [slots[slot] for slot in stage.inputs]
        if not stage.is_per_shard:
            return dict(zip(stage.outputs, self._call(stage, inputs), strict=True))
        results: Slots = {slot: [] for slot in stage.outputs}
        for shard in range(self._count):
            outputs = self._call(stage, [given[shard] if type(given) is list else given for given in inputs])
            for slot, output in zip(stage.outputs, outputs, strict=True):
                if slot in stage.terms:
                    exchanges.add_term(results[slot], output._numpy(), shard, self._count)
                else:
                    results[slot].append(output)
        return results

    def _in_blocks(self, terms: list) -> exchanges.Arrays:
        """Terms that a later stage reads too have been kept apart."""
        if not isinstance(terms[0], tf.Tensor):
            return terms
        blocks: exchanges.Arrays = []
        for shard, term in enumerate(terms):
            exchanges.add_term(blocks, term._numpy(), shard, self._count)
        return blocks

    def _exchange(self, exchange: Exchange, slots: Slots) -> Slots:
        results: Slots = {}
        for dtype in dict.fromkeys(spec.dtype for spec, _ in exchange.sums):
            specs, places = zip(*[entry for entry in exchange.sums if entry[0].dtype == dtype], strict=True)
            sums = exchanges.summed([self._in_blocks(slots[spec.slot]) for spec in specs], specs, self.collective)
            results |= zip(places, map(_tensor, sums), strict=True)
        if exchange.joins:
            specs = tuple(spec for spec, _, _ in exchange.joins)
            own = [[slots[spec.slot][shard]._numpy() for spec in specs] for shard in range(self._count)]
            shards = exchanges.gathered(own, specs, self.collective)
            for (_, whole, layout), *parts in zip(exchange.joins, *shards, strict=True):
                results[whole.slot] = _tensor(layout.joined(parts, whole.shape))
        return results

    def _call(self, stage: Stage, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        if name := self._names.get(stage.name):
            return quick_execute(name, len(stage.outputs), inputs, self._options, eager_context()) or []
        self._register(stage, stage.name)
        if not stage.is_jit:
            return self._call(stage, inputs)
        try:
            with xla_cache.first_call(stage.name):
                return self._call(stage, inputs)
        except xla_cache.UnusableEntryError:  # TensorFlow remembers the failure, so the function needs another name
            self._register(stage, f"{stage.name}_again")
            return self._call(stage, inputs)

    def _register(self, stage: Stage, name: str) -> None:
        *callees, function = map(FunctionDef.FromString, stage.definitions)
        function.signature.name, self._names[stage.name] = name, name.encode()
        canonical.add_definitions([*callees, function])


def _tensor(array: Any) -> tf.Tensor:
    return EagerTensor(array, HOST)

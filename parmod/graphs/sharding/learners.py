"""A module lives in its first learner, the chief. The others are assistants, which only run its sharded updates.

Every learner applies the summed gradient to its own copy of the variables, so weights travel only where something else
has changed them. Buffers, statistics and RNGs exist once.
"""

import itertools
import pickle
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from parmod.graphs.direct_call import output_packer
from parmod.graphs.sharding.captures import SharedValues, captures_of
from parmod.graphs.sharding.execution import Executor
from parmod.graphs.sharding.program import Program
from parmod.system import devices
from parmod.system.collectives import Collective
from parmod.utils.errors import ParmodError
from parmod.utils.nest import Nest, stack

Arguments = dict[int, np.ndarray]  # of one step, by their place


class _Order(NamedTuple):
    """What the assistants are told of a call. Variables and captured constants go by their keys."""

    number: int
    program: Program | None  # at its first call
    keys: dict[int, list[int]]  # of each program that is still in use
    new_values: dict[int, tuple[np.ndarray, bool]]  # and whether it is a variable's
    steps: list[Arguments]  # without those that are scattered
    is_op_deterministic: bool


class ShardedCall:
    """Runs a traced function on arrays, of which the first `looped` have a leading axis of steps."""

    def __init__(self, chief: "Chief", concrete: Any, program: Program, looped: int) -> None:
        self.program, self.captures = program, captures_of(concrete)
        self.number: int | None = None  # once the assistants have its program
        self._chief, self._looped, self._pack = chief, looped, output_packer(concrete)

    def __call__(self, arrays: list[np.ndarray]) -> Nest:
        looped, others = arrays[: self._looped], arrays[self._looped :]
        count = len(looped[0]) if looped else 1
        steps = [dict(enumerate([array[step, ...] for array in looped] + others)) for step in range(count)]
        results = list(map(self._pack, self._chief.run(self, steps)))
        return stack(results) if looped and results[0] is not None else results[0]


class Chief:
    def __init__(self, shards: int) -> None:
        self.shards = shards
        self._executor, self._shared = Executor(shards, Collective()), SharedValues()
        self._calls, self._numbers = weakref.WeakSet[ShardedCall](), itertools.count()
        self._is_in_a_call = False

    def connect(self, collective: Collective) -> None:
        self._executor = Executor(self.shards, collective)

    @property
    def seconds_waited(self) -> float:
        return self._executor.collective.seconds

    def run(self, call: ShardedCall, steps: list[Arguments]) -> list[list[tf.Tensor]]:
        """Returns the outputs of each step."""
        if has_assistants := self._executor.collective.size > 1:
            self._send_order(call, steps)
        captured = [capture.tensor for capture in call.captures]
        outputs = [self._executor.run(call.program, step, captured, call.program.device) for step in steps]
        if has_assistants:
            self._shared.note(call.captures)
            self._is_in_a_call = False
        return outputs

    def _send_order(self, call: ShardedCall, steps: list[Arguments]) -> None:
        if self._is_in_a_call:
            raise ParmodError("A sharded update failed and the error was caught, so the learners are out of step.")
        self._is_in_a_call, program, is_new = True, call.program, call.number is None
        if call.number is None:
            call.number = next(self._numbers)
            self._calls.add(call)
        keys: Any = {one.number: [capture.key for capture in one.captures] for one in self._calls}
        self._shared.keep_only(set().union(*keys.values()))
        sent = [place for place in (*program.whole_inputs, *program.split_inputs) if not program.is_scattered(place)]
        order = _Order(
            call.number,
            program if is_new else None,
            keys,
            self._shared.take_changes(call.captures),
            [{place: step[place] for place in sent} for step in steps],
            devices.is_op_deterministic(),
        )
        self._executor.collective.broadcast(pickle.dumps(order, 5))


class Assistant:
    """`device_for` has this learner's device for each of the chief's."""

    def __init__(self, shards: int, collective: Collective, device_for: Mapping[str, str]) -> None:
        self._executor, self._device_for = Executor(shards, collective), device_for
        self._programs: dict[int, Program] = {}
        self._copies: dict[int, Any] = {}  # of variables and constants

    def run_next_call(self) -> None:
        order: _Order = pickle.loads(self._executor.collective.broadcast(b""))
        program = order.program or self._programs[order.number]
        self._programs = {number: self._programs.get(number, program) for number in order.keys}
        self._copies = {key: self._copies.get(key) for keys in order.keys.values() for key in keys}
        device = self._device_for[program.device]
        devices.set_op_determinism(order.is_op_deterministic)
        with devices.on(device):
            while order.new_values:
                key, (value, is_variable) = order.new_values.popitem()
                self._copies[key] = tf.Variable(value) if is_variable else tf.constant(value)
        captured = [getattr(self._copies[key], "handle", self._copies[key]) for key in order.keys[order.number]]
        for arguments in order.steps:
            self._executor.run(program, arguments, captured, device)

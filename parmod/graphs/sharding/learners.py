"""A module lives in its first learner, the chief. The others are assistants, which only run its sharded updates.

Every learner applies the summed gradient to its own copy of the variables, so weights travel only where something else
has changed them. Buffers, statistics and RNGs exist once.
"""

import logging
import pickle
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from parmod.graphs import direct_call, tracing
from parmod.graphs.sharding.captures import Capture, SharedValues, captures_of
from parmod.graphs.sharding.execution import Executor
from parmod.graphs.sharding.program import Program
from parmod.graphs.sharding.stages import ProgramBuilder
from parmod.system import devices
from parmod.system.collectives import Collective
from parmod.utils.errors import ParmodError, UsageError
from parmod.utils.nest import Nest, stack

logger = logging.getLogger(__name__)
_OF_A_GRADIENT = re.compile(r"(^|/)gradient(_tape|s)(_\d+)?/")
_OPT_OUT = "To leave that method whole, give it pm.compiled(sharded=False)."


class _Order(NamedTuple):
    """What the assistants are told of a call. Variables and captured constants go by their keys."""

    number: int
    program: Program | None  # at its first call
    keys: list[int]
    new_values: dict[int, tuple[np.ndarray, bool]]  # and whether it is a variable's
    steps: list[dict[int, np.ndarray]]  # the arguments of each that are not scattered
    is_op_deterministic: bool


class Chief:
    def __init__(self, shards: int) -> None:
        self._executor = Executor(shards, Collective())
        self._programs: dict[int, Program] = {}  # those that the assistants have
        self._shared = SharedValues()
        self._is_in_a_call = False

    def connect(self, collective: Collective) -> None:
        self._executor = Executor(self._executor.shards, collective)

    @property
    def seconds_waited(self) -> float:
        return self._executor.collective.seconds

    def sharded(self, concrete: Any, label: str, looped: int, *, jit: bool, rounds: bool) -> Callable[[list], Nest]:
        """A call on arrays, of which the first `looped` have a leading axis of steps."""
        shards, is_update = self._executor.shards, steps_an_optimizer(concrete)
        arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
        captured = captures_of(concrete)
        _require_portable(concrete, captured, label)
        if is_update:
            _require_minibatch(arguments, shards, label)
        builder = ProgramBuilder(shards, direct_call.rewrite_for(concrete, jit=jit, rounds=rounds), jit=jit)
        program = builder.build(concrete, _which_to_split(arguments, shards))
        if is_update:
            _report(builder, label)
        return partial(self._call, program, captured, looped, direct_call.output_packer(concrete))

    def _call(self, program: Program, captured: list[Capture], looped: int, pack: Any, arrays: list) -> Nest:
        steps = [
            dict(enumerate([array[step, ...] for array in arrays[:looped]] + arrays[looped:]))
            for step in range(len(arrays[0]) if looped else 1)
        ]
        if has_assistants := self._executor.collective.size > 1:
            self._send_order(program, captured, steps)
        tensors = [capture.tensor for capture in captured]
        results = [pack(self._executor.run(program, step, tensors, program.device)) for step in steps]
        if has_assistants:
            self._shared.note(captured)
            self._is_in_a_call = False
        return stack(results) if looped and results[0] is not None else results[0]

    def _send_order(self, program: Program, captured: list[Capture], steps: list[dict[int, np.ndarray]]) -> None:
        if self._is_in_a_call:
            raise ParmodError("A sharded update failed and the error was caught, so the learners are out of step.")
        self._is_in_a_call = True
        new_values = self._shared.take_changes(captured)
        is_new, self._programs[id(program)] = id(program) not in self._programs, program
        sent = [place for place in (*program.whole_inputs, *program.split_inputs) if not program.is_scattered(place)]
        whole = [{place: step[place] for place in sent} for step in steps]
        keys = [capture.key for capture in captured]
        order = _Order(id(program), program if is_new else None, keys, new_values, whole, devices.is_op_deterministic())
        self._executor.collective.broadcast(pickle.dumps(order, 5))


def assist(shards: int, collective: Collective, device_for: Mapping[str, str]) -> None:
    """Runs the chief's updates until the link to it breaks. `device_for` has this learner's for each of the chief's."""
    executor, programs, shared = Executor(shards, collective), dict[int, Program](), dict[int, Any]()
    while True:
        order: _Order = pickle.loads(collective.broadcast(b""))
        program = programs[order.number] = order.program or programs[order.number]
        device = device_for[program.device]
        devices.set_op_determinism(order.is_op_deterministic)
        with devices.on(device):
            while order.new_values:
                key, (value, is_variable) = order.new_values.popitem()
                shared[key] = tf.Variable(value) if is_variable else tf.constant(value)
        captured = [getattr(shared[key], "handle", shared[key]) for key in order.keys]
        for arguments in order.steps:
            executor.run(program, arguments, captured, device)
        del captured


def steps_an_optimizer(concrete: Any) -> bool:
    nodes = list(tracing.nodes(concrete))
    has_gradient = any(_OF_A_GRADIENT.search(node.name) for node in nodes)
    return has_gradient and any(node.op.startswith(("Assign", "ResourceApply", "ResourceScatter")) for node in nodes)


def _which_to_split(arguments: Sequence[tf.Tensor], shards: int) -> list[bool]:
    """Columns such as rewards stay whole, so that their moments need no exchange. That changes only the speed."""
    fits = [
        bool(tensor.shape.rank and tensor.shape.num_elements()) and tensor.shape[0] % shards == 0
        for tensor in arguments
    ]
    fits = [
        fit and (tensor.dtype.is_numeric or tensor.dtype.is_bool) for fit, tensor in zip(fits, arguments, strict=True)
    ]
    is_column = [tensor.shape.rank == 1 and not tensor.dtype.is_integer for tensor in arguments]
    chosen = [fit and not column for fit, column in zip(fits, is_column, strict=True)]
    return chosen if any(chosen) else fits


def _require_minibatch(arguments: Sequence[tf.Tensor], shards: int, label: str) -> None:
    lengths = Counter(tensor.shape[0] for tensor in arguments if tensor.shape.rank)
    if not lengths:
        raise UsageError(f"{label} cannot be sharded: no minibatch is among its arguments. {_OPT_OUT}")
    if (rows := max(lengths, key=lambda length: (lengths[length], length))) % shards:
        raise UsageError(
            f"{label} gets minibatches of {rows} rows, which shards={shards} does not divide. Change either, as with "
            "batch_size."
        )


def _require_portable(concrete: Any, captured: list[Capture], label: str) -> None:
    if any("PyFunc" in op for op in tracing.operations(concrete)):
        raise UsageError(f"{label} cannot be sharded: it calls Python, which other learners lack. {_OPT_OUT}")
    if not all(capture.is_portable for capture in captured):
        raise UsageError(
            f"{label} cannot be sharded: it uses a lookup table or text, and only numbers can be copied to other "
            f"learners. {_OPT_OUT}"
        )


def _report(builder: ProgramBuilder, label: str) -> None:
    sums = [array for exchange in builder.exchanges for array, _ in exchange.sums]
    joins = [array for exchange in builder.exchanges for _, array, _ in exchange.joins]
    unsplit = ", ".join(sorted(builder.unsplit_ops))
    if not any(array.shape for array in sums):
        cause = f"its rows meet in the op {unsplit}" if unsplit else "none of its arguments leads to them"
        raise UsageError(
            f"{label} cannot be sharded: its gradients are no sums over the rows of a minibatch, because {cause}. It "
            f"must take one minibatch with its rows first, or several with loop=True. {_OPT_OUT}"
        )
    size = sum(array.nbytes for array in (*sums, *joins))
    count, rest = len(builder.exchanges), f" Every learner runs {unsplit} on the whole minibatch." * bool(unsplit)
    logger.info("A step of %s has %d exchange%s, of %.3g MB.%s", label, count, "s" * (count > 1), size / 1e6, rest)

"""Tells an update from other traced functions, and makes its program or says why there is none."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from parmod.graphs import direct_call, tracing
from parmod.graphs.sharding.captures import captures_of
from parmod.graphs.sharding.program import Program
from parmod.graphs.sharding.stages import CannotCrossXlaError, ProgramBuilder
from parmod.utils.errors import UsageError

logger = logging.getLogger(__name__)
_OF_A_GRADIENT = re.compile(r"(^|/)gradient(_tape|s)(_\d+)?/")
_OPT_OUT = "To leave that method whole, give it pm.compiled(sharded=False)."


def steps_an_optimizer(concrete: Any) -> bool:
    nodes = list(tracing.nodes(concrete))
    has_gradient = any(_OF_A_GRADIENT.search(node.name) for node in nodes)
    return has_gradient and any(node.op.startswith(("Assign", "ResourceApply", "ResourceScatter")) for node in nodes)


def program_for(concrete: Any, label: str, shards: int, *, jit: bool, follows_precision: bool) -> Program:
    arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    _require_portable(concrete, label)
    if is_update := steps_an_optimizer(concrete):
        _require_minibatch(arguments, shards, label)
    builder = ProgramBuilder(shards, direct_call.rewrite_for(concrete, jit=jit, rounds=follows_precision), jit=jit)
    try:
        program = builder.build(concrete, _which_to_split(arguments, shards))
    except CannotCrossXlaError:  # all stages leave it, since XLA draws other numbers from the same seed
        logger.info("%s runs without XLA: a loop's gradient or a tensor of varying size spans an exchange.", label)
        return program_for(concrete, label, shards, jit=False, follows_precision=follows_precision)
    if is_update:
        _report(builder, label)
    return program


def _which_to_split(arguments: Sequence[tf.Tensor], shards: int) -> list[bool]:
    """Columns such as rewards stay whole, so that their moments need no exchange. That changes only the speed."""

    def can_split(tensor: tf.Tensor) -> bool:
        has_numbers = (tensor.dtype.is_numeric or tensor.dtype.is_bool) and tensor.shape.num_elements() > 0
        return has_numbers and tensor.shape.rank > 0 and tensor.shape[0] % shards == 0

    chosen = [can_split(tensor) and (tensor.shape.rank > 1 or tensor.dtype.is_integer) for tensor in arguments]
    return chosen if any(chosen) else list(map(can_split, arguments))


def _require_minibatch(arguments: Sequence[tf.Tensor], shards: int, label: str) -> None:
    """Its rows are the first axis of most arrays, or of the largest."""
    shapes = [tensor.shape for tensor in arguments if tensor.shape.rank]
    if not shapes:
        raise UsageError(f"{label} cannot be sharded: no minibatch is among its arguments. {_OPT_OUT}")
    [(rows, _)] = Counter(shape[0] for shape in shapes).most_common(1)
    if rows % shards and max(shapes, key=tf.TensorShape.num_elements)[0] % shards:
        raise UsageError(
            f"{label} gets minibatches of {rows} rows, which shards={shards} does not divide. Change either, and start "
            "anew in another folder or with overwrite."
        )


def _require_portable(concrete: Any, label: str) -> None:
    if any("PyFunc" in op for op in tracing.operations(concrete)):
        raise UsageError(f"{label} cannot be sharded: it calls Python, which other learners lack. {_OPT_OUT}")
    if not all(capture.is_portable for capture in captures_of(concrete)):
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
    count, size = len(builder.exchanges), sum(array.nbytes for array in (*sums, *joins))
    rest = f" Every learner runs {unsplit}, and what follows from it, on all rows." if unsplit else ""
    logger.info("A step of %s sends %s bytes, in %d exchange%s.%s", label, f"{size:,}", count, "s" * (count > 1), rest)

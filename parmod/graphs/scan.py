"""A loop within a trace, whose body is traced once."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from parmod.graphs import tracing
from parmod.utils.nest import Nest, map_nest


def scan(advance: Callable[..., tuple[Nest, Nest]], start: Nest, *inputs: Nest) -> tuple[Nest, Nest]:
    """`advance(now, *rows)` gives what follows `now` and a step's results. Returns the end, and those stacked.

    The `inputs` have a leading axis of steps, or are None. Unlike `tf.scan`, it need not be told the results' shapes.
    """
    [length] = {column.shape[0] for column in tf.nest.flatten(inputs) if column is not None}

    def rows_at(index: Any) -> tuple:
        return map_nest(lambda column: None if column is None else tf.gather(column, index), inputs)

    specs = map_nest(lambda value: None if value is None else tf.TensorSpec.from_tensor(value), (start, *rows_at(0)))
    step = tracing.trace(advance, specs)
    results = step.structured_outputs[1]

    def body(index: tf.Tensor, now: Nest, columns: list[tf.TensorArray]) -> tuple:
        after, values = step(now, *rows_at(index))
        pairs = zip(columns, tf.nest.flatten(values), strict=True)
        return index + 1, after, [column.write(index, value) for column, value in pairs]

    empty = [tf.TensorArray(value.dtype, length, element_shape=value.shape) for value in tf.nest.flatten(results)]
    _, end, columns = tf.while_loop(lambda index, *_: index < length, body, (0, start, empty), parallel_iterations=1)
    return end, tf.nest.pack_sequence_as(results, [column.stack() for column in columns])

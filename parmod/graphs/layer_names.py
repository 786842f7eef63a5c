"""Gives Keras layers the same automatic names whatever the process has built before.

Outside XLA, TensorFlow orders the terms of a sum of gradients by their nodes' names. Those hold the layers' names, in
which `dense_10` comes before `dense_9`, so a resumed job could round otherwise than the unbroken one.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from parmod.system.tf_internals import keras_state

_COUNTERS = "object_name_uids"
BUILDING, TRACING = 10_000, 50_000  # numbers of one width, apart from those of layers that were made elsewhere


class _Counters(defaultdict):
    def __contains__(self, name: object) -> bool:
        return True  # or Keras would give the first layer of each class no number


@contextmanager
def numbered_from(first: int) -> Iterator[None]:
    outer = keras_state.get_global_attribute(_COUNTERS)
    keras_state.set_global_attribute(_COUNTERS, _Counters(lambda: first))
    try:
        yield
    finally:
        keras_state.set_global_attribute(_COUNTERS, outer)

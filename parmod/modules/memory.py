"""A memory between an encoder and a head, and the pasts that it reads.

Observations come marked with their past: a carry when acting, and the sequence that they lie in when learning. So a
network is called on observations alone, and an agent's losses are the same with a memory as without.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from parmod.modules.cells import Cell, state_size
from parmod.modules.training import encode, for_inference
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, map_nest

Encode = Callable[[Nest], tf.Tensor]
_PAST = "_past"


class Memory(Cell):
    """Its state lies in the carry from `offset` on."""

    transient = (*Cell.transient, "offset", "width")

    def __init__(self, kind: str, inputs: int, size: int, offset: int) -> None:
        super().__init__(kind, inputs, size)
        self.offset, self.width = offset, state_size(kind, size)

    def state_in(self, carry: tf.Tensor) -> tf.Tensor:
        return carry[..., self.offset : self.offset + self.width]

    def recall(self, obs: Nest, features: tf.Tensor, encoder: Encode) -> tf.Tensor:
        """`features` with the memory's output beside them. `encoder` made them, and is for the earlier steps."""
        past = past_of(obs)

        def memory(own: tf.Tensor) -> tf.Tensor:
            past.reached[self.offset] = past.states(self, own, encoder)
            return tf.concat([own, self.output(past.reached[self.offset])], -1)

        return encode(memory, features)  # one result, however many observations it encodes on the way


class Past:
    def __init__(self) -> None:
        self.reached: dict[int, tf.Tensor] = {}  # the latest result of `states`, by the memory's offset

    def states(self, memory: Memory, features: tf.Tensor, encoder: Encode) -> tf.Tensor:
        """The memory's state after each of the observations that have these `features`."""
        raise NotImplementedError

    def all_reached(self) -> list[tf.Tensor]:
        return [self.reached[offset] for offset in sorted(self.reached)]


def past_of(obs: Nest) -> Past:
    past, *others = (getattr(leaf, _PAST, None) for leaf in leaves(obs))
    if past is None or any(other is not past for other in others):
        raise UsageError(
            "With the setting memory, a network needs the past of its observations, and these have none. Act through "
            "the built-in act() or greedy_step(), keep the built-in update, and in extra_loss pass batch['obs'] or "
            "batch['next_obs'] as they are."
        )
    return past


def with_past(obs: Nest, past: Past) -> Nest:
    marked = map_nest(tf.identity, obs)
    for leaf in leaves(marked):
        setattr(leaf, _PAST, past)
    return marked


def _beside(features: tf.Tensor, previous: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([features, *previous], -1) if previous else features


class Step(Past):
    """Each row is one step on from a known state. `previous` holds the inputs that come from the step before."""

    def __init__(self, previous: list[tf.Tensor], state_of: Callable[[Memory, Encode], tf.Tensor]) -> None:
        super().__init__()
        self._previous, self._state_of = previous, state_of

    def states(self, memory: Memory, features: tf.Tensor, encoder: Encode) -> tf.Tensor:
        return memory.step(_beside(features, self._previous), self._state_of(memory, encoder))


class Sequences(Past):
    """The rows of `obs` are `[time * sequences]`. `previous` and `run` also cover the steps before and after them.

    `run` has `restart`, and the `carry` either of each step or of the first alone. Its `obs` are those outside the
    rows: the `burn_in` steps that only warm the state, and then those that n-step returns reach into.
    """

    def __init__(self, obs: Nest, previous: list[tf.Tensor], run: Mapping[str, Any], burn_in: int) -> None:
        super().__init__()
        self._obs, self._previous, self._run, self._burn_in = obs, previous, run, burn_in
        self._steps, self._count = run["restart"].shape
        self._end = burn_in + leaves(obs)[0].shape[0] // self._count

    def states(self, memory: Memory, features: tf.Tensor, encoder: Encode) -> tf.Tensor:
        state = memory.state_in(self._run["carry"][0])
        if self._burn_in:
            warming = self._encoded(encoder, slice(0, self._burn_in))
            state = tf.stop_gradient(self._unrolled(memory, warming, state, slice(0, self._burn_in))[-1])
        steps = slice(self._burn_in, self._burn_in + features.shape[0] // self._count)
        return tf.reshape(self._unrolled(memory, features, state, steps), (-1, memory.width))

    def states_after_last(self, memory: Memory, encoder: Encode) -> tf.Tensor:
        """For each row, the state that meets its `next_obs`."""
        features = encoder(self._obs)
        if self._end == self._steps:
            return self.states(memory, features, encoder)
        features = tf.concat([features, self._encoded(encoder, slice(self._burn_in, None))], 0)
        return tf.gather(self.states(memory, features, encoder), self._run["last"])

    def _encoded(self, encoder: Encode, steps: slice) -> tf.Tensor:
        rows = map_nest(lambda own: tf.reshape(own[steps], (-1, *own.shape[2:])), self._run["obs"])
        return for_inference(encoder, rows)

    def _unrolled(self, memory: Memory, features: tf.Tensor, state: tf.Tensor, steps: slice) -> tf.Tensor:
        previous = [own[steps.start * self._count : steps.stop * self._count] for own in self._previous]
        carry = self._run["carry"]
        starts = memory.state_in(carry[steps]) if carry.shape[0] == self._steps else None
        return memory.unroll(_beside(features, previous), state, self._run["restart"][steps], starts)

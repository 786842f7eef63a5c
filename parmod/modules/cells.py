"""A GRU and an LSTM, which take one step for acting and run over sequences for learning.

Their gradients through time are written out. TensorFlow's own would add to the kernel's gradient at every step of the
loop, where one product after it will do.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from parmod.system.ram import require_memory

Tensors = tuple[tf.Tensor, ...]


class _Gru:
    """Cho et al. (2014), with the reset after the product, so that a step has only one."""

    gates, keeping_gate, parts = 3, 0, 1

    @staticmethod
    def step(from_inputs: tf.Tensor, from_output: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        """The next state, and what `step_back` needs."""
        sizes = [2 * state.shape[-1], state.shape[-1]]
        (gate_inputs, new_inputs), (gate_output, recalled) = (
            tf.split(own, sizes, -1) for own in (from_inputs, from_output)
        )
        keep, reset = tf.split(tf.sigmoid(gate_inputs + gate_output), 2, -1)
        new = tf.tanh(new_inputs + reset * recalled)
        return new + keep * (state - new), (keep, reset, new, recalled)

    @staticmethod
    def step_back(upstream: tf.Tensor, state: tf.Tensor, saved: Tensors) -> Tensors:
        """The gradients of `step`'s arguments."""
        keep, reset, new, recalled = saved
        of_new = upstream * (1 - keep) * (1 - new * new)
        of_gates = [upstream * (state - new) * keep * (1 - keep), of_new * recalled * reset * (1 - reset)]
        return tf.concat([*of_gates, of_new], -1), tf.concat([*of_gates, of_new * reset], -1), upstream * keep


class _Lstm:
    """Its state is the output and then the cell."""

    gates, keeping_gate, parts = 4, 1, 2

    @staticmethod
    def step(from_inputs: tf.Tensor, from_output: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        admit, keep, new, show = tf.split(from_inputs + from_output, 4, -1)
        admit, keep, new, show = tf.sigmoid(admit), tf.sigmoid(keep), tf.tanh(new), tf.sigmoid(show)
        cell = keep * tf.split(state, 2, -1)[1] + admit * new
        squashed = tf.tanh(cell)
        return tf.concat([show * squashed, cell], -1), (admit, keep, new, show, squashed)

    @staticmethod
    def step_back(upstream: tf.Tensor, state: tf.Tensor, saved: Tensors) -> Tensors:
        (admit, keep, new, show, squashed), (of_output, of_cell) = saved, tf.split(upstream, 2, -1)
        of_cell += of_output * show * (1 - squashed * squashed)
        of_admit, of_new = of_cell * new * admit * (1 - admit), of_cell * admit * (1 - new * new)
        of_keep = of_cell * tf.split(state, 2, -1)[1] * keep * (1 - keep)
        of_gates = tf.concat([of_admit, of_keep, of_new, of_output * squashed * show * (1 - show)], -1)
        return of_gates, of_gates, tf.concat([tf.zeros_like(of_cell), of_cell * keep], -1)


_KINDS: dict[str, Any] = {"gru": _Gru, "lstm": _Lstm}


def state_size(kind: str, size: int) -> int:
    return _KINDS[kind].parts * size


class Cell(tf.Module):
    """Its output is the first `size` numbers of its state."""

    transient: ClassVar[tuple[str, ...]] = ("size", "_kind")

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self._kind, count = size, _KINDS[kind], _KINDS[kind].gates
        require_memory(16 * count * size * (inputs + size), f"Training a memory of {size:,}", "Lower memory_size.")
        bias = np.zeros((count, size), np.float32)
        bias[self._kind.keeping_gate] = 1  # so that it starts out keeping most of its state
        rotations = [np.linalg.qr(np.random.standard_normal((size, size)))[0] for _ in range(count)]
        self.kernel = tf.Variable(np.float32(np.random.uniform(-1, 1, (inputs, count * size)) * (3 / inputs) ** 0.5))
        self.recurrent_kernel = tf.Variable(np.concatenate(rotations, 1, dtype=np.float32))
        self.bias = tf.Variable(bias.ravel())

    def output(self, state: tf.Tensor) -> tf.Tensor:
        return state if state.shape[-1] == self.size else tf.split(state, 2, -1)[0]

    def step(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        from_inputs = tf.matmul(inputs, self.kernel) + self.bias
        return self._kind.step(from_inputs, tf.matmul(self.output(state), self.recurrent_kernel), state)[0]

    def unroll(self, inputs: tf.Tensor, state: tf.Tensor, restart: tf.Tensor, starts: Any = None) -> tf.Tensor:
        """The states after each step, from `inputs` that are `[time * runs, ...]`, as `[time, runs, ...]`.

        Where `restart` is True, a step begins from `starts`, or else from zeros. No gradient reaches those or `state`.
        """
        from_inputs = tf.reshape(tf.matmul(inputs, self.kernel) + self.bias, (*restart.shape, -1))
        starts = tf.zeros((restart.shape[0], 1, 1)) if starts is None else starts
        scan = _Scan(self._kind, self.output, state, restart[..., None], starts)
        return tf.custom_gradient(scan.forward)(from_inputs, tf.convert_to_tensor(self.recurrent_kernel))


class _Scan:
    def __init__(self, kind: Any, output: Callable, state: tf.Tensor, restart: tf.Tensor, starts: tf.Tensor) -> None:
        self._kind, self._output, self._state, self._restart, self._starts = kind, output, state, restart, starts

    def forward(self, from_inputs: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def step(last: tuple, given: tuple) -> tuple:
            own, restart, start = given
            state = tf.where(restart, start, last[0])
            return self._kind.step(own, tf.matmul(self._output(state), kernel), state)

        nothing_saved = (tf.zeros((self._state.shape[0], kernel.shape[0])),) * (self._kind.gates + 1)
        states, saved = tf.scan(step, (from_inputs, self._restart, self._starts), (self._state, nothing_saved))
        return states, lambda upstream: self._backward(upstream, states, saved, kernel)

    def _backward(self, upstream: Any, states: tf.Tensor, saved: Tensors, kernel: tf.Tensor) -> Tensors:
        before = tf.where(self._restart, self._starts, tf.concat([self._state[None], states[:-1]], 0))
        transposed, (size, width) = tf.transpose(kernel), kernel.shape

        def step(later: tuple, given: tuple) -> tuple:
            own_upstream, state, own_saved, restart = given
            of_inputs, of_output, of_state = self._kind.step_back(own_upstream + later[0], state, own_saved)
            of_state += tf.pad(tf.matmul(of_output, transposed), [(0, 0), (0, state.shape[-1] - size)])
            return tf.where(restart, 0.0, of_state), of_inputs, of_output

        upstream = tf.reshape(upstream, states.shape)  # a gather's gradient is sparse
        zeros = tf.zeros(states.shape[1:]), *[tf.zeros((states.shape[1], width))] * 2
        _, of_inputs, of_outputs = tf.scan(step, (upstream, before, saved, self._restart), zeros, reverse=True)
        outputs = tf.reshape(self._output(before), (-1, size))
        return of_inputs, tf.matmul(outputs, tf.reshape(of_outputs, (-1, width)), transpose_a=True)

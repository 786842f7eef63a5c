"""A GRU and an LSTM, which take one step for acting and run over sequences for learning."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from parmod.utils.memory import require_memory

Gates = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


def gru_gates(from_inputs: tf.Tensor, from_output: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    """Cho et al. (2014), with the reset after the product, so that a step has only one."""
    size = state.shape[-1]
    (gate_inputs, new_inputs), (gate_output, new_output) = (
        tf.split(own, [2 * size, size], -1) for own in (from_inputs, from_output)
    )
    keep, reset = tf.split(tf.sigmoid(gate_inputs + gate_output), 2, -1)
    new = tf.tanh(new_inputs + reset * new_output)
    return new + keep * (state - new)


def lstm_gates(from_inputs: tf.Tensor, from_output: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    """Its state is the output and then the cell."""
    admit, keep, new, show = tf.split(from_inputs + from_output, 4, -1)
    cell = tf.sigmoid(keep) * tf.split(state, 2, -1)[1] + tf.sigmoid(admit) * tf.tanh(new)
    return tf.concat([tf.sigmoid(show) * tf.tanh(cell), cell], -1)


def state_size(kind: str, size: int) -> int:
    return 2 * size if kind == "lstm" else size


class Cell(tf.Module):
    """Its output is the first `size` numbers of its state."""

    transient: ClassVar[tuple[str, ...]] = ("size", "_gates")

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self._gates, count = (lstm_gates, 4) if kind == "lstm" else (gru_gates, 3)
        require_memory(16 * count * size * (inputs + size), f"Training a memory of {size:,}", "Lower memory_size.")
        bias = np.zeros((count, size), np.float32)
        bias[1 if kind == "lstm" else 0] = 1  # so that it starts out keeping most of its state
        rotations = [np.linalg.qr(np.random.standard_normal((size, size)))[0] for _ in range(count)]
        self.kernel = tf.Variable(np.float32(np.random.uniform(-1, 1, (inputs, count * size)) * (3 / inputs) ** 0.5))
        self.recurrent_kernel = tf.Variable(np.concatenate(rotations, 1, dtype=np.float32))
        self.bias = tf.Variable(bias.ravel())

    def output(self, state: tf.Tensor) -> tf.Tensor:
        return state if state.shape[-1] == self.size else tf.split(state, 2, -1)[0]

    def step(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        from_inputs = tf.matmul(inputs, self.kernel) + self.bias
        return self._gates(from_inputs, tf.matmul(self.output(state), self.recurrent_kernel), state)

    def unroll(self, inputs: tf.Tensor, state: tf.Tensor, restart: tf.Tensor, starts: Any = None) -> tf.Tensor:
        """The states after each step, from `inputs` that are `[time * runs, ...]`, as `[time, runs, ...]`.

        Where `restart` is True, a step begins from `starts`, or else from zeros. No gradient reaches those or `state`.
        """
        from_inputs = tf.reshape(tf.matmul(inputs, self.kernel) + self.bias, (*restart.shape, -1))
        starts = tf.zeros((restart.shape[0], 1, 1)) if starts is None else starts
        scan = _Scan(self._gates, self.output, state, restart[..., None], starts)
        return tf.custom_gradient(scan.forward)(from_inputs, tf.convert_to_tensor(self.recurrent_kernel))


class _Scan:
    """TensorFlow's gradient of a loop would add to the kernel's at every step. Here that is one product at the end."""

    def __init__(self, gates: Gates, output: Callable, state: tf.Tensor, restart: tf.Tensor, starts: tf.Tensor) -> None:
        self._gates, self._output, self._state, self._restart, self._starts = gates, output, state, restart, starts

    def forward(self, from_inputs: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def step(last: tuple, given: tuple) -> tuple:
            own, restart, start = given
            state = tf.where(restart, start, last[0])
            from_output = tf.matmul(self._output(state), kernel)
            return self._gates(own, from_output, state), from_output

        given = from_inputs, self._restart, self._starts
        states, from_outputs = tf.scan(step, given, (self._state, tf.zeros(from_inputs.shape[1:])))
        return states, lambda upstream: self._backward(upstream, from_inputs, from_outputs, states, kernel)

    def _backward(
        self, upstream: Any, from_inputs: tf.Tensor, from_outputs: tf.Tensor, states: tf.Tensor, kernel: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        before = tf.where(self._restart, self._starts, tf.concat([self._state[None], states[:-1]], 0))
        transposed, (size, width) = tf.transpose(kernel), kernel.shape

        def step(later: tuple, given: tuple) -> tuple:
            *arguments, own_upstream, restart = given
            with tf.GradientTape() as tape:
                tape.watch(arguments)
                state = self._gates(*arguments)
            of_inputs, of_output, of_state = tape.gradient(state, arguments, own_upstream + later[0])
            of_state += tf.pad(tf.matmul(of_output, transposed), [(0, 0), (0, state.shape[-1] - size)])
            return tf.where(restart, 0.0, of_state), of_inputs, of_output

        upstream = tf.reshape(upstream, states.shape)  # a gather's gradient is sparse
        given, zeros = (from_inputs, from_outputs, before, upstream, self._restart), tf.zeros(from_inputs.shape[1:])
        _, of_inputs, of_outputs = tf.scan(step, given, (tf.zeros(states.shape[1:]), zeros, zeros), reverse=True)
        outputs = tf.reshape(self._output(before), (-1, size))
        return of_inputs, tf.matmul(outputs, tf.reshape(of_outputs, (-1, width)), transpose_a=True)

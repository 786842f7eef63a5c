"""A GRU and an LSTM, which take one step for acting and run over sequences for learning.

Their gradients through time are written out. TensorFlow's own would add to the kernel's gradient at every step of the
loop, where one matmul after it will do. With TensorFlow's, a gradient step of a 64-wide cell takes 1.5 (GRU) and 1.7
(LSTM) times as long for 2 sequences of 128 steps, and 1.15 to 1.2 times for 32 of 16 (CPU time on one thread of an AMD
EPYC).
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from parmod.system.ram import require_memory

Tensors = tuple[tf.Tensor, ...]


class _Gru:
    """Cho et al. (2014), with the reset gate after the recurrent matmul, so that a step has only one."""

    gates, forget_gate, parts = 3, 0, 1  # its update gate plays that role

    @staticmethod
    def step(from_inputs: tf.Tensor, from_output: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        """Returns the next hidden state, and what `step_back` needs."""
        sizes = [2 * state.shape[-1], state.shape[-1]]
        gate_inputs, candidate_inputs = tf.split(from_inputs, sizes, -1)
        gate_output, recurrent = tf.split(from_output, sizes, -1)
        update_gate, reset_gate = tf.split(tf.sigmoid(gate_inputs + gate_output), 2, -1)
        candidate = tf.tanh(candidate_inputs + reset_gate * recurrent)
        return candidate + update_gate * (state - candidate), (update_gate, reset_gate, candidate, recurrent)

    @staticmethod
    def step_back(upstream: tf.Tensor, state: tf.Tensor, saved: Tensors) -> Tensors:
        """Returns the gradients of `step`'s arguments."""
        update_gate, reset_gate, candidate, recurrent = saved
        d_candidate = upstream * (1 - update_gate) * (1 - candidate * candidate)
        d_update = upstream * (state - candidate) * update_gate * (1 - update_gate)
        d_reset = d_candidate * recurrent * reset_gate * (1 - reset_gate)
        d_inputs = tf.concat([d_update, d_reset, d_candidate], -1)
        return d_inputs, tf.concat([d_update, d_reset, d_candidate * reset_gate], -1), upstream * update_gate


class _Lstm:
    """Hochreiter and Schmidhuber (1997). Its hidden state is the output and then the cell."""

    gates, forget_gate, parts = 4, 1, 2

    @staticmethod
    def step(from_inputs: tf.Tensor, from_output: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        gates = tf.split(from_inputs + from_output, 4, -1)
        input_gate, forget_gate = tf.sigmoid(gates[0]), tf.sigmoid(gates[1])
        candidate, output_gate = tf.tanh(gates[2]), tf.sigmoid(gates[3])
        cell = forget_gate * tf.split(state, 2, -1)[1] + input_gate * candidate
        tanh_cell = tf.tanh(cell)
        saved = input_gate, forget_gate, candidate, output_gate, tanh_cell
        return tf.concat([output_gate * tanh_cell, cell], -1), saved

    @staticmethod
    def step_back(upstream: tf.Tensor, state: tf.Tensor, saved: Tensors) -> Tensors:
        input_gate, forget_gate, candidate, output_gate, tanh_cell = saved
        d_output, d_cell = tf.split(upstream, 2, -1)
        d_cell += d_output * output_gate * (1 - tanh_cell * tanh_cell)
        d_input_gate = d_cell * candidate * input_gate * (1 - input_gate)
        d_candidate = d_cell * input_gate * (1 - candidate * candidate)
        d_forget_gate = d_cell * tf.split(state, 2, -1)[1] * forget_gate * (1 - forget_gate)
        d_output_gate = d_output * tanh_cell * output_gate * (1 - output_gate)
        d_gates = tf.concat([d_input_gate, d_forget_gate, d_candidate, d_output_gate], -1)
        return d_gates, d_gates, tf.concat([tf.zeros_like(d_cell), d_cell * forget_gate], -1)


_KINDS: dict[str, Any] = {"gru": _Gru, "lstm": _Lstm}


def state_size(kind: str, size: int) -> int:
    return _KINDS[kind].parts * size


class Cell(tf.Module):
    """A GRU or an LSTM. Its output is the first `size` numbers of its hidden state."""

    transient: ClassVar[tuple[str, ...]] = ("size", "_kind")

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size, self._kind, count = size, _KINDS[kind], _KINDS[kind].gates
        require_memory(16 * count * size * (inputs + size), f"Training a memory of {size:,}", "Lower memory_size.")
        bias = np.zeros((count, size), np.float32)
        bias[self._kind.forget_gate] = 1  # so that it starts out keeping most of its state
        orthogonal = [np.linalg.qr(np.random.standard_normal((size, size)))[0] for _ in range(count)]
        self.kernel = tf.Variable(np.float32(np.random.uniform(-1, 1, (inputs, count * size)) * (3 / inputs) ** 0.5))
        self.recurrent_kernel = tf.Variable(np.concatenate(orthogonal, 1, dtype=np.float32))
        self.bias = tf.Variable(bias.ravel())

    def output(self, state: tf.Tensor) -> tf.Tensor:
        return state if state.shape[-1] == self.size else tf.split(state, 2, -1)[0]

    def step(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        from_inputs = tf.matmul(inputs, self.kernel) + self.bias
        return self._kind.step(from_inputs, tf.matmul(self.output(state), self.recurrent_kernel), state)[0]

    def unroll(self, inputs: tf.Tensor, state: tf.Tensor, restart: tf.Tensor, starts: Any = None) -> tf.Tensor:
        """Returns the hidden state after each step as `[time, sequences, ...]`, for `[time * sequences, ...]` inputs.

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
            inputs, restart, start = given
            state = tf.where(restart, start, last[0])
            return self._kind.step(inputs, tf.matmul(self._output(state), kernel), state)

        nothing_saved = (tf.zeros((self._state.shape[0], kernel.shape[0])),) * (self._kind.gates + 1)
        states, saved = tf.scan(step, (from_inputs, self._restart, self._starts), (self._state, nothing_saved))
        return states, lambda upstream: self._backward(upstream, states, saved, kernel)

    def _backward(self, upstream: Any, states: tf.Tensor, saved: Tensors, kernel: tf.Tensor) -> Tensors:
        before = tf.where(self._restart, self._starts, tf.concat([self._state[None], states[:-1]], 0))
        transposed, (size, width) = tf.transpose(kernel), kernel.shape

        def step(later: tuple, given: tuple) -> tuple:
            step_upstream, state, step_saved, restart = given
            d_inputs, d_output, d_state = self._kind.step_back(step_upstream + later[0], state, step_saved)
            d_state += tf.pad(tf.matmul(d_output, transposed), [(0, 0), (0, state.shape[-1] - size)])
            return tf.where(restart, 0.0, d_state), d_inputs, d_output

        upstream = tf.reshape(upstream, states.shape)  # a gather's gradient is sparse
        zeros = tf.zeros(states.shape[1:]), *[tf.zeros((states.shape[1], width))] * 2
        _, d_inputs, d_outputs = tf.scan(step, (upstream, before, saved, self._restart), zeros, reverse=True)
        outputs = tf.reshape(self._output(before), (-1, size))
        return d_inputs, tf.matmul(outputs, tf.reshape(d_outputs, (-1, width)), transpose_a=True)

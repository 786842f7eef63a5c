import keras
import numpy as np
import pytest
import tensorflow as tf

from parmod.modules.cells import Cell, state_size

each_kind = pytest.mark.parametrize("kind", ["gru", "lstm"])


@each_kind
def test_a_step_is_that_of_keras(kind):
    rng, cell = np.random.default_rng(0), Cell(kind, 3, 4)
    cell.bias.assign(rng.normal(size=cell.bias.shape))
    inputs, state = (np.float32(rng.normal(size=(5, size))) for size in (3, state_size(kind, 4)))
    theirs = keras.layers.GRUCell(4) if kind == "gru" else keras.layers.LSTMCell(4)
    theirs.build(inputs.shape)
    theirs.set_weights(
        [cell.kernel, cell.recurrent_kernel, tf.stack([cell.bias, 0 * cell.bias]) if kind == "gru" else cell.bias]
    )
    output, states = theirs(inputs, np.split(state, state.shape[1] // 4, 1))
    np.testing.assert_allclose(cell.step(inputs, state), np.concatenate(states, 1), atol=1e-6)
    np.testing.assert_allclose(cell.output(cell.step(inputs, state)), output, atol=1e-6)


@each_kind
@pytest.mark.parametrize("has_starts", [False, True])
def test_an_unroll_and_its_gradient_are_those_of_single_steps(kind, has_starts):
    rng, cell, width = np.random.default_rng(1), Cell(kind, 3, 4), state_size(kind, 4)
    inputs, opening, starts, weights = (
        tf.constant(rng.normal(size=shape), tf.float32) for shape in [(12, 3), (2, width), (6, 2, width), (6, 2, width)]
    )
    restart = np.array([[0, 1], [0, 0], [1, 0], [0, 0], [0, 1], [0, 1]], bool)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        states, slow = cell.unroll(inputs, opening, tf.constant(restart), starts if has_starts else None), [opening]
        for time in range(6):
            state = tf.where(restart[time, :, None], starts[time] * has_starts, slow[-1])
            slow.append(cell.step(inputs[2 * time : 2 * time + 2], state))
        losses = [tf.reduce_sum(own * weights) for own in (states, tf.stack(slow[1:]))]
    np.testing.assert_allclose(states, slow[1:], atol=1e-6)
    sources = [inputs, cell.kernel, cell.recurrent_kernel, cell.bias]
    for ours, expected in zip(*(tape.gradient(loss, sources) for loss in losses), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)

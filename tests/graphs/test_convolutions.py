"""Which kernels an update with convolutions runs on."""

import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.graphs import compiled
from parmod.utils.arithmetic import Arithmetic


def filter_gradient(images, kernel):
    with tf.GradientTape() as tape:
        tape.watch(kernel)
        total = tf.reduce_sum(tf.nn.conv2d(images, kernel, 2, "VALID"))
    return tape.gradient(total, kernel)


@pytest.mark.parametrize(
    ("rounding", "has_onednn", "large_from", "uses_xla"),
    [
        ({}, True, 3240, False),
        ({}, True, 3241, True),
        ({}, False, 1, True),
        ({"precision": "bfloat16"}, True, 1, True),
    ],
)
def test_only_large_gradients_leave_xla(rounding, has_onednn, large_from, uses_xla, monkeypatch):
    """2 x 3 x 4 x 5 outputs each meet a window of 3 x 3 x 3."""
    monkeypatch.setattr(compiled, "IsMklEnabled", lambda: has_onednn)
    monkeypatch.setattr(compiled, "_LARGE_CONVOLUTIONS", large_from)
    images, update = np.random.default_rng(0).standard_normal((2, 7, 9, 3), "f"), pm.compiled(filter_gradient)
    with Arithmetic(**rounding):
        gradient = update(images, np.ones((3, 3, 3, 5), "f"))
    sums = [[images[:, y : y + 5 : 2, x : x + 7 : 2].sum((0, 1, 2)) for x in range(3)] for y in range(3)]
    np.testing.assert_allclose(gradient, np.repeat(np.array(sums)[..., None], 5, -1), atol=1e-5)
    assert update.graph.function_def.attr["_XlaMustCompile"].b == uses_xla

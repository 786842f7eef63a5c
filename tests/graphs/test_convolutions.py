"""Which kernels convolutions run on."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.graphs import convolutions
from parmod.graphs.direct_call import DirectCall
from parmod.graphs.fast import in_rollout
from parmod.system.machine import has_bfloat16
from parmod.system.tf_internals import eager_context
from parmod.utils.arithmetic import Arithmetic


def leave_onednn_off(monkeypatch):
    for module in ("direct_call", "convolutions"):
        monkeypatch.setattr(f"parmod.graphs.{module}.IsMklEnabled", lambda: False)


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
        ({"precision": "bfloat16"}, True, 1, False),
    ],
)
def test_only_large_gradients_leave_xla(rounding, has_onednn, large_from, uses_xla, monkeypatch):
    """2 x 3 x 4 x 5 outputs each meet a window of 3 x 3 x 3."""
    monkeypatch.setattr(convolutions, "has_onednn", lambda: has_onednn)
    monkeypatch.setattr(convolutions, "_LARGE_PASS", large_from)
    images, update = np.random.default_rng(0).standard_normal((2, 7, 9, 3), "f"), pm.compiled(filter_gradient)
    with Arithmetic(**rounding):
        gradient = update(images, np.ones((3, 3, 3, 5), "f"))
    sums = [[images[:, y : y + 5 : 2, x : x + 7 : 2].sum((0, 1, 2)) for x in range(3)] for y in range(3)]
    np.testing.assert_allclose(gradient, np.repeat(np.array(sums)[..., None], 5, -1), atol=1e-5)
    assert update.graph.function_def.attr["_XlaMustCompile"].b == uses_xla


@pytest.mark.skipif(not convolutions.has_onednn(), reason="needs oneDNN's kernels")
@pytest.mark.parametrize(
    ("options", "channels"),
    [
        ({"strides": 2, "padding": "SAME"}, 4),
        ({"strides": 1, "padding": "VALID", "dilations": 2}, 4),
        ({"strides": 1, "padding": [[0, 0], [1, 2], [0, 1], [0, 0]]}, 4),
        ({"strides": 1, "padding": "VALID"}, 2),
    ],
    ids=["padded", "dilated", "explicit", "grouped"],
)
def test_a_large_layer_has_the_gradients_that_xla_gives(options, channels, monkeypatch):
    def gradients(images, kernel, dense):
        with tf.GradientTape() as tape:
            tape.watch([images, kernel, dense])
            features = tf.nn.conv2d(images, kernel, **options)
            total = tf.reduce_sum(tf.sin(tf.reshape(features, (-1, 6)) @ dense))
        return tape.gradient(total, [images, kernel, dense])

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "f") / 3 for shape in [(2, 7, 9, 4), (3, 3, channels, 6), (6, 5)]]
    expected = pm.compiled(gradients)(*arrays)
    monkeypatch.setattr(convolutions, "_LARGE_PASS", 1)
    for found, twin in zip(pm.compiled(gradients)(*arrays), expected, strict=True):
        np.testing.assert_allclose(found, twin, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not convolutions.has_onednn(), reason="needs oneDNN's kernels")
def test_onednn_is_used_where_tensorflow_leaves_it_off(monkeypatch):
    leave_onednn_off(monkeypatch)
    monkeypatch.setattr(convolutions, "_LARGE_PASS", 1)
    update = pm.compiled(filter_gradient)
    update(np.ones((2, 7, 9, 3), "f"), np.ones((3, 3, 3, 5), "f"))
    [call] = update.traces.values()
    assert "_MklNativeConv2DBackpropFilter" in {n.op for n in eager_context().get_function_def(call._name).node_def}


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.skipif(not convolutions.has_onednn(), reason="needs oneDNN's kernels")
@pytest.mark.parametrize("case", ["as it is", "oneDNN off", "no instructions", "jit=False"])
def test_bfloat16_rounds_large_convolutions_but_not_their_filters_gradient(case, monkeypatch):
    def passes(images, kernel, slope, dense):
        with tf.GradientTape() as tape:
            tape.watch([images, kernel])
            features = tf.nn.conv2d(images, kernel, 3, "VALID")
        return features, *tape.gradient(features, [images, kernel], slope), dense @ dense, dense[:31] @ dense

    monkeypatch.setattr(convolutions, "_LARGE_PASS", 1)
    if case == "oneDNN off":
        leave_onednn_off(monkeypatch)
    if case == "no instructions":
        monkeypatch.setattr(convolutions, "has_bfloat16", lambda: False)
    rng, arithmetic = np.random.default_rng(0), Arithmetic("bfloat16")
    shapes = [(2, 6, 9, 4), (3, 3, 4, 5), (2, 2, 3, 5), (32, 32)]
    # With one exponent, float32 sums the rounded products exactly, in any order.
    arrays = [np.float32(rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)) for shape in shapes]
    with arithmetic:
        found = pm.compiled(passes, jit=case != "jit=False")(*arrays)

    is_rounded = has_bfloat16() and case in ("as it is", "oneDNN off")
    cut = rounded if is_rounded else np.float64
    images, kernel, slope, dense = arrays
    windows = images.reshape(2, 2, 3, 3, 3, 4)  # they do not overlap
    expected = [
        cut(np.einsum("byixjc,ijcf->byxf", cut(windows), cut(kernel))),
        cut(np.einsum("byxf,ijcf->byixjc", cut(slope), cut(kernel))).reshape(images.shape),
        np.einsum("byixjc,byxf->ijcf", windows, slope),
        cut(cut(dense) @ cut(dense)),
        dense[:31] @ dense,
    ]
    for result, twin in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, twin, atol=1e-4)  # bfloat16's own error is a hundred times that
    assert arithmetic.has_used_bfloat16 == is_rounded


@pytest.mark.parametrize(("large_from", "uses_xla"), [(1620, True), (1621, False)])
def test_large_convolutions_act_in_xla_in_rollouts_alone(large_from, uses_xla, monkeypatch):
    """A row's 3 x 4 x 5 outputs each meet a window of 3 x 3 x 3."""
    monkeypatch.setattr(convolutions, "_LARGE_ROW", large_from)
    kernel, images = tf.Variable(np.ones((3, 3, 3, 5), "f")), np.ones((2, 7, 9, 3), "f")
    act, calls, run = pm.fast(lambda images: tf.nn.conv2d(images, kernel, 2, "VALID")), [], DirectCall._run
    assert (act(images) == 27).all()
    monkeypatch.setattr(DirectCall, "_run", lambda *arguments: calls.append(1) or run(*arguments))
    kernel.assign(2 * kernel)
    assert (act(images) == 54).all() and not calls
    with in_rollout():
        assert (act(images) == 54).all() and len(calls) == uses_xla

import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import parmod as pm
from parmod.modules.grid_encoder import GridEncoder
from parmod.utils.errors import UsageError
from parmod.utils.spaces import convert_space


def filtered(planes, kernel, bias):
    """One window at a time, for `[batch, height, width, channels]`."""
    (rows, columns), (height, width) = kernel.shape[:2], planes.shape[1:3]
    windows = itertools.product(range(height - rows + 1), range(width - columns + 1))
    sums = [np.tensordot(planes[:, y : y + rows, x : x + columns], kernel, 3) + bias for y, x in windows]
    return np.maximum(np.concatenate(sums, 1), 0)


@pytest.mark.parametrize(
    ("space", "as_planes", "features"),
    [
        (spaces.Box(0, 1, (6, 5, 4), bool), lambda x: x, 4 * 3 * 2),
        (spaces.Box(-2, 2, (3, 6, 5)), lambda x: x.transpose(0, 2, 3, 1), 4 * 3 * 2),
        (spaces.Box(0, 4, (5, 5, 1), np.uint8), lambda x: x / 4, 3 * 3 * 2),
        (spaces.MultiBinary((2, 7, 2)), lambda x: x, 1 * 5 * 2),
    ],
    ids=["booleans", "channels first", "whole numbers", "narrower than a window"],
)
def test_filters_match_a_loop_over_windows(space, as_planes, features):
    space.seed(0)
    ours = convert_space(space)
    encoder, obs = GridEncoder(ours, filters=2), ours.from_env([space.sample() for _ in range(3)])
    [grid] = encoder.grids.values()
    grid.kernel.assign(np.random.default_rng(0).normal(size=grid.kernel.shape))
    grid.bias.assign([0.5, -0.5])
    expected = filtered(as_planes(obs), grid.kernel.numpy(), grid.bias.numpy())
    assert expected.shape == (3, features) and expected.any()
    np.testing.assert_allclose(encoder(tf.constant(obs)), expected, atol=1e-5)


def test_other_parts_are_flat_or_one_hot_in_the_order_of_the_space():
    space = spaces.Dict({"a": spaces.Discrete(3), "b": spaces.Box(0, 1, (3, 3, 1)), "c": spaces.Box(-9, 9, (2,))})
    encoder = GridEncoder(convert_space(space), filters=1)
    encoder.grids["1"].kernel.assign(np.ones((3, 3, 1, 1)))
    obs = {"c": tf.constant([[-7.0, 8]]), "b": tf.ones((1, 3, 3, 1)), "a": tf.constant([1])}
    assert encoder(obs).numpy().tolist() == [[0, 1, 0, 9, -7, 8]]


def test_it_is_refused_without_a_grid():
    with pytest.raises(pm.UsageError, match="has no filters"):
        GridEncoder(convert_space(spaces.Box(0, 1, (4, 4))))


@pytest.mark.parametrize("filters", [0, 2.5, "many", True, 10**9])
def test_bad_numbers_of_filters_are_refused(filters):
    with pytest.raises(UsageError, match=r"model_kwargs\.filters must be a whole number"):
        GridEncoder(convert_space(spaces.Box(0, 1, (4, 4, 1))), filters)

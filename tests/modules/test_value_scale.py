"""The units in which critics learn, against numbers that are worked out by hand."""

import numpy as np
import pytest

from parmod.modules.value_scale import RewardScale, TargetScale


def transitions(reward, discount):
    return {"reward": np.float32(reward), "discount": np.float32(discount)}


def test_replayed_rewards_become_the_errors_of_one_constant_value():
    # The value v that fits solves 1 + 3 + 2 = (0.5 + 0.5 + 1) v, so it is 3. Its errors are -0.5, 1.5 and -1.
    scale = RewardScale()
    rewards, size = scale(transitions([1, 3, 2], [0.5, 0.5, 0]))["reward"], np.sqrt(3.5 / 3)
    np.testing.assert_allclose(rewards, np.array([-0.5, 1.5, -1]) / size, rtol=1e-6)
    np.testing.assert_allclose(scale.to_env(np.float32([0, 2])), [3, 3 + 2 * size], rtol=1e-6)


def test_a_standard_td_target_is_the_envs_own_also_at_a_termination():
    rng, scale = np.random.default_rng(0), RewardScale()
    batch, next_q = transitions(rng.normal(500, 20, 50), rng.choice([0, 0.9, 0.99], 50)), rng.normal(size=50)
    standard = scale(batch)["reward"] + batch["discount"] * next_q
    expected = batch["reward"] + batch["discount"] * scale.to_env(np.float32(next_q))
    np.testing.assert_allclose(scale.to_env(standard), expected, rtol=1e-5)


def test_a_sparse_reward_is_ten_at_most():
    reward = 7e-5 * (np.arange(10_000) == 5)
    assert np.max(RewardScale()(transitions(reward, np.zeros(10_000)))["reward"]) == pytest.approx(10)


@pytest.mark.parametrize("reward", [0, -1, 123.456])
def test_a_constant_reward_leaves_nothing_to_learn(reward):
    scale = RewardScale()
    batch = transitions([reward, 1.99 * reward], [0.99, 0.99**2])  # returns of one step and of two
    assert np.abs(scale(batch)["reward"]).max() < 1e-4
    assert float(scale.to_env(0.0)) == pytest.approx(100 * reward, rel=1e-4)


def test_undiscounted_steps_that_never_end_are_not_centred():
    np.testing.assert_allclose(RewardScale()(transitions([3, 3], [1, 1]))["reward"], [1, 1])


def test_a_first_rollout_starts_from_the_value_that_fits_it():
    scale = TargetScale()
    scale.start(np.float32([1, 3, 2]), np.array([False, False, True]), 0.5)
    assert scale.to_env(np.float32([-4, 9])).tolist() == [3, 3]
    assert scale(np.float32([10, 30])).tolist() == [-1, 1]
    scale.start(np.float32([0]), np.array([True]), 0.5)
    assert scale.to_env(np.float32([0.5])).tolist() == [25]


def test_the_offset_and_a_rising_scale_follow_quickly_and_a_falling_scale_slowly():
    scale = TargetScale()
    for _ in range(99):
        scale(np.float32([-8, 8]))
    scale(np.float32([0, 0]))
    assert scale.scale.numpy() == pytest.approx(8 - 8 / 100)
    scale(np.float32([200, 200]))
    assert (scale.offset.numpy(), scale.scale.numpy()) == pytest.approx((10, 7.92 + 0.05 * (190 - 7.92)))

"""A mistake in a TensorEnv is named with its method."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import parmod as pm
from parmod.envs.tensor.group import dynamics_for
from tests.support.jobs import small_job
from tests.support.tensor_envs import Homing

NO = np.zeros(3, bool)


def changed(**members):
    return type("Mine", (Homing,), members)


def stepping(state=lambda state, seed: state, reward=lambda state: state[:, 0], info=None):
    return changed(step=lambda _, old, action, seed: (state(old + action, seed), reward(old), NO, info or {}))


def counting(self, state):
    self.calls += 1
    return state


def keeping(self, count, seed):
    self.place = tf.zeros((count, 1))
    return self.place


def assigning(self, state):
    self.total.assign_add(1.0)
    return state


def twice(state, seed):
    return state + tf.random.stateless_normal((3, 1), seed) * tf.random.stateless_uniform((3, 1), seed)


def twice_by_index(state, seed):
    seeds = tf.random.split(seed, 2)
    return state + tf.random.stateless_normal((3, 1), seeds[0]) * tf.random.stateless_uniform((3, 1), seeds[0])


def with_prices(length):
    """It reads a price at each of the hours 0 to 20."""
    return changed(
        reset=lambda _, count, seed: tf.zeros(count, tf.int32),
        observe=lambda _, hour: tf.gather(np.ones((length, 1), "f"), hour),
        step=lambda _, hour, *rest: (hour + 1, hour, hour < 0, {}),
    )


def asserting(state, seed):
    tf.debugging.assert_less(state, -9.0, "overflow")
    return state


MISTAKES = {
    r"Mine.reset has other constants each time": changed(
        reset=lambda _, count, seed: np.random.default_rng().random((count, 1), "f")
    ),
    r"Mine.step gives one seed to two": stepping(twice_by_index),
    r"Mine fails in step 20 of random play: .* = 20 is not in \[0, 20\)": with_prices(20),
    r"Mine fails in step 1 of random play: .*overflow": stepping(asserting),
    r"Mine.reset uses the random op RandomUniform": changed(reset=lambda _, count, seed: tf.random.uniform((count, 1))),
    r"Mine.reset draws from np.random": changed(reset=lambda _, count, seed: np.random.rand(count, 1)),
    r"Mine.reset returned state of the shape \(1,\), not \(3,\)": changed(reset=lambda *_: tf.zeros(1)),
    r"Mine.reset returned None as state": changed(reset=lambda *_: None),
    r"Mine.reset keeps a tensor in self.place": changed(reset=keeping),
    r"Mine must define observe\(state\)": changed(observe=pm.TensorEnv.observe),
    r"Mine.observe changes self.calls": changed(observe=counting, calls=0),
    r"Mine.observe changes a variable": changed(
        observe=assigning, __init__=lambda self: setattr(self, "total", tf.Variable(0.0))
    ),
    r"Mine.observe returned obs of the shape \(3,\), not \(3, 1\)": changed(observe=lambda _, state: state[:, 0]),
    r"Mine.observe returned obs as float32, but Discrete\(4\) holds whole": changed(
        observation_space=Discrete(4), observe=lambda _, state: state[:, 0]
    ),
    r"Mine.observe returned obs as int32, but .* holds uint8": changed(
        observation_space=Box(0, 255, (1,), np.uint8), observe=lambda _, state: tf.cast(state, tf.int32)
    ),
    r"Mine.observe returned one value as obs, but its space has the keys \['x'\]": changed(
        observation_space=Dict(x=Box(0, 1))
    ),
    r"Mine.observe gave an action mask of 1 entries, for 2 choices": changed(
        action_space=Discrete(2), observe=lambda _, state: (state, {"action_mask": state > 0})
    ),
    r"Mine.observe gives one env a result that depends on the other": changed(
        observe=lambda _, state: state - tf.reduce_mean(state)
    ),
    r"Mine.step gives one env a result that depends on the other": stepping(reward=lambda x: x[:, 0] * tf.norm(x)),
    r"Mine.step returned state as float64, where reset returned float32": stepping(lambda x, _: tf.cast(x, tf.float64)),
    r"Mine.step returned state of the shape \(3, 3\), not \(3, 1\)": stepping(lambda x, _: x + x[:, 0]),
    r"Mine.step returned state/x, where reset returned state": stepping(lambda x, _: {"x": x}),
    r"Mine.step returned reward of the shape \(3, 1\), not \(3,\)": stepping(reward=lambda x: x),
    r"Mine.step returned info/cost of the shape \(\), not \(3,\)": stepping(info={"cost": 1.0}),
    r"Mine.step has action_mask in its info": stepping(info={"action_mask": NO}),
    r"Mine.step gives one seed to two random ops": stepping(twice),
    r"Mine.step calls Python": stepping(lambda x, _: tf.numpy_function(np.sin, [x], tf.float32)),
    r"Mine.step must return \(state, reward, terminated, info\)": changed(step=lambda _, x, *rest: (x, x, NO, NO, {})),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_method(message):
    with pytest.raises(pm.UsageError, match=message):
        dynamics_for(MISTAKES[message](), 3)


def test_indices_in_range_pass_and_as_gymnasium_checks_them():
    dynamics_for(with_prices(21)(), 3)
    env = with_prices(1)().as_gymnasium()
    env.reset()
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        env.step([0])


@pytest.mark.parametrize("count", [1, 3])
def test_an_if_on_the_envs_values_gets_advice(count):
    with pytest.raises(Exception, match=r"(?s)Mine.observe was traced.*tf.where"):
        dynamics_for(changed(observe=lambda _, state: state if state > 0 else -state)(), count)


def test_split_seeds_serve_several_random_ops():
    def noisy(state, seed):
        seeds = tf.random.split(seed, 2)
        first, second = seeds[0], seeds[1]
        return state + tf.random.stateless_normal((3, 1), first) - tf.random.stateless_normal((3, 1), second)

    traced = dynamics_for(stepping(noisy)(), 3).traced
    [state], *_ = traced.step([tf.zeros((3, 1))], tf.zeros((3, 1)), tf.constant([1, 2]))
    assert np.all(state != 0)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Homing, {"vector": True}, "Homing is a TensorEnv.*Set vector=false"),
        (changed(max_episode_steps=0), {}, "Mine.max_episode_steps must be a whole number"),
        (changed(action_space=None), {}, "Mine has no action_space"),
        (Homing, {"info_keys": ["cost"]}, "Unknown entry in Homing's step info: 'cost'"),
    ],
)
def test_a_job_refuses(env, settings, message):
    with pytest.raises(pm.UsageError, match=message):
        small_job(env, "ppo", **settings).run("run")


ALLOWED = np.array([[1, 0, 0, 1, 1]] * 3)
MASKED = {"action_space": MultiDiscrete([2, 3]), "step": lambda _, state, *rest: (state, state[:, 0], NO, {})}
IN_OBS = {"observation_space": Dict(x=Box(-5, 5), action_mask=Box(0, 1, (5,)))}


@pytest.mark.parametrize(
    "members",
    [
        {"observe": lambda _, state: (state, {"action_mask": ALLOWED})},
        {"observe": lambda _, state: (state, {"action_mask": (ALLOWED[:, :2], ALLOWED[:, 2:] > 0)})},
        {"action_masks": lambda _, state: ALLOWED},
        IN_OBS | {"observe": lambda _, state: {"x": state, "action_mask": ALLOWED}},
    ],
)
def test_each_way_to_give_a_mask(members):
    traced = dynamics_for(changed(**MASKED | members)(), 3).traced
    assert traced.observe([tf.zeros((3, 1))])["mask"].numpy().tolist() == (ALLOWED > 0).tolist()


def test_a_tuple_that_ends_in_a_dict_is_no_info():
    space = Tuple([Box(-5, 5), Dict(x=Box(-5, 5))])
    traced = dynamics_for(changed(observation_space=space, observe=lambda _, x: (x, {"x": -x}))(), 3).traced
    assert traced.observe([tf.ones((3, 1))])["obs"][1]["x"].numpy().tolist() == [[-1]] * 3

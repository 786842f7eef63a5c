"""TD-MPC2's losses against numbers worked out on paper, its update against a twin in NumPy, and its planner."""

import json
from math import exp, log
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy.special import expit, log_softmax, softmax

import parmod as pm
from parmod.agents import TDMPC2
from parmod.agents.tdmpc2 import losses
from parmod.agents.tdmpc2.model import expectation, two_hot
from parmod.agents.tdmpc2.planner import Planner
from parmod.utils.seeding import seed_globals
from tests.support.envs import AnySpaces

F = np.float32


def assert_close(actual, expected, **tolerance):
    np.testing.assert_allclose(actual, expected, **{"rtol": 1e-4, "atol": 1e-6} | tolerance)


def test_two_hot_splits_a_value_between_its_bins_so_that_the_mean_is_kept():
    """The five bins have the symlogs -10, -5, 0, 5 and 10."""
    near, far = exp(5) - 1, exp(10) - 1
    values = F([0, near / 5, -(near + far) / 2, 1e9])
    expected = [[0, 0, 1, 0, 0], [0, 0, 0.8, 0.2, 0], [0.5, 0.5, 0, 0, 0], [0, 0, 0, 0, 1]]
    assert_close(two_hot(values, 5), expected)
    assert_close(expectation(np.log(F(expected) + 1e-20)), [*values[:3], far])
    lottery = np.mean(two_hot(F([0] * 19 + [100]), 51), 0)
    assert_close(expectation(np.log(lottery + 1e-20)), 5)


def test_later_steps_count_less_and_those_past_the_end_not_at_all():
    valid = tf.constant([[True, True], [True, False], [True, False]])
    assert_close(losses.step_weights(valid, F([1, 0.2]), 0.5), np.array([1, 0.2, 0.5, 0, 0.25, 0]) / 6)


def test_each_loss():
    weights = F([0.5, 0.25])
    assert_close(losses.consistency_loss(F([[1, 0], [0, 0]]), F([[0, 0], [2, 2]]), weights), 0.5 * 0.5 + 0.25 * 4)
    logits = np.log(F([[0.1, 0.6, 0.3]] * 2))  # the targets are (0, 0.9, 0.1) and (1, 0, 0)
    expected = -0.5 * (0.9 * log(0.6) + 0.1 * log(0.3)) - 0.25 * log(0.1)
    assert_close(losses.two_hot_loss(logits, F([(exp(10) - 1) / 10, -1e6]), weights), expected)
    ends = losses.termination_loss(np.log(F([3, 3])), np.array([True, False]), weights)
    assert_close(ends, -0.5 * log(0.75) - 0.25 * log(0.25))
    assert_close(losses.policy_loss(F([8, 4]), F([1, -2]), 4, 0.1, weights), 0.5 * (0.1 - 2) + 0.25 * (-0.2 - 1))
    assert losses.central_range(tf.range(101.0)) == 90 and losses.central_range(tf.range(101.0) / 1000) == 1


class Twin:
    """An agent with random weights, and its networks in NumPy."""

    def __init__(self):
        spec = pm.Spec.from_env(AnySpaces(spaces.Box(-1, 1, (3,)), spaces.Box(0, 4, (2,))))
        sizes = {"hidden": (5,), "latent_size": 16, "bins": 7, "batch_size": 21, "horizon": 2, "gamma": 0.9}
        config = TDMPC2.Config(**sizes, entropy_weight=0.05, normalize_obs=False, normalize_reward=False)
        seed_globals(0)
        self.agent, rng = TDMPC2("agent", spec, config), np.random.default_rng(0)
        self.params = self.agent.get_params()[1]
        self.params |= {k: F(rng.normal(0, 0.6, v.shape)) for k, v in self.params.items() if np.ndim(v)}
        self.agent.set_params(self.params)

    def dense(self, path, x):
        return x @ self.params[f"{path}/kernel"] + self.params[f"{path}/bias"]

    def normalised(self, x, scale, offset):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * self.params[
            scale
        ] + self.params[offset]

    def net(self, path, *inputs):
        raw = self.dense(f"{path}/linear/0", np.concatenate(inputs, -1))
        return self.dense(
            f"{path}/linear/1", np.maximum(self.normalised(raw, f"{path}/scales/0", f"{path}/offsets/0"), 0)
        )

    def latent(self, name, *inputs):
        raw = self.net("world/encoder/head" if name == "encoder" else "world/dynamics", *inputs)
        logits = self.normalised(raw, f"world/{name}_norm/scale", f"world/{name}_norm/offset")
        return softmax(logits.reshape(-1, 2, 8), -1).reshape(-1, 16)

    def values(self, path, *inputs):
        return np.array([softmax(self.net(f"{path}/heads/{i}", *inputs), -1) @ BINS for i in range(2)])

    def sample(self, latent, noise):
        mean, raw = np.split(self.net("actor", latent), 2, -1)
        log_std = -10 + 6 * (np.tanh(raw) + 1)
        raw = np.float64(mean + np.exp(log_std) * noise)
        return np.tanh(raw), (-(noise**2) / 2 - log_std - log(2 * np.pi) / 2 + 2 * np.log(np.cosh(raw))).sum(-1)


BINS = np.array([1 - exp(k * 10 / 3) for k in (3, 2, 1)] + [exp(k * 10 / 3) - 1 for k in range(4)])


def cross_entropy(logits, targets):
    return -np.array([np.interp(x, BINS, row) for x, row in zip(targets, log_softmax(logits, -1), strict=True)])


@pytest.mark.without_xla
def test_an_update_agrees_with_a_twin_that_goes_step_by_step():
    twin, rng = Twin(), np.random.default_rng(1)
    shapes = {"obs": (3,), "next_obs": (3,), "reward": ()}
    steps = {name: F(rng.normal(size=(40, 1, *shape))) for name, shape in shapes.items()}
    steps |= {"action": F(rng.uniform(0, 4, (40, 1, 2))), "terminated": rng.random((40, 1)) < 0.2}
    twin.agent.store_transitions(steps | {"truncated": rng.random((40, 1)) < 0.2}, pm.RoundInfo(40))
    batches = twin.agent.draw_from_replay(1, 1.0)
    found, batch = twin.agent.update(batches, 1e-12), {name: column[0] for name, column in batches.items()}
    assert not batch["valid"].all() and (batch["terminated"] & batch["valid"]).any()

    expected = dict.fromkeys(("consistency_loss", "reward_loss", "critic_loss", "termination_loss", "actor_loss"), 0)
    latent, q_range = twin.latent("encoder", batch["obs"]), None
    for time, rows in enumerate(np.split(np.arange(42), 2)):
        now = {name: batch[name][:, time] for name in ("action", "next_obs", "reward", "terminated", "valid")}
        action, encoded = now["action"] / 2 - 1, twin.latent("encoder", now["next_obs"])
        next_q = twin.values("critics_target", encoded, twin.sample(encoded, batch["next_noise"][rows])[0]).min(0)
        target, outcome = now["reward"] + 0.9 * ~now["terminated"] * next_q, twin.net("world/outcome", latent, action)
        proposed, log_prob = twin.sample(latent, batch["noise"][rows])
        q = twin.values("world/critics", latent, proposed).mean(0)
        q_range = q_range or 0.99 + 0.01 * max(np.percentile(q, 95) - np.percentile(q, 5), 1)
        q_logits = [twin.net(f"world/critics/heads/{i}", latent, action) for i in range(2)]
        latent = twin.latent("dynamics", latent, action)
        terms = (
            np.square(latent - encoded).mean(-1),
            cross_entropy(outcome[:, :-1], now["reward"]),
            np.mean([cross_entropy(logits, target) for logits in q_logits], 0),
            -np.log(expit(np.where(now["terminated"], 1, -1) * outcome[:, -1])),
            2 * 0.05 * log_prob - q / q_range,
        )
        for name, term in zip(expected, terms, strict=True):
            expected[name] += 0.5**time * (term * now["valid"]).mean() / 2
    for name, value in expected.items():
        assert_close(found[name], value, rtol=1e-3, err_msg=name)


def planned(step, value, states, horizon, gamma=1.0):
    planner = Planner(step, value, gamma, elites=32, temperature=5.0, initial_std=1.0, min_std=0.01)
    noises = list(np.random.default_rng(0).standard_normal((10, 512, horizon, 1), F))
    return np.array([planner.plan(F([[state]]), tf.zeros((horizon, 1)), noises)[0][:, 0] for state in states])


def test_the_planner_finds_the_optimum_of_a_linear_quadratic_model():
    """x' = x + a costs x² + a², and the end x². Riccati's recursion gives the gains 8/13, 3/5 and 1/2."""

    def step(x, a):
        return x + a, -(x**2 + a**2)[:, 0], 0.0

    optimum = np.array([-8, -3, -1]) / 13
    found = planned(step, lambda x: -(x[:, 0] ** 2), [1, -0.5, 3], 3)
    assert_close(found[:2], [optimum, -0.5 * optimum], atol=0.02)
    assert_close(found[2], [-1, -1, -0.5], atol=0.03)  # at the bounds, until x is 1


@pytest.mark.parametrize(("gamma", "best"), [(0.9, -1), (0.4, 1)])
def test_the_planner_discounts_and_counts_nothing_after_a_termination(gamma, best):
    """A positive action pays up to 1 and ends the episode. Otherwise, a state worth 2 follows."""

    def step(x, a):
        return x, tf.nn.relu(a[:, 0]), tf.cast(a[:, 0] > 0, tf.float32)

    assert np.sign(planned(step, lambda x: 2 + x[:, 0], [0], 1, gamma)) == best


@pytest.mark.slow
def test_an_observation_has_one_plan_and_the_export_says_that_it_holds_only_the_policy(trained, cli):
    run = trained("tdmpc2")
    agent = run.load()
    obs = F(np.random.default_rng(0).normal(size=(20, *agent.spec.obs.shape)))
    assert (agent.predict(obs)[3] == agent.predict(obs[3])).all()
    status, _, errors = cli("export", run, "--out", "out", job=run.job)
    assert status == 2 and "holds only its policy network" in errors
    assert cli("export", run, "--out", "out", "--format", "onnx", "--set", "eval_planning=false", job=run.job)[0] == 0
    [exported] = onnxruntime.InferenceSession("out/policy.onnx").run(["action"], {"obs": obs})
    assert_close(exported, agent._policy_mode(agent.features_of(obs)), atol=1e-5)
    assert np.abs(exported - agent.predict(obs)).max() > 0.1
    assert json.loads(Path("out/policy.json").read_text())["settings"] == {"eval_planning": False}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"latent_size": 12}, "multiple of 8"), ({"elites": 64}, "samples, not 64"), ({"n_step": 3}, "no use for it")],
)
def test_settings_that_cannot_act_are_refused(settings, cause):
    with pytest.raises(pm.UsageError, match=cause):
        pm.Job("Pendulum-v1", {"agent": "tdmpc2"}, hidden=[4], **settings).run("job")

"""A trained agent with a carry, through predict, evaluation and its exports."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import parmod as pm
from tests.support.envs import Masked, Walk
from tests.support.jobs import small_job
from tests.support.open_agents import steered_walk, tiny_job

pytestmark = pytest.mark.without_xla
OWN_AGENT = Path(__file__).parents[3] / "jobs/recurrent_agent.py"
MEMORY = {"memory": "lstm", "memory_size": 3, "previous_reward": True}


def played(env, choose, seed):
    """`choose` gets the observation, the last reward and the mask."""
    (obs, info), reward, actions, is_over = env.reset(seed=seed), 0.0, [], False
    while not is_over:
        actions.append(choose(obs, reward, info.get("action_mask")))
        obs, reward, terminated, truncated, info = env.step(actions[-1])
        is_over = terminated or truncated
    return actions


def by_hand(run, described):
    carry = np.float32([described["initial_carry"]["carry"]])

    def choose(obs, reward, mask):
        nonlocal carry
        given = {"obs": obs[None], "carry": carry, "reward": np.float32([reward]), "mask": np.array([mask], bool)}
        action, carry = map(np.asarray, run({name: given[name] for name in described["inputs"]}))
        return action[0]

    return choose


def assert_exports_act_like_predict(cli, job, env, inputs):
    policy = pm.load(job.run("job"), job=job)
    assert cli("export", "job", job=job)[0] == 0
    described = json.loads(Path("job/export/policy.json").read_text())
    assert list(described["inputs"]) == inputs and described["outputs"] == ["action", "next_carry"]
    session, saved = (
        onnxruntime.InferenceSession("job/export/policy.onnx"),
        tf.saved_model.load("job/export/saved_model"),
    )

    def served(given):
        outputs = saved.signatures["serving_default"](**{name: tf.constant(own) for name, own in given.items()})
        return outputs["action"], outputs["next_carry"]

    for seed in range(4):
        ctx = pm.Context()
        expected = played(
            env, lambda obs, reward, mask, ctx=ctx: policy.predict(obs, ctx=ctx, reward=reward, mask=mask), seed
        )
        for run in (lambda given: session.run(["action", "next_carry"], given), served):
            carries = []

            def noting(given, run=run, carries=carries):
                carries.append((outputs := run(given))[1])
                return outputs

            np.testing.assert_allclose(played(env, by_hand(noting, described), seed), expected, atol=1e-5)
            np.testing.assert_allclose(carries[-1], ctx.carry[:, : carries[-1].shape[1]], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env", "settings", "inputs"),
    [
        ("ppo", steered_walk, {}, ["obs", "carry", "reward"]),
        ("dqn", Masked, {"previous_reward": False, "memory": "gru"}, ["obs", "mask", "carry"]),
        ("sac", steered_walk, {"previous_action": False}, ["obs", "carry", "reward"]),
    ],
)
def test_an_export_stepped_by_hand_acts_like_predict(cli, name, env, settings, inputs):
    untrained = {} if name == "ppo" else {"warmup_steps": 1000}
    assert_exports_act_like_predict(cli, tiny_job(name, env=env, **MEMORY | settings | untrained), env(), inputs)


@pytest.mark.slow
def test_so_does_that_of_a_users_agent(cli):
    job = runpy.run_path(str(OWN_AGENT))["job"].with_settings(steps=256, eval_every=0)
    assert_exports_act_like_predict(cli, job, pm.lookup("env", "parmod/CartPoleNoVelocity")(), ["obs", "carry"])


@pytest.mark.slow
def test_evaluation_and_predict_remember_alike():
    seen = []

    class Recorded(Walk):
        def reset(self, *, seed=None, options=None):
            seen.append((seed, []))
            self.actions = seen[-1][1]
            return super().reset(seed=seed)

        def step(self, action):
            self.actions.append(action[0])
            return super().step(int(action[0] > 0))

    Recorded.action_space = steered_walk().action_space
    job = tiny_job("td3", env=Recorded, warmup_steps=1000, **MEMORY)
    policy = pm.load(job.run("job"), job=job)
    seen.clear()
    pm.evaluate(policy, episodes=12)
    for seed, actions in seen[:12]:  # the last two follow other episodes in the same envs
        ctx = pm.Context()
        alone = played(Recorded(), lambda obs, reward, _, ctx=ctx: policy.predict(obs, ctx=ctx, reward=reward), seed)
        np.testing.assert_allclose(actions, np.ravel(alone)[: len(actions)], atol=1e-5)

    obs, ctx = np.float32([[1, 2], [1, 2]]), pm.Context()
    fresh, fresh_value = policy.values(obs, ctx=ctx), policy.values(obs[0], ctx=ctx)
    action = policy.predict(obs, ctx=ctx)
    later = {"ctx": ctx, "first": [True, False], "reward": [5, 5]}
    assert np.isclose(policy.values(obs, **later), fresh).tolist() == [True, False] and np.isclose(
        fresh[0], fresh_value
    )
    assert np.isclose(policy.predict(obs, **later), action).ravel().tolist() == [True, False]
    ctx.first, ctx.reward = np.array([False, True]), np.zeros(2)
    assert np.isclose(policy.predict(obs, ctx=ctx), action).ravel().tolist() == [False, True]
    for given, options, message in [
        (obs, {"ctx": {}}, "ctx must be a pm.Context"),
        (obs, {"first": [0, 2]}, "first must be True or False"),
        (obs, {}, "Pass reward="),
        (obs[0], {"reward": 1}, "ctx.carry has the shape"),
        (obs, {"reward": [1, 2, 3]}, "reward must have one value for each of the 2"),
    ]:
        with pytest.raises(pm.UsageError, match=message):
            policy.predict(given, **{"ctx": ctx} | options)


class Summing(pm.Agent):
    """One number stands for its first carry, which then becomes the sum of the observations."""

    def initial_carry(self):
        return 1.0

    def act(self, obs, ctx):
        ctx.carry = ctx.carry.reshape(len(obs), -1) + obs
        return {"action": np.zeros(len(obs), int)}

    def greedy_step(self, obs, carry, mask=None, reward=None):
        return tf.zeros_like(obs[:, 0], tf.int32), tf.reshape(carry, (-1, 1)) + obs

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


class SummingFromIntegers(Summing):
    def initial_carry(self):
        return np.int32([1, 1])

    def greedy_step(self, obs, carry, mask=None, reward=None):
        return tf.zeros_like(obs[:, 0], tf.int32), tf.cast(carry, tf.float32) + obs


def trained_on_a_walk(agent):
    job = small_job(Walk, agent, steps=20, eval_every=0, tensorboard=False)
    return job, pm.load(job.run("job"), job=job)


def test_predict_takes_a_carry_that_act_has_spread_out():
    (_, policy), obs, ctx = trained_on_a_walk(Summing), np.float32([[1, 2], [3, 4]]), pm.Context()
    for first in ([True, True], [False, False], [True, False]):
        policy.predict(obs, ctx=ctx, first=first)
    assert ctx.carry.tolist() == [[2, 3], [10, 13]]
    with pytest.raises(pm.UsageError, match=r"ctx.carry has the shape \(2, 2\)"):
        policy.predict(obs[0], ctx=ctx)


@pytest.mark.parametrize(
    ("agent", "start"), [(Summing, r"float32 of the shape \(\)"), (SummingFromIntegers, r"int32 of the shape \(2,\)")]
)
def test_an_export_that_could_not_take_its_own_next_carry_is_refused(cli, agent, start):
    job, _ = trained_on_a_walk(agent)
    code, *said = cli("export", "job", job=job)
    assert code and re.search(rf"gives {start}, but .* float32 of the shape \(2,\)", "".join(said))
    assert not Path("job/export").exists()

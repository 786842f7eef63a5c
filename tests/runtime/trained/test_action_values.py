"""`q_values(obs, action)`."""

import numpy as np
import pytest
from gymnasium import spaces

import parmod as pm
from parmod.utils.seeding import seed_globals
from tests.support.envs import AnySpaces

BOX = spaces.Box(np.float32([0, -10]), np.float32([4, 30]))
OBS = np.random.default_rng(0).normal(size=(5, 3))


def agent_of(name, actions=BOX, **settings):
    cls, spec = pm.lookup("module", name), pm.Spec.from_env(AnySpaces(spaces.Box(-9, 9, (3,)), actions))
    seed_globals(0)
    agent = cls("agent", spec, cls.Config(hidden=(4,), **settings))
    rng, params = np.random.default_rng(0), agent.get_params()[1]
    params |= {k: np.float32(rng.normal(0, 0.5, v.shape)) for k, v in params.items() if k.endswith("kernel")}
    agent.set_params(params | {"value_scale/offset": np.float32(100), "value_scale/scale": np.float32(7)})
    return agent


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "td3", "tqc", "td3bc", "cql", "tdmpc2"])
def test_the_policys_own_action_has_the_states_value(name):
    agent = agent_of(name, **{"eval_planning": False} if name == "tdmpc2" else {})
    np.testing.assert_allclose(agent.q_values(OBS, agent.predict(OBS)), agent.values(OBS), rtol=1e-5)
    assert (agent.q_values(OBS, np.tile(BOX.low, (5, 1))) != agent.values(OBS)).any()


def test_it_is_the_lower_critic_in_the_envs_units_for_one_action_or_many():
    agent = agent_of("sac", normalize_obs=False)
    expected = 100 + 7 * np.min(agent.critic(np.float32(OBS[[0, 0]]), np.float32([[-1, 1], [0.5, 0]])), 0)
    assert agent.q_values(OBS[0], [0, 30]) == pytest.approx(expected[0])
    assert agent.q_values(OBS[0], [[0, 30], [3, 10]]) == pytest.approx(expected)
    for arguments, cause in [
        ([OBS], r"Write q_values\(obs, action\)"),
        ([OBS[0], [5, 0]], "must lie in"),
        ([OBS[0], [1, 2, 3]], r"shape \(2,\)"),
        ([OBS, [[1, 2]] * 2], "2 actions for 5 observations"),
    ]:
        with pytest.raises(pm.UsageError, match=cause):
            agent.q_values(*arguments)


def test_with_a_memory_it_follows_the_carry_and_leaves_it():
    agent, ctx = agent_of("td3", memory="gru", memory_size=3), pm.Context()
    agent.predict(OBS[0], ctx=ctx)
    value, carry = agent.values(OBS[1], ctx=ctx), ctx.carry.copy()
    action = agent.predict(OBS[1], ctx=pm.Context(carry=carry.copy()))
    assert agent.q_values(OBS[1], [action, action], ctx=ctx) == pytest.approx([value, value])
    assert (ctx.carry == carry).all() and agent.q_values(OBS[1], action, ctx=pm.Context()) != pytest.approx(value)


def test_a_discrete_action_is_the_envs_own():
    agent = agent_of("dqn", spaces.Discrete(3, start=-1))
    assert agent.q_values(OBS, [1, -1, 0, 0, 1]) == pytest.approx(agent.q_values(OBS)[range(5), [2, 0, 1, 1, 2]])


def test_an_agent_without_a_critic_of_actions_says_so():
    with pytest.raises(pm.UsageError, match="no critic of actions"):
        agent_of("ppo").q_values(OBS[0], [1, 2])

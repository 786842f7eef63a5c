import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import parmod as pm
from parmod.agents.ppo import PPO
from parmod.modules.on_policy import values_with_reuse
from parmod.runtime.trained.trained_job import Trained
from parmod.utils.arithmetic import Arithmetic
from tests.support.envs import EVERY_KIND, AnySpaces, Masked
from tests.support.jobs import small_job

SMALL = {"steps": 64, "envs_per_worker": 2, "rollout_steps": 16, "batch_size": 16, "epochs": 1, "eval_every": 0}


@pytest.mark.slow
def test_learns_cartpole():
    # Half-way there, the return swings with the seed, and another CPU acts as another seed.
    pm.Job("CartPole-v1", {"agent": "ppo"}, steps=60_000, eval_every=0).run("job")
    assert Trained.open("job").evaluate(10)["mean_return"] > 400  # random play scores 22


@pytest.mark.slow
@pytest.mark.without_xla
def test_every_kind_of_space_nested():
    obs = spaces.Dict(EVERY_KIND | {"image": spaces.Box(0, 255, (3, 10, 10), np.uint8)})
    received = []
    job = small_job(lambda: AnySpaces(copy.deepcopy(obs), spaces.Dict(EVERY_KIND), received), "ppo", **SMALL)
    assert job.run("job").env_steps == len(received) == 64
    assert {action["pair"][0] for action in received} == {-1, 0, 1}


@pytest.mark.without_xla
def test_masked_actions_are_never_taken():
    assert small_job(Masked, "ppo", **SMALL | {"eval_every": 64}).run("job").best["mean_return"] > 0


@pytest.mark.without_xla
def test_no_retracing_and_saved_params_give_the_same_policy(tmp_path):
    built = []

    class Watched(PPO):
        def train(self):
            built.append(self)
            self.set_params(self.get_params())
            return super().train()

    small_job("Pendulum-v1", Watched, **SMALL | {"steps": 160, "anneal_steps": 100}).run("job")
    agent = built[0]
    assert len(built) == 5 and len(agent._gradient_steps.traces) == len(agent._values_of_each.traces) == 1
    fresh = PPO("agent", pm.Spec.from_env(gym.make("Pendulum-v1")))
    obs, ctx = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32), pm.Context(greedy=True)
    assert not np.allclose(fresh.act(obs, ctx)["action"], agent.act(obs, ctx)["action"])
    agent.save_params(tmp_path)
    fresh.load_params(tmp_path)
    assert (fresh.act(obs, ctx)["action"] == agent.act(obs, ctx)["action"]).all()
    np.testing.assert_allclose(fresh.act(obs, ctx)["action"], agent.greedy_action(obs), atol=1e-6)
    assert len(fresh._policy_columns.traces) == 1 and not fresh._policy_columns.fallback_reasons


def test_unusable_space_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(pm.UsageError, match="cannot use the space Text"):
        small_job(lambda: AnySpaces(spaces.Text(4), spaces.Discrete(2)), "ppo").run("job")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("resets", "rows_valued"), [(3, 80 + 10), (30, 80 + 80)])
def test_each_observation_is_valued_once_unless_many_are_new(resets, rows_valued):
    rng, counts = np.random.default_rng(0), []
    path = {"place": rng.normal(size=(41, 2, 3)), "keys": rng.integers(9, size=(41, 2))}
    obs, next_obs = ({name: own[part].copy() for name, own in path.items()} for part in (slice(-1), slice(1, None)))
    for index, step in enumerate(rng.permutation(39)[:resets]):
        next_obs["keys" if index % 2 else "place"][step, index % 2] += 1

    def value(own):
        return own["place"].sum(-1) + 10 * own["keys"]

    def values_of(*observations):
        counts.extend(len(own["keys"]) for own in observations)
        return [value(own)[:, None] for own in observations]

    batch = {"obs": obs, "next_obs": dict(reversed(next_obs.items())), "reward": np.zeros((40, 2))}
    with Arithmetic():
        np.testing.assert_array_equal(values_with_reuse(values_of, batch), [value(obs), value(next_obs)])
    assert sum(counts) == rows_valued

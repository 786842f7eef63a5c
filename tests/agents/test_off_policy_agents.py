import json
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import parmod as pm
from parmod.agents.crossq import BatchRenorm
from parmod.runtime.trained.trained_job import Trained
from tests.support.envs import AnySpaces, Masked
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.open_agents import tiny_job

SMALL = {
    "hidden": [16],
    "batch_size": 8,
    "rollout_steps": 10,
    "updates_per_round": 2,
    "warmup_steps": 40,
    "eval_every": 0,
}


class Reach(gym.Env):
    """One step, which pays for coming close to a goal between 2 and 6."""

    observation_space = spaces.Dict({key: spaces.Box(2, 6, (1,)) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Box(2, 6, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(2, 6, 1)
        return {"achieved_goal": np.full(1, 4.0), "desired_goal": self.goal}, {}

    def step(self, action):
        assert action in self.action_space
        reward = self.compute_reward(action, self.goal, {})
        return {"achieved_goal": action, "desired_goal": self.goal}, reward, True, False, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["sac", "td3"])
def test_asymmetric_bounds_with_hindsight_and_priorities(agent):
    settings = {"hidden": [32, 32], "batch_size": 64, "lr": 3e-3, "hindsight": "final", "hindsight_share": 0.3}
    job = small_job(Reach, agent, steps=3_000, prioritized=True, eval_episodes=50, **settings)
    assert job.run("job").best["mean_return"] > -0.4  # the best fixed action gets -1


@pytest.mark.slow
def test_dqn_flips_bits_with_hindsight():
    small_job("BitFlip", "dqn", steps=15_000, env_kwargs={"bits": 8}, eval_every=0).run("job")
    assert Trained.open("job").evaluate(20)["success_rate"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "more"),
    [
        pytest.param("dqn", {"env": "BitFlip", "prioritized": True, "n_step": 3}, marks=pytest.mark.without_xla),
        ("sac", {}),
    ],
)
def test_resumes_before_and_after_warm_up_and_after_wrapping(agent, more):
    assert_resumes_exactly(tiny_job(agent, buffer_size=90, warmup_steps=40, **more), [20, 60, 140], 180)


def test_batch_renormalisation_gives_the_running_statistics_result_within_its_limits():
    batch = np.float32([[1, -50], [3, 50]])  # means 2 and 0, deviations 1 and 50; the running ones are 0 and 1

    def normalised(renormalise):
        norm = BatchRenorm(2)
        return norm(tf.constant(batch), renormalise).numpy(), norm.mean.numpy()

    for renormalise, expected, running_mean in [
        (False, [[-1, -1], [1, 1]], [0.02, 0]),
        (True, [[1, -3], [3, 3]], [0.02, 0]),
        (None, batch, [0, 0]),
    ]:
        result, mean = normalised(renormalise)
        np.testing.assert_allclose(result, expected, rtol=2e-3)
        np.testing.assert_allclose(mean, running_mean, rtol=1e-5)


@pytest.mark.without_xla
def test_dqn_never_takes_a_masked_action():
    assert small_job(Masked, "dqn", steps=100, **SMALL | {"eval_every": 100}).run("job").best["mean_return"] > 0


@pytest.mark.slow
@pytest.mark.without_xla
def test_pong_resumes():
    pm.register("model", "pixels", lambda obs: keras.Sequential([keras.layers.Flatten(), keras.layers.Rescaling(1e-4)]))
    job = small_job("ALE/Pong-v5", "dqn", buffer_size=1000, warmup_steps=72, batch_size=4, eval_every=0)
    assert_resumes_exactly(job.with_settings(model="pixels", hidden=[2]), [80], 92)


@pytest.mark.parametrize(
    ("agent", "actions", "settings", "message"),
    [
        ("sac", spaces.Box(0, np.inf, (1,)), {}, "finite action bounds.*TransformAction"),
        ("td3", spaces.Box(-np.inf, 0, (1,)), {}, "finite action bounds"),
        ("td3", spaces.Discrete(2), {}, "needs Box actions"),
        ("dqn", spaces.Box(0, 1, (1,)), {}, "needs Discrete actions"),
        ("dqn", spaces.Discrete(2), {"hindsight": "future"}, "needs a goal env"),
        ("dqn", spaces.Discrete(2), {"buffer_size": "1e13"}, "GB, but this machine has"),
    ],
)
def test_refusals(tmp_path, agent, actions, settings, message):
    with pytest.raises(pm.UsageError, match=message):
        small_job(lambda: AnySpaces(spaces.Discrete(2), actions), agent, **settings).run("job")
    assert not list(tmp_path.iterdir())


def test_checkpoints_share_unchanged_segments_and_drop_unused_ones():
    def env():
        return AnySpaces(spaces.Box(0, 1, (2000,)), spaces.Discrete(2))

    job = small_job(env, "dqn", buffer_size=200, keep_checkpoints=1, **SMALL | {"warmup_steps": 10**6})

    def segments_after(steps):
        job.run("job", steps=steps)
        [manifest] = Path("job/checkpoints").glob("*/manifest.json")
        on_disk = {path.name: path.stat().st_ino for path in Path("job/segments").iterdir()}
        assert on_disk.keys() == json.loads(manifest.read_text())["segments"].keys()
        return set(on_disk.items())

    before, after = segments_after(300), segments_after(310)
    assert len(before) > 12 and len(after - before) <= 4

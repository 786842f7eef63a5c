"""DeepMind Control by name, against the suite itself."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import parmod as pm
from parmod.envs.factory import canonical_env_name
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.open_agents import TINY

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="dm_control's labmaze has no wheels")


def test_a_step_is_two_frames_of_the_suite_and_an_episode_is_truncated_after_1000():
    env = gym.make(canonical_env_name("dmc/cartpole-swingup"))
    from dm_control import suite

    seed = np.random.default_rng(3).integers(2**32)
    twin = suite.load("cartpole", "swingup", {"random": seed})
    np.testing.assert_allclose(env.reset(seed=3)[0], np.concatenate([*twin.reset().observation.values()]), rtol=1e-6)
    for step, action in enumerate(np.float32(np.random.default_rng(0).uniform(-1, 1, (500, 1))), 1):
        obs, reward, terminated, truncated, _ = env.step(action)
        first, second = twin.step(action), twin.step(action)
        assert (reward, terminated, truncated) == (first.reward + second.reward, False, step == 500)
    np.testing.assert_allclose(obs, np.concatenate([*second.observation.values()]), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.without_xla
def test_a_job_resumes_exactly_within_a_later_episode():
    settings = TINY | {"envs_per_worker": 1, "env_kwargs": {"action_repeat": 40}, "epochs": 1}
    assert_resumes_exactly(small_job("dmc/reacher-easy", "ppo", **settings), [30], 60)


def test_mistakes_are_named():
    with pytest.raises(pm.UsageError, match="Did you mean 'dmc/walker-walk-v0'"):
        canonical_env_name("dmc/walker_walk")
    with pytest.raises(pm.UsageError, match="action_repeat must be"):
        gym.make("dmc/walker-walk-v0", action_repeat=0)


def test_finding_a_task_leaves_logging_and_the_terminal_alone():
    code = "import logging,parmod.envs.factory as f;f.canonical_env_name('dmc/fish-swim');print(logging.root.handlers)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")

import gymnasium as gym
import numpy as np
import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.utils import archive
from tests.support.chaos import normalised_pendulum
from tests.support.envs import ClockWalk, CountingWalk, Endless, SelfSavingWalk, Walk
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.modules import Replaying


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Hopper-v5", {}),
        ("LunarLander-v3", {}),
        (CountingWalk, {}),
        (normalised_pendulum, {"rollout_steps": 50}),
        (SelfSavingWalk, {"replay_envs": False}),
        (lambda: gym.wrappers.TimeLimit(gym.wrappers.NormalizeReward(SelfSavingWalk()), 4), {"replay_envs": False}),
        (lambda: gym.wrappers.DelayObservation(SelfSavingWalk(), 2), {}),
    ],
    ids=[
        "mujoco",
        "box2d",
        "counter",
        "normalised",
        "own state",
        "own state in known wrappers",
        "own state in other wrappers",
    ],
)
def test_exact(env, settings):
    assert_resumes_exactly(small_job(env, **settings), [50, 200, 250], 300)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        (ClockWalk, {}, "gave other results"),
        (Walk, {"replay_envs": False}, "replay_envs is off"),
        (Endless, {"max_replay_steps": 20}, "max_replay_steps"),
    ],
)
def test_inexact(cli, env, settings, reason, lag):
    stored = []

    class Reporting(Replaying):
        def train(self):
            stored[:] = [self._buffer.sample_sequences(500, 2)]

    job = small_job(env, Reporting, jobdir="job", envs_per_worker=3, lag=lag, **settings)
    job.run(steps=120)
    status, _, errors = cli("--steps", 150, job=job)
    assert status == 0 and errors.count("warning") == 1 and reason in errors
    assert not JobFolder("job").summary().exact
    [sample] = stored
    at_cut = sample["index"] // 3 == 39 + 5 * lag
    assert sample["truncated"][at_cut, 0].any() and not sample["truncated"][~at_cut, 0].any()
    assert (sample["truncated"] | sample["terminated"])[at_cut, 0].all() and not sample["valid"][at_cut, 1].any()


def test_a_wrapper_without_state_may_come_or_go():
    def job(wrap):
        return small_job(lambda: gym.wrappers.TimeLimit(wrap(SelfSavingWalk()), 4), replay_envs=False)

    plain, wrapped = job(lambda env: env), job(gym.wrappers.OrderEnforcing)
    wrapped.run("job", steps=15), plain.run("job", steps=30, allow_changes=True)
    assert wrapped.run("job", steps=60, allow_changes=True).digest == plain.run("unbroken", steps=60).digest


def test_the_action_log_is_bounded():
    def saved_actions(steps):
        folder = JobFolder(small_job(Endless, max_replay_steps=20, steps=steps).run(f"job{steps}").jobdir)
        state = archive.read(next(folder.checkpoints.newest_first()).folder / "_workers.npz")
        return state["workers"][0]["envs"]["envs"][0]["actions"]

    assert len(saved_actions(20)) == 20 and saved_actions(25) is None


def test_evaluation_uses_the_training_envs_statistics():
    seen = []

    class Watching(Replaying):
        def act(self, obs, ctx):
            seen.extend(obs[:, 1] if ctx.greedy and ctx.first.all() else [])
            return super().act(obs, ctx)

    small_job(lambda: gym.wrappers.NormalizeObservation(Walk()), Watching, eval_every=100).run("job")
    assert np.std(seen) > 0.3  # fresh statistics would map every first observation to 0

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import parmod as pm
from tests.support.envs import Endless, Walk
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.modules import Recurrent, Replaying, recorder


def walks(mode, env=Walk):
    return lambda num_envs: SyncVectorEnv([env] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_false_transition_across_a_reset(mode):
    seen = []
    job = small_job(walks(mode), Recurrent, {"log": recorder(seen)}, vector=True, envs_per_worker=3, rollout_steps=20)
    assert job.run("job", steps=240, eval_every=240).best["mean_return"] <= 12
    batch = joined(seen)
    left, left_after = batch["obs"][..., 1], batch["next_obs"][..., 1]
    assert left.shape == (80, 3) and (left_after == left - 1).all()
    assert (batch["terminated"] == (left_after == 0)).all() and (batch["reward"] == batch["action"]).all()
    goes_on = ~(batch["terminated"] | batch["truncated"])[:-1]
    assert (batch["obs"][1:][goes_on] == batch["next_obs"][:-1][goes_on]).all()
    assert not batch["truncated"].any()
    assert all(3 <= episode.length <= 12 for _, info in seen for episode in info.episodes)


def joined(seen):
    return {name: np.concatenate([batch[name] for batch, _ in seen]) for name in seen[0][0]}


@pytest.mark.parametrize("rollout_steps", [1, 7])
def test_a_next_step_env_hands_over_every_real_step_in_order_across_resumes(rollout_steps):
    taken, seen = {}, []

    class Logged(Walk):
        def step(self, action):
            result = super().step(action)
            taken.setdefault(self, []).append([*result[0], result[2], result[4]["left"]])
            return result

    shape = {"envs_per_worker": 4, "rollout_steps": rollout_steps, "info_keys": ["left"]}
    job = small_job(walks(AutoresetMode.NEXT_STEP, Logged), others={"log": recorder(seen)}, vector=True, **shape)
    job.run("job", steps=140)
    taken.clear()  # a resume repeats them
    assert job.run("job", steps=280).exact
    batch = joined(seen)
    got = np.concatenate([batch["next_obs"], batch["terminated"][..., None], batch["left"][..., None]], -1)
    np.testing.assert_array_equal(got.swapaxes(0, 1), [steps[:70] for steps in taken.values()])
    assert max(map(len, taken.values())) > 70 and not batch["truncated"].any()
    for own, info in seen:
        assert sorted(episode.env for episode in info.episodes) == sorted(own["terminated"].nonzero()[1])


def test_an_inexact_resume_ends_each_episode_after_its_waiting_steps():
    seen = []
    job = small_job(walks(AutoresetMode.NEXT_STEP), Replaying, {"log": recorder(seen)}, vector=True, envs_per_worker=6)
    job.run("job", steps=300, replay_envs=False), job.run("job", steps=600)
    batch = joined(seen)
    breaks = (batch["obs"][1:] != batch["next_obs"][:-1]).any(-1) & ~batch["terminated"][:-1]
    assert breaks[50:].any() and (breaks == batch["truncated"][:-1])[50:].all()


def test_envs_that_run_far_ahead_are_reported(caplog):
    envs = [lambda: gym.wrappers.TimeLimit(Walk(), 1), Endless]
    job = small_job(lambda num_envs: SyncVectorEnv(envs[:num_envs]), vector=True, envs_per_worker=2, rollout_steps=600)
    job.run("job", steps=2400)
    assert "over 1,000 steps ahead" in caplog.text


@pytest.mark.parametrize("env", [*map(walks, AutoresetMode), "CartPole-v1"])
def test_resumes_exactly(env):
    assert_resumes_exactly(small_job(env, vector=True, envs_per_worker=2, rollout_steps=25), [50, 150], 200)


def test_a_history_past_the_bound_resumes_inexactly():
    job = small_job("CartPole-v1", vector=True, max_replay_steps=20)
    job.run("job", steps=50)
    assert not job.run("job", steps=60).exact


@pytest.mark.parametrize("mode", ["NextStep", pytest.param("SameStep", marks=pytest.mark.long)])
def test_ale(mode):
    seen, kwargs = (
        [],
        {"autoreset_mode": mode, "max_num_frames_per_episode": 60, "noop_max": 0, "use_fire_reset": False},
    )
    job = small_job("ALE/Pong-v5", others={"log": recorder(seen)}, vector=True, envs_per_worker=2, env_kwargs=kwargs)
    assert_resumes_exactly(job, [40], 60)
    assert {episode.length for _, info in seen for episode in info.episodes} == {15}


def test_refusals():
    with pytest.raises(pm.UsageError, match="no vector entry point"):
        small_job("Pendulum-v1", vector=True).run("job")
    with pytest.raises(pm.UsageError, match="set vector=true"):
        small_job(lambda: gym.make_vec("CartPole-v1", 2)).run("job")

"""Jobs on TensorEnvs."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import tensorflow as tf

import parmod as pm
from parmod.agents.ppo import PPO
from parmod.agents.pqn import PQN
from parmod.agents.sac import SAC
from parmod.testing import trial
from parmod.utils import nest
from tests.support.jobs import assert_resumes_exactly, small_job
from tests.support.tensor_envs import Corridor, Homing

SHAPE = {"envs_per_worker": 3, "rollout_steps": 10, "eval_every": 0, "hidden": [8]}
LOGGED = {"place": "mean", "wall.pay": "last"}


def stepped_from_python(agent):
    return type("Stepped", (agent,), {"act": lambda self, obs, ctx: agent.act(self, obs, ctx)})


def rollouts(job, folder="run", count=3):
    """Of a worker whose weights stay as they are, since a lag keeps it from the learner."""
    with trial.running(job.with_settings(lag=1), Path(folder)) as trainer:
        weights, worker = trainer.hosts.call_learners("weights"), trial.worker_of(trainer)
        return [worker.collect(weights, 0, 30 * index) for index in range(count)]


def log_of(folder="run"):
    return Path(folder, "job.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "agent", "settings"),
    [
        (Homing, PPO, {}),
        (Corridor, PPO, {"memory": "lstm", "memory_size": 4, "previous_reward": True, "info_keys": ["place"]}),
        (Corridor, PQN, {"explore_steps": 60, "log_info": LOGGED}),
        (Homing, SAC, {"warmup_steps": 15}),
    ],
)
def test_a_compiled_rollout_is_the_one_that_act_would_play(env, agent, settings):
    compiled = rollouts(small_job(env, agent, **SHAPE | settings), "compiled")
    stepped = rollouts(small_job(env, stepped_from_python(agent), **SHAPE | settings), "stepped")
    assert "is compiled with the policy: each rollout is one call." in log_of("compiled")
    assert "Stepped cannot be compiled with it, as it has an act of its own" in log_of("stepped")
    for ours, twin in zip(compiled, stepped, strict=True):
        assert ours.batch.keys() == twin.batch.keys()
        for name in ours.batch:
            for (path, one), (twins_path, other) in zip(
                *(nest.named_leaves(rollout.batch[name], name) for rollout in (ours, twin)), strict=True
            ):
                assert (path, one.dtype) == (twins_path, other.dtype)
                np.testing.assert_allclose(one, other, atol=1e-5, err_msg=path)
        assert nest.leaves(ours.episodes) == pytest.approx(nest.leaves(twin.episodes), abs=1e-4)
    assert sum(len(rollout.episodes) for rollout in compiled) >= 3


@pytest.mark.without_xla
@pytest.mark.parametrize("reduction", ["last", "sum", "mean", "max", "min"])
def test_the_steps_and_episodes_are_those_of_the_corridor(reduction):
    played = rollouts(small_job(Corridor, "ppo", log_info={"wall.pay": reduction}, **SHAPE), count=8)
    batch = nest.concatenate([rollout.batch for rollout in played])
    place, next_place = batch["obs"]["place"] + 1, batch["next_obs"]["place"] + 1
    assert list(batch["obs"]) == ["place", "paid"]
    assert np.array_equal(next_place, place + batch["action"] - 1) and next_place.min() == 1
    assert np.array_equal(batch["mask"][..., 0], place > 1)
    assert np.array_equal(batch["next_mask"][..., 0], next_place > 1)
    assert len(np.unique(batch["reward"])) == batch["reward"].size
    reduce = {"last": lambda pays: pays[-1], "sum": sum, "mean": np.mean, "max": max, "min": min}[reduction]
    expected, starts = [], [0, 0, 0]
    for time, row in np.ndindex(place.shape):
        steps = slice(starts[row], time + 1), row
        reward, is_home = batch["reward"][steps], next_place[time, row] == 5
        assert (batch["terminated"][time, row], batch["truncated"][time, row]) == (is_home, len(reward) == 7)
        assert batch["obs"]["paid"][time, row, 0] == pytest.approx(reward[:-1].sum())
        assert batch["first"][time, row] == (len(reward) == 1)
        if is_home or len(reward) == 7:
            pays = reward[next_place[steps] == 1]
            expected += [row, reward.sum(), len(reward), is_home, is_home, None, reduce(pays) if len(pays) else None]
            starts[row] = time + 1
    assert nest.leaves([rollout.episodes for rollout in played]) == pytest.approx(expected, abs=1e-5)
    assert {None, True, False} <= set(expected)


@pytest.mark.without_xla
def test_box_actions_are_clipped_for_the_env_alone():
    [(batch, *_)] = rollouts(small_job(Homing, "ppo", log_std=1.0, **SHAPE), count=1)
    assert np.abs(batch["action"]).max() > 0.2
    np.testing.assert_allclose(batch["next_obs"], batch["obs"] + batch["action"].clip(-0.2, 0.2), atol=1e-6)


class Ladder(PPO):
    """Only the last env explores."""

    def policy_noise(self, count, ctx):
        return super().policy_noise(count, ctx) * (np.arange(count) == count - 1)[:, None]


class Restarting(PPO):
    def policy_noise(self, count, ctx):
        return super().policy_noise(count, ctx) * ~ctx.first[:, None]


class Sometimes(PPO):
    def policy_noise(self, count, ctx):
        return super().policy_noise(count, ctx) if ctx.env_steps % 2 else None


@pytest.mark.without_xla
@pytest.mark.parametrize(
    ("agent", "explores", "told"),
    [
        (Ladder, np.s_[:, 2], "is compiled with the policy"),
        (Restarting, np.s_[1:], "its policy_noise reads ctx.first"),
        (Sometimes, np.s_[1::2], "its policy_noise gives no arrays of one shape"),
    ],
)
def test_a_subclasss_noise_acts_as_written(agent, explores, told):
    [(batch, *_)] = rollouts(small_job(Homing, agent, **SHAPE), count=1)
    expected = np.zeros((10, 3), bool)
    expected[explores] = True
    assert np.array_equal(batch["log_prob"] < batch["log_prob"].max(), expected)
    assert told in log_of()


@pytest.mark.without_xla
def test_a_schedule_reaches_the_compiled_policy():
    class Pushed(PPO):
        def policy(self, obs, noise, mask):
            return super().policy(obs, noise, mask) | {"clip": tf.zeros_like(obs[:, 0]) + self.config.clip}

    with trial.running(small_job(Homing, Pushed, schedules={"clip": "30:0.5"}, **SHAPE), Path("run")) as trainer:
        assert [trainer.advance().batch["clip"][0, 0] for _ in range(2)] == pytest.approx([0.2, 0.5])
    assert "The update is apart, as the policy has a schedule" in log_of()


@pytest.mark.slow
def test_an_op_that_xla_lacks_runs_without_it():
    class Counts(Homing):
        def step(self, state, action, seed):
            return state, tf.random.stateless_poisson([len(state)], seed, 4.0), state[:, 0] > 9, {}

    batch = nest.concatenate([rollout.batch for rollout in rollouts(small_job(Counts, "ppo", **SHAPE), count=30)])
    assert (batch["reward"].mean(), batch["reward"].var()) == pytest.approx((4, 4), rel=0.15)
    assert "without XLA, as it lacks the op StatelessRandomPoisson" in log_of()


@pytest.mark.without_xla
@pytest.mark.parametrize("culprit", ["env", "agent"])
def test_a_nan_is_blamed_on_where_it_arose(culprit):
    class Breaking(Homing):
        def reset(self, count, seed):
            return tf.zeros((count, 1))

        def step(self, state, action, seed):
            state += 1 + 0 * action
            return tf.where((state == 4) & (culprit == "env"), np.nan, state), state[:, 0], state[:, 0] > 9, {}

    class Broken(PPO):
        def policy(self, obs, noise, mask):
            columns = super().policy(obs, noise, mask)
            return columns | {"action": tf.where(obs == 4, np.nan, columns["action"])}

    message = {"env": "NaN or infinite observation at step 9", "agent": "agent: act.* NaN or infinite at step 12"}
    with pytest.raises(pm.ParmodError, match=message[culprit]):
        small_job(Breaking, Broken, **SHAPE).run("run")


@pytest.mark.without_xla
@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("ppo", {"memory": "gru", "memory_size": 4, "previous_reward": True, "log_info": LOGGED}),
        ("dqn", {"warmup_steps": 10, "batch_size": 8, "updates_per_round": 1}),
    ],
)
def test_a_resume_within_episodes_is_exact(agent, settings):
    assert_resumes_exactly(small_job(Corridor, agent, **SHAPE | settings), [30], 60)


@pytest.mark.without_xla
def test_an_unseeded_table_makes_a_resume_inexact():
    class Windy(Homing):
        def __init__(self):
            self.wind = np.random.default_rng().random(1, "f")

        def observe(self, state):
            return state + self.wind

    (job := small_job(Windy, "ppo", **SHAPE)).run("run", steps=30)
    assert not job.run("run", steps=60).exact and "it has other constants than before" in log_of()


@pytest.mark.without_xla
def test_a_value_that_changes_under_the_compiled_env_is_refused():
    level = {"wind": 0.0}

    class Windy(Homing):
        def observe(self, state):
            return state + level["wind"]

    with trial.running(small_job(Windy, "ppo", **SHAPE), Path("run")) as trainer:
        trainer.advance()
        level["wind"] = 1.0
        with pytest.raises(pm.UsageError, match=r"Windy.observe reads .*level.*, which has changed"):
            trainer.advance()


@pytest.mark.without_xla
def test_a_changed_state_starts_new_episodes():
    job = small_job(Homing, "ppo", **SHAPE)
    job.run("run", steps=30)

    def reset(self, count, seed):
        return Homing.reset(self, count, seed), tf.zeros(count)

    members = {"reset": reset, "observe": lambda _, state: state[0]}
    members["step"] = lambda _, state, *rest: (state, state[1], state[1] > 0, {})
    summary = small_job(type("Homing", (Homing,), members), "ppo", **SHAPE).run("run", steps=60, allow_changes=True)
    assert not summary.exact and "its state is laid out otherwise" in log_of()


@pytest.mark.without_xla
def test_a_wrapped_one_is_stepped_env_by_env():
    pm.register("preprocessor", "doubled", lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward))
    job = small_job(Homing, "ppo", preprocessors=["doubled"], **SHAPE)
    [(batch, *_)] = rollouts(job, count=1)
    np.testing.assert_allclose(batch["reward"], -2 * np.abs(batch["next_obs"][..., 0]))
    assert "it has Gymnasium wrappers" in log_of()
    assert_resumes_exactly(job, [30], 90)


def test_as_gymnasium_passes_gymnasiums_checks():
    from gymnasium.utils.env_checker import check_env

    env = Corridor().as_gymnasium()
    env.action_space = gym.spaces.Discrete(2)  # whose samples the mask allows
    check_env(env, skip_render_check=True)
    obs, info = env.reset(seed=1)
    assert env.step(1)[0]["place"] == obs["place"] + 1
    assert info["action_mask"].tolist() == [obs["place"] > 1, 1, 1]


@pytest.mark.without_xla
def test_evaluations_of_two_policies_begin_alike_in_all_episodes():
    class Started(Homing):
        def step(self, state, action, seed):
            return state, state[:, 0] * 0, action[:, 0] * state[:, 0] > 0, {"start": state[:, 0]}

    scores = []
    for seed in (0, 1):
        small_job(Started, "ppo", seed=seed, **SHAPE).run(f"run{seed}", steps=30)
        scores.append(pm.evaluate(f"run{seed}", episodes=25, seed=5, log_info={"start": "last"}))
    assert scores[0]["lengths"] != scores[1]["lengths"]
    assert scores[0]["info"] == scores[1]["info"] and len(set(scores[0]["info"]["start"])) == 25


@pytest.mark.slow
@pytest.mark.without_xla
def test_eval_video_collect_export_and_check(cli):
    job = small_job(Corridor, "ppo", jobdir="run", steps=30, **SHAPE)
    job.run()
    scores = pm.evaluate("run", episodes=1, log_info={"place": "last"})
    assert pm.evaluate("run", Corridor(), episodes=1)["returns"] == scores["returns"]
    assert cli("eval", "run", "--episodes", 1, "--video", "walk.gif", job=job)[0] == 0
    assert imageio.mimread("walk.gif")[-1][0, 0, 0] == 50 * scores["info"]["place"][0]
    assert pm.collect("run", "data", episodes=12, job=job)["episodes"] == 12
    assert cli("export", "run", "--out", "policy", job=job)[0] == 0
    assert '"mask"' in Path("policy/policy.json").read_text()
    status, out, err = cli("check", job=job)
    assert status == 0, out + err


@pytest.mark.slow
def test_an_env_may_make_tensors_as_it_is_built():
    script = """
import tensorflow as tf, parmod as pm
from parmod.runtime.config.resolved import resolve
from tests.support.tensor_envs import Homing

class Table(Homing):
    def __init__(self):
        self.table = tf.constant([1.0])

resolve(pm.Job(Homing, {"agent": "ppo"}, threads=5))
print(tf.config.threading.get_intra_op_parallelism_threads())
resolve(pm.Job(Table, {"agent": "ppo"}, threads=3))
print(tf.config.threading.get_intra_op_parallelism_threads())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split() == ["0", "3"]

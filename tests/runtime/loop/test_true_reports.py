"""Returns, the best checkpoint, `exact`, JSON and lineage say what happened."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.envs import Ramp, SelfSavingWalk, Walk
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear, recorder


class Paid(Walk):
    def __init__(self, pay=1.0, **_unused):
        self.pay = pay

    def reward(self, action):
        return self.pay


def halved(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward / 2)


def combined(parts, combine):
    return halved(gym.wrappers.TransformReward(Paid(parts), combine))


def warnings_in(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)


@pytest.mark.parametrize(
    ("env", "settings", "reported"),
    [
        (lambda: halved(Paid()), {}, 1),
        (lambda: halved(Paid()), {"returns": "wrapped"}, 0.5),
        (lambda: gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(Paid(4)), 0.5, 0.5), {}, 4),
        (lambda: combined(np.array([3.0, -2.0]), np.sum), {}, 1),
        (lambda: combined({"sales": 3, "costs": -2}, lambda parts: sum(parts.values())), {}, 1),
        (lambda num_envs: vector.ClipReward(SyncVectorEnv([Paid] * num_envs), 0, 0.5), {"vector": True}, 1),
        (lambda num_envs: SyncVectorEnv([lambda: halved(Paid())] * num_envs), {"vector": True}, 1),
        (lambda num_envs: AsyncVectorEnv([lambda: halved(Paid())] * num_envs), {"vector": True}, 1),
    ],
)
def test_returns_are_the_tasks_own_and_modules_learn_from_the_wrapped_rewards(env, settings, reported):
    seen = []
    job = small_job(env, others={"log": recorder(seen)}, envs_per_worker=2, eval_every=100, log_every=100, **settings)
    job.run("job", steps=50), job.run("job", steps=100)
    line = metrics("job")[-1]
    assert line["episode_return"] == pytest.approx(reported * line["episode_length"])
    assert line["eval_return"] == pytest.approx(reported * line["eval_length"])
    assert all((batch["reward"] == 0.5).all() for batch, _ in seen) and JobFolder("job").summary().exact


@pytest.mark.parametrize(
    "env",
    [
        lambda num_envs: vector.NormalizeObservation(SyncVectorEnv([Ramp] * num_envs)),
        lambda num_envs: SyncVectorEnv([lambda: gym.wrappers.NormalizeObservation(Ramp())] * num_envs),
        lambda num_envs: AsyncVectorEnv([lambda: gym.wrappers.NormalizeObservation(Ramp())] * num_envs),
    ],
)
def test_a_vector_envs_statistics_reach_evaluation_and_outlast_an_inexact_resume(cli, env):
    firsts = []

    class Watching(Linear):
        def act(self, obs, ctx):
            firsts.append(obs[0, 0])
            return super().act(obs, ctx)

    job = small_job(env, Watching, jobdir="job", vector=True, envs_per_worker=2, max_replay_steps=9)
    job.run(steps=900)
    for argv in (["eval"], ["--steps", 910]):
        firsts.clear()
        assert cli(*argv, job=job)[0] == 0
        assert firsts[0] == pytest.approx(-3, abs=0.15)  # the mean is 9 and the deviation 3


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_a_score_that_is_no_number_is_never_the_best_and_never_reaches_json(cli):
    class Risky(Linear):
        def act(self, obs, ctx):
            return {"action": np.full(len(obs), int(ctx.greedy and ctx.env_steps != 20))}

    class Cliff(Walk):
        def reward(self, action):
            return np.nan if action else 1.0

    job = small_job(Cliff, Risky, jobdir="job", eval_every=10, steps=30)
    assert "NaN or infinite reward in evaluation" in cli(job=job)[2]
    assert strict(cli("inspect", "--json", job=job)[1])["best"]["env_steps"] == 20
    assert strict(cli("eval", "--json", job=job)[1])["mean_return"] is None


def test_infinite_settings_are_stored_as_json_and_come_back(cli):
    class Unbounded(Linear):
        @dataclass(frozen=True)
        class Config:
            lr: float = 0.1
            limits: tuple[float, ...] = (1.0,)
            floor: float = 0.0

    given, seen = {"far": np.inf, "odd": [np.nan], "box": np.array([-np.inf])}, []
    job = small_job(
        lambda **kwargs: seen.append(kwargs) or Walk(), Unbounded, env_kwargs=given, floor=-np.inf, limits=[np.inf]
    )
    job.run("job", steps=5), job.run("job", steps=10)
    assert cli("resume", "job", "--steps", 15, job=job)[0] == 0
    for path in Path("job").rglob("*.json"):
        strict(path.read_text())
    assert {repr(kwargs) for kwargs in seen} == {repr(given)}
    assert pm.load("job", job=job).config == Unbounded.Config(limits=(np.inf,), floor=-np.inf)


@pytest.mark.parametrize(
    ("change", "best"), [({"env_kwargs": {"pay": 1.0}}, 2), ({"eval_max_steps": 1}, 10), ({"lr": 1}, 20)]
)
def test_the_best_is_forgotten_when_the_task_changes(change, best):
    job = small_job(Paid, env_kwargs={"pay": 10.0}, eval_every=10, eval_max_steps=2)
    job.run("job", steps=20)
    summary = job.run("job", steps=40, allow_changes=True, **change)
    assert summary.best["mean_return"] == best and summary.exact == ("eval_max_steps" in change)


class Forgetful(SelfSavingWalk):
    def get_state(self):
        return self.left, self.episodes

    def set_state(self, state):
        self.left, self.episodes = state


class Curriculum(Walk):
    """Its count of episodes has no effect yet."""

    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        return super().reset(**arguments)


class Tally(Curriculum):
    transient = ("episodes",)


class Diary(Walk):
    """Keeps objects, which are no plain data."""

    entries = ()

    def reset(self, **arguments):
        self.entries = (*self.entries, Paid(len(self.entries)))
        return super().reset(**arguments)


class OtherMeaning(Walk):
    def get_state(self):
        return self.left, self.position

    def set_state(self, left, position):
        self.left, self.position = left, position


@pytest.mark.parametrize(
    ("env", "settings", "missed"),
    [
        (Forgetful, {}, None),
        (Forgetful, {"replay_envs": False}, None),
        (Curriculum, {}, None),
        (Diary, {}, "Diary.entries"),
        (Tally, {}, None),
        (OtherMeaning, {}, None),
    ],
)
def test_a_resume_is_exact_only_if_the_env_got_everything_back(caplog, env, settings, missed):
    job = small_job(env, **settings)
    job.run("job", steps=30)
    resumed = job.run("job", steps=60)
    assert resumed.exact == (missed is None)
    assert (
        f"did not get back {missed}" in warnings_in(caplog)
        if missed
        else resumed.digest == job.run("b", steps=60).digest
    )


@pytest.mark.parametrize(
    ("answer", "steps"),
    [(True, 10), (np.True_, 10), (1, 100), ("yes", 100), (np.ones(2), 100)],
)
def test_only_a_boolean_from_a_callback_ends_a_job(answer, steps):
    assert small_job(callbacks=[lambda line: answer]).run("job").env_steps == steps


def test_a_job_that_a_callback_ended_stays_finished_until_the_callback_changes():
    def until(steps):
        return small_job(callbacks=[lambda line: line["env_steps"] >= steps])

    summaries = [job.run("job") for job in (until(30), until(30), until(50), small_job())]
    assert [(own.status, own.env_steps) for own in summaries] == [("finished", steps) for steps in (30, 30, 50, 100)]
    assert summaries[-1].digest == small_job().run("unbroken").digest and summaries[-1].exact

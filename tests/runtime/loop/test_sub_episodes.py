"""The ends of a called module's sub-episodes, where they fall between two batches."""

import numpy as np
import pytest

import parmod as pm
from parmod.agents import PPO
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import nest
from tests.support.hierarchies import Clock, Idle, Keeper

SHAPE = {"rollout_steps": 4, "eval_every": 0}


class TakesABreak(Idle):
    """`sub` acts at all times but 4."""

    delegates_to = ("sub",)

    def act(self, obs, ctx):
        ctx.call("sub", obs, obs[:, 2] != 4)
        return super().act(obs, ctx)


def test_a_sub_episode_is_reported_though_no_row_is_left_to_mark_its_end():
    rows, reported = [], []

    class Spy(PPO):
        def store_transitions(self, batch, info):
            rows.extend(batch["obs"][..., 2].ravel())
            reported.extend((episode.total_reward, episode.length) for episode in info.episodes)

        def train(self):
            return {}

    sub = pm.module(Spy, spec=lambda env: env.with_spaces(num_envs=2))
    pm.Job(Clock, {"agent": TakesABreak, "sub": sub}, envs_per_worker=6, steps=2_400, **SHAPE).run("job")
    assert 0 <= rows.count(3) - reported.count((1 + 2 + 3 + 4, 4)) <= 6 < rows.count(3) / 40


@pytest.mark.slow
def test_another_workers_steps_begin_anew_also_after_a_termination():
    job = pm.Job(Clock, {"agent": TakesABreak, "sub": Keeper}, mode="async", workers=2, local_workers=1, **SHAPE)
    job.run("job", steps=1_500, rollout_steps=5)
    steps = nest.concatenate(Trained.open("job", job=job).modules["sub"].batches)
    is_resumed = steps["terminated"][:-1] & ~np.isin(steps["obs"][1:, :, 2], (0, 5))
    assert is_resumed.any() and (steps["first"][1:] == (steps["terminated"] | steps["truncated"])[:-1]).all()

"""Every pair of features in one job, against rows that were worked out by hand."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.agents import DQN
from parmod.testing import check_job
from parmod.utils import nest
from tests.support.jobs import with_ramps_of
from tests.support.streams import COMBINATIONS, FEATURES, end_of, episodes_in, job_with

pytestmark = [pytest.mark.without_xla, pytest.mark.slow]
# The runner, the time, the action, the reward, the time reached, and how the step ended.
OWN_EPISODES = [
    [(1, 0, 0, -8, 1, ""), (1, 1, 1, -7, 2, ""), (1, 2, 2, -6, 3, "terminated")],
    [
        (1, 0, 0, -8, 1, ""),
        (1, 1, 1, -7, 2, ""),
        (1, 2, 2, -6, 3, ""),
        (1, 3, 0, -5, 4, ""),
        (1, 4, 1, -4, 5, "truncated"),
    ],
    [(2, 0, 0, -8, 1, ""), (2, 1, 1, -7, 2, "terminated")],
]
CALLED_EPISODES = [
    [(1, 1, 1, -7, 2, ""), (1, 2, 2, -6, 3, "terminated")],
    [(1, 1, 1, -7, 2, ""), (1, 2, 2, -6, 3, "truncated")],
    [(2, 1, 1, -7, 2, "terminated")],
]
REFUSALS = {("dataset", "async"): "mode is about collecting from envs", ("calls", "export"): "calls other modules"}


def note(kind, batch):
    """In a file, since in async mode a called module learns in another process."""
    with Path(kind).open("ab") as file:
        pickle.dump(nest.map_nest(np.array, batch), file)


def noted(kind):
    with Path(kind).open("rb") as file:
        while file.peek():
            yield pickle.load(file)


class Spy(DQN):
    def store_transitions(self, batch, info):
        if info.round:
            note("got", batch)
        super().store_transitions(batch, info)

    def update(self, batches, lr):
        note("drawn", batches)
        return super().update(batches, lr)


def as_tuples(episode):
    return [
        (*row["obs"]["observation"], row["action"], row["reward"], row["next_obs"]["observation"][1], end_of(row))
        for row in episode
    ]


def assert_gets_its_rows(features):
    expected = (CALLED_EPISODES if "calls" in features else OWN_EPISODES)[: 3 if "team" in features else 2]
    episodes = episodes_in(noted("got"))
    assert len(episodes) > 20
    assert sorted({tuple(as_tuples(episode)) for episode in episodes}) == sorted(map(tuple, expected))
    for episode in episodes:
        assert [row["first"] for row in episode] == [True] + [False] * (len(episode) - 1)
        assert all(row["mask"] == np.eye(3)[row["action"]].tolist() for row in episode)
        if "memory" in features:  # the carry begins with a 1 and the action before
            assert [row["carry"][:2] for row in episode] == [[0, 0], *([1, row["action"]] for row in episode[:-1])]


def assert_replays_two_steps(features):
    """Also across batches, and with hindsight for the goal that each has got."""
    time, reached, goal, reward = (
        np.concatenate([pick(batch).ravel() for batch in noted("drawn")])
        for pick in (
            lambda batch: batch["obs"]["achieved_goal"],
            lambda batch: batch["next_obs"]["achieved_goal"],
            lambda batch: batch["obs"]["desired_goal"],
            lambda batch: batch["reward"],
        )
    )
    np.testing.assert_allclose(reward, -abs(time + 1 - goal) - 0.99 * (reached - time - 1) * abs(time + 2 - goal), 1e-6)
    assert set(reached - time) == {1, 2} and (goal != 9).any() == ("hindsight" in features)


def train_and_use(features, cli):
    job = job_with(features, Spy)
    unbroken = job.run("unbroken")
    assert_gets_its_rows(features)
    assert_replays_two_steps(features)
    assert set(pm.evaluate("unbroken", episodes=6, job=job)["lengths"]) == {3, 5}
    job = with_ramps_of(job, unbroken.env_steps)
    job.run("resumed", steps=unbroken.env_steps * 3 // 5)
    resumed = job.run("resumed")
    assert resumed.env_steps == unbroken.env_steps
    assert "async" in features or (resumed.exact and resumed.digest == unbroken.digest)
    if "export" in features:
        status, _, errors = cli("export", "unbroken", job=job)
        if status:
            raise pm.UsageError(errors)


@pytest.mark.parametrize("pair", list(itertools.combinations(FEATURES, 2)), ids=" and ".join)
def test_every_pair_works_but_two(pair, cli):
    if pair in REFUSALS:
        with pytest.raises(pm.UsageError, match=REFUSALS[pair]):
            train_and_use(pair, cli)
    else:
        train_and_use(pair, cli)


@pytest.mark.parametrize("name", COMBINATIONS)
def test_three_features_work_together_and_pass_the_checks(name, cli):
    train_and_use(COMBINATIONS[name], cli)
    assert check_job(job_with(COMBINATIONS[name])) == []

"""What outlives an episode in an env's plain attributes comes back with a resume."""

import enum
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from parmod.envs.restore.attributes import Attributes
from parmod.utils import archive
from tests.support.envs import CountingWalk, Walk
from tests.support.jobs import assert_resumes_exactly, contents, metrics, small_job
from tests.support.modules import recorder


class Phase(enum.Enum):
    EASY, HARD = 1, 2


@dataclass
class Stage:
    bonus: float
    visits: int = 0


class School(Walk):
    """Each of its attributes enters the reward."""

    def __init__(self):
        self.counts, self.seen, self.recent = np.zeros(2), defaultdict(int), deque(maxlen=3)
        self.tally, self.stages, self.phase = Counter(), [Stage(0.0), Stage(5.0)], Phase.EASY
        self.stage, self.is_odd = self.stages[0], False
        self.rngs_used, self.numpy, self.python = 0, np.random.RandomState(0), random.Random(0)

    def reset(self, **arguments):
        self.is_odd = not self.is_odd
        self.stage, self.phase = self.stages[self.is_odd], Phase(1 + self.is_odd)
        self.stage.visits += 1
        return super().reset(**arguments)

    def reward(self, action):
        self.counts[action] += 1
        self.seen[self.left] += 1
        self.tally[int(action)] += 1
        self.recent.append(self.position)
        parts = self.counts[0], self.seen[self.left], self.tally[1], sum(self.recent), self.phase.value
        return (sum(parts) + self.stage.bonus + self.stage.visits + self.numpy.rand() + self.python.random()) / 100


class Heavier(gym.Wrapper):
    """A curriculum that keeps its state in a library's env."""

    def reset(self, **arguments):
        self.unwrapped.gravity += 1
        return self.env.reset(**arguments)


class Lazy(CountingWalk):
    is_ready = False

    def reset(self, **arguments):
        if not self.is_ready:
            self.is_ready, self.pay = True, lambda: self.episodes / 10
        return super().reset(**arguments)

    def reward(self, action):
        return self.pay()


@pytest.mark.parametrize("env", [School, Lazy, lambda: Heavier(gym.make("CartPole-v1"))])
def test_a_resume_ends_with_the_bits_of_an_unbroken_run(env):
    assert_resumes_exactly(small_job(env, envs_per_worker=2, rollout_steps=2), [4, 60, 64, 100], 160)


@pytest.mark.parametrize("kind", [None, SyncVectorEnv, AsyncVectorEnv])
def test_a_curriculum_goes_on_where_its_episode_cannot(kind):
    env, seen = (lambda num_envs: kind([CountingWalk] * num_envs)) if kind else CountingWalk, []
    job = small_job(env, others={"log": recorder(seen)}, vector=bool(kind), replay_envs=False)
    job.run("job", steps=100)
    reached = seen[-1][0]["reward"][-1, 0]
    seen.clear()
    job.run("job", steps=105)
    assert reached > 5 and seen[0][0]["reward"][0, 0] == reached + 1


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({}, {"workers": 2}),
        ({"vector": True}, {"envs_per_worker": 2}),
        pytest.param({"mode": "async"}, {}, marks=pytest.mark.slow),
    ],
)
def test_new_envs_go_on_from_the_old_ones_attributes(settings, change):
    env = (lambda num_envs: SyncVectorEnv([CountingWalk] * num_envs)) if "vector" in settings else CountingWalk
    job = small_job(env, rollout_steps=100, log_every=100, **settings)
    job.run("job", steps=100), job.run("job", steps=200, allow_changes=True, **change)
    first, second = (line["episode_return"] / line["episode_length"] for line in metrics("job"))
    assert second > first + 5  # a step pays the count of episodes, and 100 steps make 9 or more


def test_a_vector_env_is_exact_again_after_a_resume_that_was_not():
    def job(folder, stops):
        vector = small_job(lambda num_envs: SyncVectorEnv([School] * num_envs), vector=True, max_replay_steps=60)
        return [vector.run(folder, steps=steps) for steps in stops][-1]

    assert job("once", [70, 110]).digest == job("twice", [70, 90, 110]).digest


def test_only_what_has_changed_is_stored():
    env = School()
    env.prices = np.zeros(1_000_000)
    attributes = Attributes(env)
    env.reset(seed=0)
    assert len(archive.to_bytes(attributes.get_state())) < 30_000


def test_checksums_of_earlier_checkpoints_are_still_compared():
    env = CountingWalk()
    attributes = Attributes(env)
    attributes.set_state({"CountingWalk.episodes": 2212294583})  # of 1
    assert attributes.restore() == ["CountingWalk.episodes"]
    env.reset(seed=0)
    assert attributes.restore() == []


class Client(CountingWalk):
    def __init__(self, api_key):
        self.k, self.options, self.sent = api_key, {"api_key": api_key, "level": 0}, None

    def reset(self, **arguments):
        assert self.options["api_key"] == self.k
        self.options["level"] += 1
        self.sent, self.token = f"signed with {self.k}".encode(), f"issued-{self.episodes}"
        return super().reset(**arguments)

    def reward(self, action):
        return self.options["level"] / 10


class SavingClient(Client):
    def get_state(self):
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def set_state(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("env", [Client, SavingClient])
def test_secrets_stay_out_of_checkpoints_and_in_the_env(env):
    assert_resumes_exactly(small_job(lambda: env("opensesame")), [50], 100)
    written = b"".join(contents("resumed").values())
    assert b"opensesame" not in written and b"issued-" not in written


def test_words_are_no_secrets_and_a_secret_that_is_gone_leaves_no_placeholder():
    old, new = Walk(), Walk()
    attributes, restoring = Attributes(old), Attributes(new)
    old.tokens, old.password = ["ab", "cd"], "opensesame"
    restoring.set_state(attributes.get_state())
    assert restoring.restore() == ["Walk.password"]
    assert vars(new) == {"tokens": ["ab", "cd"]}

"""Called modules on a dataset, and a dataset's lanes."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import parmod as pm
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import archive, nest
from tests.support.datasets import Slide, numbered, write_flat
from tests.support.hierarchies import Idle, Keeper
from tests.support.jobs import small_job
from tests.support.modules import recorder
from tests.support.streams import SHAPE, HandsOver, Obeys, Relay, episodes_in, recorded

LENGTHS = [3, 2, 4, 5, 1, 6, 2]


@pytest.mark.parametrize("width", [2, 3, 10])
def test_lanes_hold_whole_episodes_and_can_be_taken_up_anywhere(width):
    seen, path = [], write_flat("a.npz", numbered(LENGTHS))
    job = small_job(Slide, others={"seen": recorder(seen)}, dataset=path, rollout_steps=4, envs_per_worker=width)
    job.run("unbroken", steps=30)
    unbroken = [batch for batch, _ in seen]
    for episode in episodes_in(unbroken):
        number = episode[0]["obs"][0]
        assert [row["obs"] for row in episode] == [[number, time] for time in range(LENGTHS[int(number)])]
    seen.clear()
    for steps in (1, 7, 22, 30):
        job.run("resumed", steps=steps)
    assert archive.digest([batch for batch, _ in seen]) == archive.digest(unbroken)


class Manages(Obeys):
    delegates_to = ("manager",)

    def act(self, obs, ctx):
        ctx.call("manager", obs, obs["observation"][:, 1] % 3 == 0, hold=True)
        return super().act(obs, ctx)


def managed(**view):
    manager = pm.module(Keeper, spec=lambda env: env.with_spaces(action=Discrete(9)), **view)
    return pm.Job(Relay, {"agent": Manages, "manager": manager}, dataset=recorded(Relay), steps=5, **SHAPE)


def test_a_managers_actions_must_come_from_its_view():
    with pytest.raises(pm.UsageError, match="actions of manager are not sent to the env as they are"):
        managed().run("refused")
    job = managed(view=lambda batch: {"action": batch["action"] + 5})
    job.run("job")
    episodes = episodes_in(Trained.open("job", job=job).modules["manager"].batches)
    assert {tuple((row["action"], row["reward"]) for row in episode) for episode in episodes} == {
        ((5, -21),),
        ((5, -21), (5, -9)),
    }


def test_a_caller_that_changes_its_mind_is_refused():
    class Fickle(HandsOver):
        rounds = 0

        def train(self):
            self.rounds += 1

        def act(self, obs, ctx):
            action = Obeys.act(self, obs, ctx)["action"]
            ctx.call("sub", obs, obs["observation"][:, 1] <= self.rounds)
            return {"action": action}

    with pytest.raises(pm.UsageError, match="The steps that sub is given change as the job learns"):
        pm.Job(Relay, {"agent": Fickle, "sub": Obeys}, dataset=recorded(Relay), steps=5, **SHAPE).run("job")


@pytest.mark.without_xla
def test_a_called_modules_buffer_is_prefilled_with_its_own_steps():
    held = []

    class Spy(pm.lookup("module", "dqn")):
        def store_transitions(self, batch, info):
            held.extend([batch] * (not info.round))

    sub = pm.module(Spy, prefill=recorded(Relay), hidden=[2])
    pm.Job(Relay, {"agent": HandsOver, "sub": sub}, steps=1, **SHAPE).run("job")
    assert nest.concatenate(held)["obs"]["observation"][..., 1].T.tolist() == [[1, 2] * 6] * 2


def test_an_agent_with_a_carry_of_its_own_gets_the_first_one():
    class Remembers(Keeper):
        def initial_carry(self):
            return {"count": np.full(2, 7)}

        act = Idle.act

    job = pm.Job(Relay, {"agent": Remembers}, dataset=recorded(Relay), steps=1, **SHAPE)
    job.run("job")
    assert pm.load("job", job=job).batches[0]["carry"]["count"].tolist() == [[[7, 7]] * 2] * 4

import numpy as np
import pytest

import parmod as pm
from parmod.runtime.trained.trained_job import Trained
from parmod.runtime.workers.opponent_pool import Pool
from parmod.utils import archive
from tests.support.hierarchies import Idle
from tests.support.jobs import assert_resumes_exactly, metrics
from tests.support.teams import Hands


class Ageing(Idle):
    """Its action is the number of its updates, so a reward in Hands tells how much older its opponent is."""

    replica_scopes = ("age",)

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.age, self.moves = 0, []

    def act(self, obs, ctx):
        return {"action": np.full(len(obs), self.age)}

    def store_transitions(self, batch, info):
        self.moves += np.stack([batch["action"], batch["reward"]], -1).reshape(-1, 2).tolist()

    def train(self):
        self.age += 1


def ageing(**settings):
    shape = {"envs_per_worker": 4, "rollout_steps": 4, "steps": 1600, "eval_every": 0, "log_every": 1}
    return pm.Job(Hands, {"agent": Ageing}, **shape | {"self_play": 0.5, "pool_size": 3, "pool_every": 160} | settings)


def test_the_pool_keeps_the_newest_versions_in_their_places():
    pool, held = Pool(3, 10), []
    for steps in range(0, 50, 4):
        pool.add_if_due(steps, dict)
        held.append(pool.versions)
    assert [own["env_steps"] for own in pool.versions] == [32, 40, 20] and len(held[0]) == 1
    smaller = Pool(2, 10)
    smaller.restore(pool.versions)
    assert [own["env_steps"] for own in smaller.versions] == [32, 40]


def test_one_side_learns_against_the_versions_in_the_pool():
    job = ageing()
    job.run("run")
    trained = Trained.open("run", job=job)
    ages, leads = np.array(trained.modules["agent"].moves).T
    assert leads.min() == 0  # a frozen version's own moves, which would be paid less, are not learned from
    # Half of the episodes give 4 moves against the pool, and the others 8 against itself.
    assert 0.25 < (leads > 0).mean() < 0.4
    pool = archive.from_bytes(trained.states["agent.npz"])["pool"]
    assert sorted(own["env_steps"] for own in pool) == [1120, 1280, 1440]
    kept = sorted(own["others"]["age"] for own in pool)
    assert sorted(set((ages - leads)[(ages > kept[-1]) & (leads > 0)])) == kept
    lines = [line for line in metrics("run")[20:] if "agent/pool_return" in line]
    assert len(lines) > 60 and min(line["agent/pool_return"] for line in lines) >= 0 < lines[-1]["agent/pool_return"]
    assert {line["episode_return"] for line in lines} == {0}


@pytest.mark.parametrize("settings", [{"rollout_steps": 3, "workers": 2, "lag": 1}, {"policies": {"*": "own"}}])
def test_the_pool_and_the_opponents_of_episodes_under_way_resume_exactly(settings):
    assert_resumes_exactly(ageing(pool_every=48, **settings), [48, 240], 480)


@pytest.mark.slow
def test_processes_give_the_same_digest():
    job = ageing(workers=2, pool_every=48, steps=320, policies={"*": "own"})
    assert job.run("process", placement="process").digest == job.run("inline").digest


class Drawing(Ageing):
    def act(self, obs, ctx):
        return {"action": self.rng.integers(1000, size=len(obs))}


def test_so_do_the_generators_of_frozen_versions():
    job = ageing(self_play=1)
    job.modules = {"agent": pm.module(Drawing)}
    assert_resumes_exactly(job, [48], 160)


def test_a_resume_may_shrink_the_pool_or_end_self_play():
    ageing().run("run", steps=800)
    assert ageing(pool_size=1).run("run", steps=1200, allow_changes=True).status == "finished"
    ageing(self_play=0).run("run", allow_changes=True)
    assert "agent/pool_return" not in metrics("run")[-1]


def test_settings_that_cannot_act_are_named(caplog):
    ageing(self_play=0).run("none", steps=16)
    assert "There is no pool, so pool_size is not used" in caplog.text
    with pytest.raises(pm.UsageError, match="Only one side has a policy, so self_play has no opponent"):
        ageing(policies={"player_0": "agent", "player_1": "random"}).run("alone", steps=16)
    with pytest.raises(pm.UsageError, match="self_play is for an env with several agents, and CartPole-v1 is no"):
        pm.Job("CartPole-v1", {"agent": Idle}, self_play=0.5).run("single")

import gymnasium as gym
import numpy as np
import pytest

import parmod as pm
from parmod.utils import nest
from tests.support.envs import Walk
from tests.support.jobs import assert_resumes_exactly, small_job

SHAPE = {"envs_per_worker": 3, "rollout_steps": 5, "steps": 150, "eval_every": 0, "tensorboard": False}


class Counting(pm.Agent):
    """Its carry counts the episode's steps and sums its rewards, in place."""

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.batches = []

    def initial_carry(self):
        return {"steps": 0, "paid": 0.0}

    def act(self, obs, ctx):
        ctx.carry["steps"] += 1
        ctx.carry["paid"] += ctx.reward
        return {"action": ctx.rng.integers(2, size=len(obs)), "paid": ctx.carry["paid"]}

    def store_transitions(self, batch, info):
        self.batches.append(nest.map_nest(np.array, batch))

    def train(self):
        pass


def batches_of(job):
    return pm.load(job.run("job"), job=job).batches


def next_step_walks(num_envs):
    return gym.vector.SyncVectorEnv([Walk] * num_envs)


@pytest.mark.parametrize(
    "changes",
    [
        {"env": Walk, "workers": 2},
        {"env": next_step_walks, "vector": True},
        pytest.param({"mode": "async"}, marks=pytest.mark.slow),
    ],
)
def test_a_batch_has_each_episodes_start_and_the_carry_that_act_was_given(changes):
    batch = nest.concatenate(batches_of(small_job(agent=Counting, **SHAPE | changes)))
    assert batch["first"][0].all() and (batch["first"][1:] == batch["terminated"][:-1]).all()
    steps = paid = 0
    for time, first in enumerate(batch["first"]):
        steps, paid = steps * ~first, paid * ~first
        assert (batch["carry"]["steps"][time] == steps).all() and (batch["paid"][time] == paid).all()
        steps, paid = steps + 1, paid + batch["reward"][time]


def test_the_last_reward_survives_a_stop():
    assert_resumes_exactly(small_job(agent=Counting, **SHAPE), [15, 45], 75)


def test_an_agents_own_columns_keep_those_names():
    class Own(Counting):
        def act(self, obs, ctx):
            return super().act(obs, ctx) | {"first": np.full(3, 7), "carry": np.full(3, 8)}

    [batch] = batches_of(small_job(agent=Own, **SHAPE | {"steps": 15}))
    assert (batch["first"] == 7).all() and (batch["carry"] == 8).all()


def test_an_off_policy_agent_chooses_its_columns_and_its_samples():
    seen = []

    class Replaying(Counting, pm.OffPolicyAgent):
        replayed_columns = ("carry", "paid")
        store_transitions, train = pm.OffPolicyAgent.store_transitions, pm.OffPolicyAgent.train

        def update(self, batches, lr):
            seen.append(batches)
            return {}

    class InSequences(Replaying):
        def draw_from_replay(self, updates, beta):
            return self._buffer.sample_sequences(2, 4, updates)

    class Misspelt(Replaying):
        replayed_columns = ("piad",)

    small_job(agent=Replaying, **SHAPE | {"steps": 1005}).run("rows")
    assert seen[0]["carry"]["steps"].shape == (1, 256) and (seen[0]["paid"] >= seen[0]["carry"]["paid"]).all()
    small_job(agent=InSequences, **SHAPE | {"steps": 1005}).run("sequences")
    assert (np.diff(seen[1]["carry"]["steps"]) == seen[1]["valid"][..., 1:]).all()
    with pytest.raises(pm.UsageError, match="Did you mean 'paid'"):
        small_job(agent=Misspelt, **SHAPE).run("misspelt")
    Misspelt.replayed_columns = ()
    small_job(agent=Misspelt, **SHAPE).run("edited")
    Misspelt.replayed_columns = ("carry",)
    with pytest.raises(pm.UsageError, match="which the restored buffer lacks"):
        small_job(agent=Misspelt, **SHAPE).run("edited", steps=300, allow_changes=True)


def test_act_cannot_change_a_batchs_rewards_through_its_context():
    class Scaling(Counting):
        def act(self, obs, ctx):
            ctx.reward *= 0.1
            return super().act(obs, ctx)

    batch = nest.concatenate(batches_of(small_job(agent=Scaling, **SHAPE)))
    assert (batch["reward"] == batch["action"]).all()


def test_one_number_may_stand_for_a_whole_initial_carry():
    class Spreading(Counting):
        def initial_carry(self):
            return 1.0

        def act(self, obs, ctx):
            ctx.carry = ctx.carry.reshape(3, -1) + obs
            return {"action": np.zeros(3, int)}

    [batch] = batches_of(small_job(agent=Spreading, **SHAPE | {"steps": 15}))
    assert (batch["carry"][0] == 1).all() and np.allclose(batch["carry"][1], 1 + batch["obs"][0])

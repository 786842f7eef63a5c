"""The setting memory with recorded data, with hindsight, and in PQN."""

import numpy as np
import pytest

import parmod as pm
from parmod.agents import BC, DQN, PPO, PQN
from parmod.modules.minibatches import STEPS
from parmod.utils import nest
from tests.support.datasets import Slide, numbered, write_flat
from tests.support.jobs import assert_resumes_exactly, metrics
from tests.support.streams import SHAPE, SMALL, HandsOver, Relay, recorded

pytestmark = pytest.mark.without_xla
MEMORY = {"memory": "gru", "memory_size": 3, "previous_reward": True}
SEQUENCES = {"sequence_length": 4, "burn_in": 2}


def drawn_by(cls, job_settings, **settings):
    """The observations and the `STEPS` of all its minibatches, as `[sequences, time, ...]`."""
    drawn = []

    class Spy(cls):
        def update(self, batches, lr):
            drawn.append(batches)
            return super().update(batches, lr)

    pm.Job(Relay, {"agent": pm.module(Spy, **MEMORY | SEQUENCES | settings)}, **SHAPE | job_settings).run("job")
    batches = nest.concatenate(drawn)
    steps = batches.pop(STEPS)
    rows = batches | {name: steps.pop(name) for name in ("last", "action_before_next_obs", "reward_before_next_obs")}
    rows = nest.map_nest(lambda column: column.reshape(len(column), 4, -1, *column.shape[2:]), rows)
    return nest.map_nest(lambda column: np.concatenate(column.swapaxes(1, 2)), (rows, steps))


@pytest.mark.parametrize("source", ["dataset", "prefill"])
def test_recorded_steps_have_their_previous_action_and_reward_and_no_hidden_state(source):
    if source == "dataset":
        rows, steps = drawn_by(BC, {"dataset": recorded(Relay), "steps": 8, "envs_per_worker": 1}, hidden=[4])
    else:
        shape = {"steps": 1, "envs_per_worker": 1, "rollout_steps": 1}
        rows, steps = drawn_by(DQN, shape, prefill=recorded(Relay), **SMALL | {"batch_size": 400})
    time = rows["obs"]["observation"][..., 1]
    assert set(time.ravel()) == {0, 1, 2, 3, 4} and not steps["carry"][..., 2:].any()
    assert (steps["carry"][:, 2:6, :2] == np.stack([time > 0, (time > 0) * ((time - 1) % 3)], -1)).all()
    assert (steps["previous_reward"][:, 2:6] == (time > 0) * (time - 9)).all()


def test_hindsight_gives_a_sequence_one_goal_for_each_episode_and_forgets_the_stored_state():
    rows, steps = drawn_by(DQN, {"steps": 160}, hindsight="future", clip_reward=True, **SMALL | {"batch_size": 64})
    time, goal = rows["obs"]["achieved_goal"][..., 0], rows["obs"]["desired_goal"][..., 0]
    is_relabelled, goes_on = goal[:, 0] != 9, time[:, 1:] > 0
    assert 0.7 < is_relabelled.mean() < 0.9 and ((goal != 9) == is_relabelled[:, None]).all()
    assert (goal[:, 1:] == goal[:, :-1])[goes_on].all() and (goal[:, 0] > time[:, 0]).all()
    assert (steps["obs"]["desired_goal"][:, :2, 0] == goal[:, :1]).all()  # the burn-in
    assert (steps["previous_reward"][:, 2:6] == -abs(time - goal) * (time > 0)).all()
    assert (rows["reward_before_next_obs"] == -abs(rows["next_obs"]["achieved_goal"][..., 0] - goal)).all()
    assert not steps["carry"][is_relabelled, :, 2:].any() and steps["carry"][~is_relabelled, :, 2:].any()


@pytest.mark.parametrize("name", ["bc", "cql", "iql", "td3bc"])
def test_an_offline_agent_with_a_memory_is_scored_and_resumes(name):
    path = write_flat("a.npz", numbered([7, 3, 9, 5] * 3))
    job = pm.Job(None, {"agent": name}, dataset=path, hidden=[4], batch_size=8, updates_per_round=2, eval_every=4)
    assert_resumes_exactly(job.with_settings(**MEMORY | SEQUENCES), [4], 8)
    line = metrics("resumed")[-1]
    assert np.isfinite(
        [line["heldout_loss"], line["heldout_loss" if name == "bc" else "agent/heldout_critic_loss"]]
    ).all()


@pytest.mark.parametrize(("name", "form"), [("td3", {}), ("ppo", {"activation": "tanh", "squash": False})])
def test_a_clone_hands_its_memory_on(name, form):
    path, memory = write_flat("a.npz", numbered([7, 3, 9])), MEMORY | {"memory": "lstm", "hidden": [4]}
    pm.Job(Slide, {"agent": "bc"}, dataset=path, steps=4, updates_per_round=4, batch_size=16, **memory | form).run(
        "clone"
    )
    online = pm.Job(Slide, {"agent": name}, steps=1, rollout_steps=1, envs_per_worker=1, eval_every=0)
    online.run("online", init_from="clone", **memory)
    first = pm.load("online", checkpoint=0)
    assert pm.evaluate(first)["returns"] == pytest.approx(pm.evaluate("clone")["returns"], rel=1e-4)
    with pytest.raises(pm.UsageError, match="Clone it by bc with memory=none"):
        online.run("forgetful", init_from="clone", hidden=[4])


def test_pqn_bootstraps_from_the_q_values_that_it_would_act_with():
    checked = []

    class Spy(PQN):
        def next_values(self, rollout):
            found = super().next_values(rollout)
            ctx = pm.Context(first=np.zeros(2, bool), mask=None)
            for time in range(3):
                ctx.carry, ctx.reward, ctx.mask = (
                    rollout[name][time + 1] for name in ("carry", "previous_reward", "mask")
                )
                with_gaps = self.estimate(nest.rows_at(rollout["obs"], time + 1), ctx)["q_values"].max(1)
                checked.extend(
                    np.stack([with_gaps, self.value_scale.to_env(found[time])], 1)[~rollout["first"][time + 1]]
                )
            return found

    pm.Job(
        Relay, {"agent": Spy}, steps=32, hidden=[4], normalize_obs=False, normalize_reward=False, **MEMORY | SHAPE
    ).run("job")
    assert len(checked) > 10 and np.ptp(checked) > 0.01
    np.testing.assert_allclose(*np.transpose(checked), atol=1e-4)


def test_the_rest_of_a_cut_episode_goes_on_from_its_stored_state():
    rests, errors = [], []

    class OnlyOne(HandsOver):
        def act(self, obs, ctx):
            ctx.call("sub", obs, [0])
            return {"action": np.zeros((len(obs), 1), np.float32)}

    class Spy(PPO):
        def learn_from_rollout(self, rollout, lr):
            rests.append(rollout["carry"][1:][rollout["first"][1:]].any())
            errors.extend(abs(column - rollout[name]).max() for name, column in self.recompute_columns(rollout).items())
            return {}

    sub = pm.module(Spy, memory="gru", memory_size=3, hidden=[4], normalize_obs=False)
    pm.Job("Pendulum-v1", {"agent": OnlyOne, "sub": sub}, steps=120, **SHAPE).run("job")
    assert any(rests) and max(errors) < 1e-6

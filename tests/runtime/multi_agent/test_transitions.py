"""What each policy receives, against transitions worked out by hand."""

import numpy as np
import pytest
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import parallel_to_aec

import parmod as pm
from parmod.runtime.trained.trained_job import Trained
from parmod.tuning.trainable import CodeBundle, JobTrial
from tests.support.hierarchies import Idle
from tests.support.jobs import assert_resumes_exactly, metrics
from tests.support.streams import end_of, episodes_in
from tests.support.teams import Central, Hands, Obedient, Shifts, StatefulShifts, Turns

# One episode of each agent: first, the time it saw, its reward, the time it saw next, and how the step ended.
SHIFTS = {
    "early_1": [(True, 0, 11, 1, ""), (False, 1, 12, 2, "terminated"), (True, 4, 15, 5, "truncated")],
    "late_2": [(True, 1, 22, 2, ""), (False, 2, 23, 3, ""), (False, 3, 24, 4, "terminated")],
    "boss_3": [(t == 0, t, 31 + t, t + 1, "truncated" * (t == 4)) for t in range(5)],
}
TURNS = {
    "a_1": [(True, 0, 1 + 2, 2, ""), (False, 2, 3 + 4 + 5, 5, ""), (False, 5, 6, 6, "truncated")],
    "b_2": [(True, 1, 20 + 30, 3, "terminated")],  # the 10 before its first move belong to no move
    "c_3": [(True, 3, 400, 4, ""), (False, 4, 500, 5, "terminated")],
}
SHAPE = {"steps": 240, "eval_every": 0, "log_every": 10**6, "tensorboard": False}


def lanes(job, scope, folder="run"):
    """Each column of each batch that the module has got."""
    batches = Trained.open(folder, job=job).modules[scope].batches
    return [
        {name: own[:, env] for name, own in batch.items()} for batch in batches for env in range(len(batch["obs"][0]))
    ]


def rows(lane):
    ends = np.where(lane["terminated"], "terminated", np.where(lane["truncated"], "truncated", ""))
    columns = lane["first"], lane["obs"][:, 1], lane["reward"], lane["next_obs"][:, 1], ends
    return list(zip(*(column.tolist() for column in columns), strict=True))


def episodes_of(job, scope, folder="run"):
    """The rows of each whole episode that the module has got, and its agent's number."""
    return [
        (
            episode[0]["obs"][0],
            [(row["first"], row["obs"][1], row["reward"], row["next_obs"][1], end_of(row)) for row in episode],
        )
        for episode in episodes_in(Trained.open(folder, job=job).modules[scope].batches)
    ]


def assert_gets(job, scope, episodes, folder="run"):
    got = episodes_of(job, scope, folder)
    expected = {
        (int(agent[-1]), tuple(steps[start : end + 1]))
        for agent, steps in episodes.items()
        for start, end in zip(
            np.flatnonzero([row[0] for row in steps]), np.flatnonzero([row[-1] for row in steps]), strict=True
        )
    }
    assert {(number, tuple(steps)) for number, steps in got} == expected and len(got) > 30 * len(expected)


def test_the_envs_keep_to_pettingzoos_api():
    api_test(Turns())
    parallel_api_test(Hands())


@pytest.mark.parametrize("length", [1, 4, 7])
def test_agents_that_join_and_leave(length):
    job = pm.Job(Shifts, {"agent": Obedient}, rollout_steps=length, **SHAPE)
    job.run("run")
    assert_gets(job, "early_1", {name: SHIFTS[name] for name in ("early_1", "late_2")})
    assert_gets(job, "boss", {"boss_3": SHIFTS["boss_3"]})


@pytest.mark.parametrize("length", [1, 4, 7])
def test_rewards_on_the_turns_of_others_go_to_the_last_move(length):
    job = pm.Job(Turns, {"x": Obedient, "y": Obedient}, policies={"*": "x", "b_*": "y"}, rollout_steps=length, **SHAPE)
    job.run("run")
    assert_gets(job, "x", {name: TURNS[name] for name in ("a_1", "c_3")})
    assert_gets(job, "y", {"b_2": TURNS["b_2"]})
    for lane in lanes(job, "x"):
        assert (lane["action"] == 2 - lane["obs"][:, 1] % 2).all() and lane["mask"][range(length), lane["action"]].all()
        goes_on = ~lane["terminated"]
        assert (lane["next_mask"][goes_on, 1] == lane["next_obs"][goes_on, 1] % 2).all()
        seen = {(0, 1, 0), (2, 2, 3), (5, 3, 12), (3, 1, 0), (4, 2, 400)}  # its carry and ctx.reward, by the time
        assert set(zip(lane["obs"][:, 1], lane["step"], lane["paid"], strict=True)) <= seen


@pytest.mark.parametrize(("env", "episodes"), [(Shifts, SHIFTS), (Turns, TURNS)])
def test_many_envs_and_workers_mix_nothing_up_also_across_stops(env, episodes):
    job = pm.Job(env, {"agent": Obedient}, policies={"*": "own"}, workers=2, envs_per_worker=2, rollout_steps=4, lag=1)
    assert_resumes_exactly(job.with_settings(**SHAPE), [16, 112], 480)
    for agent, episode in episodes.items():
        assert_gets(job, agent, {agent: episode}, "resumed")


def test_both_apis_of_one_env_give_the_same_transitions():
    got = []
    for env, steps in ((Hands, 40), (lambda: parallel_to_aec(Hands()), 96)):
        job = pm.Job(env, {"agent": Obedient}, rollout_steps=8, **SHAPE | {"steps": steps})
        job.run("run", overwrite=True)
        got.append(sorted(str(lane) for lane in lanes(job, "agent")[:10]))
    assert len(got[0]) == 10 and got[0] == got[1]


def test_a_move_whose_outcome_a_resume_has_lost_is_dropped():
    job = pm.Job(Turns, {"agent": Obedient}, policies={"*": "own"}, rollout_steps=4, replay_envs=False, **SHAPE)
    job.run("run", steps=4)  # a_1's second move awaits its reward, and c_3's first has got it
    assert not job.run("run", steps=40).exact
    assert rows(lanes(job, "a_1")[0]) == [(*TURNS["a_1"][0][:-1], "truncated"), *TURNS["a_1"]]
    assert rows(lanes(job, "c_3")[0])[:3] == [(*TURNS["c_3"][0][:-1], "truncated"), *TURNS["c_3"]]


def test_returns_by_policy_and_team():
    job = pm.Job(Shifts, {"agent": Obedient}, teams={"*": "day", "late_2": "night"}, log_info={"load": "sum"})
    job.run("run", steps=20, rollout_steps=10, eval_every=20, best_by="teams/night/eval_return")
    early, late, boss = 11 + 12 + 15, 22 + 23 + 24, 31 + 32 + 33 + 34 + 35
    by_prefix = {"": (early + late + boss) / 3, "early_1/": (early + late) / 2, "boss/": boss}
    by_prefix |= {"teams/day/": (early + boss) / 2, "teams/night/": late}
    expected = {prefix + name: own for prefix, own in by_prefix.items() for name in ("episode_return", "eval_return")}
    [line] = metrics("run")
    assert {name: line[name] for name in line if name.endswith("_return")} == pytest.approx(expected)
    assert (line["env_steps"], line["episode_length"], line["info/load"]) == (20, 5, 2 + 2 + 2.5 + 2.5 + 2)
    scores = pm.evaluate("run", episodes=2, best=True)
    assert scores["agent_returns"] == {"early_1": [early] * 2, "late_2": [late] * 2, "boss_3": [boss] * 2}
    assert scores["team_returns"] == {"day": (early + boss) / 2, "night": late}


def test_a_reward_before_the_first_move_counts_in_the_return():
    pm.Job(Turns, {"agent": Obedient}, steps=6, rollout_steps=6, eval_every=0).run("run")
    assert pm.evaluate("run", episodes=1)["agent_returns"] == {"a_1": [21], "b_2": [60], "c_3": [1500]}


def test_a_central_critic_gets_the_state_or_else_all_observations():
    job = pm.Job(StatefulShifts, {"boss": Central, "early": Obedient, "late": Central}, rollout_steps=4, **SHAPE)
    job.run("run", steps=40)
    for lane in lanes(job, "boss") + lanes(job, "late"):
        assert (lane["state"][:, 0] == 100 + lane["obs"][:, 1]).all() and (
            lane["next_state"] == lane["state"] + 1
        ).all()
    assert "state" not in lanes(job, "early")[0]

    job = pm.Job(Shifts, {"agent": Central}, rollout_steps=5, **SHAPE)
    job.run("other", steps=10)
    batch = Trained.open("other", job=job).modules["boss"].batches[0]
    assert batch["state"]["late_2"][:, 0].tolist() == [[0, 0], [2, 1], [2, 2], [2, 3], [2, 4]]
    assert batch["next_state"]["early_1"][:, 0].tolist() == [[1, 1], [1, 2], [0, 0], [1, 4], [1, 5]]


def test_an_evaluation_env_may_have_the_other_api():
    class Leading(Obedient):
        def act(self, obs, ctx):
            return {"action": super().act(obs, ctx)["step"]}

    job = pm.Job(Hands, {"player_0": Leading, "player_1": Idle}, steps=4, rollout_steps=4, eval_every=0)
    for env in (Hands, lambda: parallel_to_aec(Hands())):
        assert pm.evaluate(job.run("run"), env, 1)["policy_returns"]["player_0"] == 1 + 2 + 3 + 4


def test_evaluations_may_have_other_players():
    job = pm.Job(Hands, {"agent": Idle}, steps=4, rollout_steps=4, eval_policies={"player_0": "random"})
    assert metrics(job.run("run"))[-1]["agent/eval_return"] == pytest.approx(-4 * 499.5, rel=0.3)
    assert pm.evaluate("run")["policy_returns"]["agent"] < -1000
    assert pm.evaluate("run", policies={"*": "agent"})["policy_returns"] == {"agent": 0}


def test_a_trial_is_ranked_by_the_policy_of_best_by():
    trial = type("Trial", (JobTrial,), {"report_every": None})()
    trial.bundle = CodeBundle.pack(
        pm.Job(Shifts, {"agent": Obedient}, best_by="boss/eval_return", **SHAPE | {"eval_every": 240})
    )
    trial.setup({})
    assert trial.step()["episode_return"] == 31 + 32 + 33 + 34 + 35
    trial.cleanup()


def test_a_view_sees_only_its_policys_moves():
    policy = pm.module(Obedient, view=lambda batch: {"reward": batch["reward"] - 1})
    job = pm.Job(Turns, {"agent": policy}, policies={"*": "random", "a_1": "agent"}, rollout_steps=3, **SHAPE)
    job.run("run", steps=30)
    assert {tuple(lane["reward"]) for lane in lanes(job, "agent")} == {(2, 11, 5)}

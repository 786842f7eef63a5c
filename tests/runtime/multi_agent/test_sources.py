"""Several agents with info_keys, annotate, calls, vector envs and datasets."""

import contextlib
import json

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import parmod as pm
from parmod.datasets.columns import places_of_agents
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import nest
from tests.support.datasets import write_flat
from tests.support.hierarchies import Idle, Keeper
from tests.support.jobs import assert_resumes_exactly, metrics
from tests.support.streams import RelayTeam, RelayTeams, end_of, episodes_in, recorded
from tests.support.teams import Central, Obedient, Shifts, StatefulShifts, Turns

SHAPE = {"steps": 96, "envs_per_worker": 2, "rollout_steps": 4, "eval_every": 0, "tensorboard": False}


def kept(job, scope="agent", folder="job", **settings):
    job.run(folder, **SHAPE | settings)
    return Trained.open(folder, job=job).modules[scope].batches


def distinct_episodes(batches, *columns):
    """Each row as its agent's number, the time that it saw, `columns` and its end."""

    def as_tuple(row):
        obs = row["obs"]["observation"] if isinstance(row["obs"], dict) else row["obs"]
        return *obs, *(row[name] for name in columns), end_of(row)

    return {tuple(map(as_tuple, episode)) for episode in episodes_in(batches)}


class ToldTurns(Turns):
    def _inform(self):
        super()._inform()
        for agent, info in self.infos.items():
            info["load"] = 10 * int(agent[-1]) + self.time


@pytest.mark.parametrize(("env", "vector"), [(RelayTeam, False), (RelayTeams, True), (ToldTurns, False)])
def test_each_agent_gets_its_own_info_of_the_step_that_settles_its_move(env, vector):
    steps = nest.concatenate(kept(pm.Job(env, {"agent": Obedient}, info_keys=["load"], vector=vector)))
    seen = steps["next_obs"] if env is ToldTurns else steps["next_obs"]["observation"]
    assert (steps["load"] == seen @ [10, 1]).all() and len(np.unique(steps["load"])) > 4


def test_an_info_key_that_an_agent_lacks_is_named():
    with pytest.raises(pm.UsageError, match=r"step info for early_1: 'lod'.*'load'"):
        kept(pm.Job(Shifts, {"agent": Obedient}, info_keys=["lod"]))


def test_a_policy_annotates_its_own_moves_and_a_bystander_everyones():
    class Doubling(Obedient):
        def annotate(self, batch):
            return {"reward": 2 * batch["reward"]}

    class Patron(pm.ParallelModule):
        store_transitions, train = Idle.store_transitions, Idle.train

        def annotate(self, batch):
            ones = np.ones_like(batch["reward"])
            numbers = {agent: int(agent[-1]) * ones for agent in batch["action"]}
            return {"reward": batch["reward"] + 0.5, "for_all": 7 * ones, "number": numbers}

    job = pm.Job(Shifts, {"early": Obedient, "late": Doubling, "boss": Obedient, "patron": Patron})
    assert distinct_episodes(kept(job, "late"), "reward", "for_all", "number") == {
        ((2, 1, 45, 7, 2, ""), (2, 2, 47, 7, 2, ""), (2, 3, 49, 7, 2, "terminated"))
    }
    assert nest.concatenate(kept(job, "boss"))["reward"][:5, 0].tolist() == [31.5, 32.5, 33.5, 34.5, 35.5]


class Delegates(Obedient):
    """Its first two moves are `sub`'s, and `boss` sets a goal for all of an episode."""

    delegates_to = ("sub", "boss")

    def act(self, obs, ctx):
        columns = super().act(obs, ctx)
        ctx.call("boss", obs, ctx.first, hold=True)
        ctx.call("sub", obs, ctx.carry <= 2)
        return columns


def delegating(**settings):
    sub = pm.module(Obedient, view=lambda batch: {"reward": batch["reward"] + 0.25 * batch["step"]})
    boss = pm.module(Keeper, spec=lambda env: env.with_spaces(action=Discrete(5), num_envs=1))
    modules = {"agent": Delegates, "sub": sub, "boss": boss}
    return pm.Job(Turns, modules, policies={"*": "x", "b_2": "y"}, **SHAPE | settings)


def test_to_a_module_that_policies_call_their_moves_are_the_steps():
    assert distinct_episodes(kept(delegating(), "sub", steps=240), "reward", "step") == {
        ((1, 0, 3.25, 1, ""), (1, 2, 12.5, 2, "truncated")),
        ((2, 1, 50.25, 1, "terminated"),),
        ((3, 3, 400.25, 1, ""), (3, 4, 500.5, 2, "terminated")),
    }
    assert distinct_episodes(kept(delegating(), "boss", steps=240), "reward") == {
        ((1, 0, 21, "truncated"),),
        ((2, 1, 50, "terminated"),),
        ((3, 3, 900, "terminated"),),
    }


@pytest.mark.parametrize("lag", [0, 1])
def test_calls_in_moves_that_are_still_open_resume_exactly(lag):
    assert_resumes_exactly(delegating(lag=lag), [8, 16, 56], 160)


class SavingTeams(RelayTeams):
    def get_state(self):
        return [self.time, self.is_short, self.is_over, self.rng.bit_generator.state]

    def set_state(self, state):
        self.time, self.is_short, self.is_over, self.rng.bit_generator.state = state


@pytest.mark.parametrize(
    ("env", "settings"),
    [(RelayTeams, {}), (RelayTeams, {"env_kwargs": {"mode": "Disabled"}}), (SavingTeams, {"replay_envs": False})],
)
def test_a_batch_of_envs_gives_what_separate_ones_do_and_resumes(env, settings):
    job = pm.Job(
        env, {"agent": Obedient}, vector=True, info_keys=["load"], log_info={"load": "max"}, **SHAPE | settings
    )
    assert_resumes_exactly(job.with_settings(log_every=96), [8, 40], 96)
    columns = "reward", "action", "step", "paid", "first"
    separate = kept(pm.Job(RelayTeam, {"agent": Obedient}))
    batched = Trained.open("resumed", job=job).modules["agent"].batches
    assert distinct_episodes(batched, *columns) == distinct_episodes(separate, *columns)
    scores = pm.evaluate("resumed", episodes=12, job=job)
    assert {name: set(returns) for name, returns in scores["agent_returns"].items()} == {
        "runner_1": {-21, -30},
        "runner_2": {-15},
    }
    assert set(scores["info"]["load"]) == {17}


def test_an_ordinary_env_is_copied_also_with_vector():
    job = pm.Job(Shifts, {"agent": Obedient}, **SHAPE)
    assert job.run("vector", vector=True).digest == job.run("single").digest


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (lambda: RelayTeams(2), {}, "set vector=true"),
        (RelayTeams, {"vector": True, "env_kwargs": {"mode": "SameStep"}}, '"NextStep" or "Disabled"'),
    ],
)
def test_a_batch_of_envs_that_cannot_be_read_is_refused(env, settings, cause):
    with pytest.raises(pm.ParmodError, match=cause):
        pm.Job(env, {"agent": Obedient}, **SHAPE | settings).run("job")


@pytest.mark.parametrize(("env", "policy", "scope"), [(Turns, Obedient, "agent"), (StatefulShifts, Central, "boss")])
def test_a_recorded_team_gives_each_policy_the_moves_that_it_made(env, policy, scope):
    played = kept(teacher := pm.Job(env, {"agent": policy}), scope, "teacher")
    assert pm.collect("teacher", "team-v0", 3, job=teacher)["steps"] == (18 if env is Turns else 15)
    columns = "action", "reward", "first"
    for folder, evaluated_on in (("with", env), ("without", None)):
        cloned = kept(
            pm.Job(evaluated_on, {"agent": policy}, dataset="team-v0", holdout=0),
            scope,
            folder,
            steps=9,
            best_by="eval_return",
        )
        assert distinct_episodes(cloned, *columns) == distinct_episodes(played, *columns)
    if policy is Central:
        assert all((batch["state"][..., 0] == 100 + batch["obs"][..., 1]).all() for batch in cloned)


def test_noise_keeps_to_each_agents_mask():
    pm.Job(Turns, {"agent": Obedient}, **SHAPE).run("teacher")
    assert pm.collect("teacher", "noisy-v0", 5, noise=1.0)["steps"] == 30  # the env asserts it


@pytest.mark.without_xla
def test_a_team_is_cloned_without_its_env_and_then_plays_it(cli):
    flags = "--set", "hidden=8", "--set", "policies.*=own", "--set", "eval_every=40", "--set", "updates_per_round=20"
    assert cli("train", "bc", "--dataset", recorded(RelayTeam), "--steps", 40, "--jobdir", "job", *flags)[0] == 0
    assert metrics("job")[-1]["runner_2/heldout_accuracy"] == metrics("job")[-1]["heldout_accuracy"] == 1
    scores = json.loads(cli("eval", "job", "--env", "tests.support.streams:RelayTeam", "--json")[1])
    assert scores["policy_returns"]["runner_2"] == -15


def log_of(agents):
    """Two steps of each of `agents`, which see their place in the list and the time."""
    obs = np.float32([(place, time) for place in range(len(agents)) for time in (0, 1)])
    columns = {"observations": obs, "next_observations": obs + np.float32([0, 1]), "agents": np.repeat(agents, 2)}
    columns |= {"actions": np.int64(obs[:, 1]), "rewards": obs.sum(1), "terminals": obs[:, 1] == 1}
    return columns | {"timeouts": np.zeros(len(obs), bool)}


@pytest.mark.parametrize(
    ("path", "agents"), [("a.npz", ["b_2", "a_1", "c_3"]), ("a.h5", [b"b_2", b"a_1", b"c_3"]), ("a.npz", [1, 0, 2])]
)
def test_a_files_rows_go_to_the_policy_of_their_agent(path, agents):
    job = pm.Job(Turns, {"agent": Obedient}, policies={"*": "x", "b_2": "y"}, dataset=write_flat(path, log_of(agents)))
    episodes = [((place, 0, 0, place, ""), (place, 1, 1, place + 1, "terminated")) for place in range(3)]
    assert distinct_episodes(kept(job, "y", steps=4), "action", "reward") == set(episodes[:1])
    assert distinct_episodes(kept(job, "x", steps=4), "action", "reward") == set(episodes[1:])


@pytest.mark.parametrize(
    ("env", "changes", "cause"),
    [
        (None, {"agents": np.array(["a_1", "b_2"] * 2), "next_observations": None}, "Name the multi-agent env"),
        (Turns, {"agents": None, "agent_id": np.zeros(4)}, "if the column agent_id says whose move a row is"),
        (Turns, {"agents": np.repeat(["a_1", "1"], 2)}, "Or give places from 0 to 2 in all rows"),
        (Turns, {"agents": np.repeat(["a_1", "b2"], 2)}, "agent in the column agents: 'b2'"),
        (Turns, {"agents": np.array(["a_1"] * 3)}, "the column agents has 3 rows"),
        (Turns, {"agents": None}, "does not say whose steps it holds"),
        (Turns, {}, "has no steps for c_3"),
        (Shifts, {"agents": np.repeat(["early_1", "boss_3"], 2)}, "cannot share the rows of"),
    ],
)
def test_a_file_that_does_not_fit_the_team_is_refused(env, changes, cause):
    path = write_flat("a.npz", log_of(["a_1", "b_2"]) | changes)
    with pytest.raises(pm.UsageError, match=cause):
        pm.Job(env, {"agent": Obedient}, dataset=path, **{"policies": {"*": "own"}} if env else {}).run("job")


def test_one_prefill_for_several_policies_must_name_its_agents():
    path = write_flat("a.npz", log_of(["a_1"]) | {"agents": None})
    with pytest.raises(pm.UsageError, match="does not say whose steps it holds"):
        pm.Job(Turns, {"agent": pm.module("dqn", prefill=path, hidden=[2])}, policies={"*": "own"}).run("job")


def test_a_recording_of_other_agents_is_refused_by_their_names():
    with pytest.raises(pm.UsageError, match=r"runner_1.*early_1|early_1.*runner_1"):
        pm.Job(Shifts, {"agent": Obedient}, dataset=recorded(RelayTeam)).run("job")


@pytest.mark.parametrize(
    ("values", "known", "places"),
    [
        ([0, 1, 2], "123", [0, 1, 2]),
        ([1, 2, 3], "123", [0, 1, 2]),
        (["0", "2"], "201", [1, 0]),
        ([0.0, 2.0], "abc", [0, 2]),
        ([0, 2], "012", [0, 2]),
        ([1, 2], "123", None),
    ],
)
def test_a_column_holds_names_or_places_throughout(values, known, places):
    with contextlib.nullcontext() if places else pytest.raises(pm.UsageError, match="may be names, or places"):
        assert places_of_agents("a.npz", np.array(values), list(known)) == places


@pytest.mark.parametrize("path", ["a.npz", "a.h5"])
@pytest.mark.parametrize("changes", [{}, {"next_observations": None}])
def test_rows_in_the_order_of_time_are_read_as_those_in_the_order_of_agents(path, changes):
    by_agent = log_of([2, 0, 1]) | {"terminals": np.array([0, 1, 0, 0, 0, 1], bool)}  # a_1's flag is lost
    by_time = {name: column[[0, 2, 4, 1, 3, 5]] for name, column in by_agent.items()}
    job = pm.Job(Turns, {"agent": Obedient}, dataset=path)
    found = []
    for folder, columns in (("by_agent", by_agent), ("by_time", by_time)):
        write_flat(path, columns | changes)
        found.append(distinct_episodes(kept(job, "agent", folder, steps=4), "action"))
    cut = ((1, 0, 0, "truncated"),) if changes else ((1, 0, 0, ""), (1, 1, 1, "truncated"))
    assert found[0] == found[1] == {cut, *(((place, 0, 0, ""), (place, 1, 1, "terminated")) for place in (0, 2))}


@pytest.mark.without_xla
def test_a_policys_buffer_is_prefilled_with_its_own_moves_and_can_be_written_out():
    policy = pm.module("dqn", prefill=recorded(RelayTeam), hidden=[2])
    job = pm.Job(RelayTeam, {"agent": policy}, policies={"runner_2": "agent", "*": "random"}, **SHAPE)
    job.run("job", steps=1, rollout_steps=2)
    written = pm.collect("job", "buffer-v0", replay=True)
    assert (written["episodes"], written["steps"], written["mean_return"]) == (12 + 2, 2 * 14, -15)

"""What an env with several agents says about masks, ends, rewards and its state is heeded, or refused."""

import numpy as np
import pytest
from pettingzoo.utils import aec_to_parallel, parallel_to_aec, wrappers

import parmod as pm
from parmod.runtime.trained.trained_job import Trained
from tests.support.jobs import assert_resumes_exactly, metrics
from tests.support.teams import Central, Hands, Obedient, Shifts, StatefulShifts, Turns

TINY = {"steps": 60, "rollout_steps": 3, "eval_every": 0, "tensorboard": False}


def moves(env, scope="agent", agent=Obedient, **settings):
    """The policy's columns, with a row for each move."""
    job = pm.Job(env, {"agent": agent}, **TINY | settings)
    job.run("run", overwrite=True)
    batches = Trained.open("run", job=job).modules[scope].batches
    return {name: np.concatenate([np.concatenate(batch[name]) for batch in batches]) for name in batches[0]}


def returns(**settings):
    return {name: each[0] for name, each in pm.evaluate("run", episodes=1, **settings)["agent_returns"].items()}


def up_to(last):
    return np.arange(1000) <= last


class ByDict(Hands):
    def action_masks(self):
        return {"player_0": up_to(7), "player_1": up_to(2)}


class ByArgument(Hands):
    def action_masks(self, agent):
        return ByDict.action_masks(self)[agent]


@pytest.mark.parametrize("env", [ByDict, ByArgument, lambda: parallel_to_aec(ByDict())])
def test_action_masks_are_asked_for(env):
    assert set(moves(env)["action"]) == {2, 7}
    assert returns() == {"player_0": 4 * 5, "player_1": 4 * -5}


class ForTheMover(Turns):
    metadata = {"is_parallelizable": True}

    def action_masks(self):
        return [1, self.agent_selection == "b_2", 0]

    def _inform(self):
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        self.infos[self.agent_selection] = {"action_mask": [1, 1, 1]}  # for the check in Turns
        super().step(action)


def test_a_turn_based_envs_action_masks_are_the_movers():
    columns = moves(ForTheMover)
    assert set(zip(columns["obs"][:, 0], columns["action"], strict=True)) == {(1, 0), (2, 1), (3, 0)}
    with pytest.raises(pm.UsageError, match=r"action_masks\(\) answers for one agent"):
        moves(lambda: aec_to_parallel(ForTheMover()))


def test_an_env_may_gain_masks_in_a_resume(monkeypatch):
    job = pm.Job(Hands, {"agent": Obedient}, **TINY)
    job.run("run", steps=6)
    monkeypatch.setattr(Hands, "action_masks", ByDict.action_masks, raising=False)
    job.run("run", allow_changes=True)
    assert set(Trained.open("run", job=job).modules["agent"].batches[-1]["action"].ravel()) == {2, 7}


def changed(change, base=Hands):
    class Changed(base):
        def step(self, actions):
            result = super().step(actions)
            change(self, *result)
            return result

    return Changed


def test_a_mask_that_comes_late_is_refused():
    env = changed(lambda env, *result: result[4]["player_0"].update(action_mask=up_to(1)))
    with pytest.raises(pm.UsageError, match="an action mask that its first reset did not"):
        moves(env)


@pytest.mark.parametrize(("place", "column"), [(2, "terminated"), (3, "truncated")])
def test_an_end_for_all_ends_every_agent(place, column):
    columns = moves(changed(lambda env, *result: result[place].update(__all__=env.time == 2)), rollout_steps=4)
    assert (columns[column] == (columns["step"] == 2)).all() and columns["step"].max() == 2
    assert not (columns["terminated"] & columns["truncated"]).any()


def test_an_end_under_another_key_is_refused_where_agents_would_play_on():
    assert moves(changed(lambda env, *result: result[2].update(game=env.time == 4)))["step"].max() == 4
    with pytest.raises(pm.UsageError, match="flags an end under 'game', which is no agent"):
        moves(changed(lambda env, *result: result[2].update(game=env.time == 2)))

    class Whistled(Turns):
        def _inform(self):
            super()._inform()
            self.truncations["__all__"] = self.time == 2

    with pytest.raises(pm.UsageError, match="flags an end under '__all__'"):
        moves(Whistled)


class Hasty(Turns):
    """It gives no agent a last turn."""

    def _deads_step_first(self):
        self.agents = [agent for agent in self.agents if not (self.terminations[agent] or self.truncations[agent])]


def test_an_agent_that_is_removed_in_its_last_move_gets_what_its_last_turn_would_give(caplog):
    proper, hasty = moves(Turns), moves(Hasty)
    assert returns() == {"a_1": 21, "b_2": 60, "c_3": 1500} and "WARNING" not in caplog.text
    goes_on = ~proper["terminated"]
    for name in ("obs", "reward", "terminated", "truncated"):
        assert hasty[name].tolist() == proper[name].tolist()
    assert hasty["next_obs"][goes_on].tolist() == proper["next_obs"][goes_on].tolist()

    class Forgetful(Hasty):
        def _deads_step_first(self):
            super()._deads_step_first()
            self.rewards = {agent: self.rewards[agent] for agent in self.agents}

    with pytest.raises(pm.UsageError, match="last reward of 'b_2' is unknown"):
        moves(Forgetful)


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_agent_that_leaves_possible_agents_is_back_in_the_next_episode(is_shared):
    class Aliased(Hands):
        possible_agents = ["player_0", "player_1"]

        def __init__(self):
            if not is_shared:
                self.possible_agents = ["player_0", "player_1"]

        def reset(self, seed=None, options=None):
            result = super().reset(seed)
            self.agents = self.possible_agents
            return result

        def step(self, actions):
            self.time += 1
            ends = {agent: self.time == 2 + 3 * (agent == "player_0") for agent in actions}
            for agent in filter(ends.get, actions):
                self.agents.remove(agent)
            return self._seen(), dict.fromkeys(actions, 1), ends, {}, {}

    moves(Aliased, envs_per_worker=2)
    assert metrics("run")[-1]["episode_return"] == (5 + 2) / 2


@pytest.mark.parametrize(
    ("env", "task", "clipped"),
    [
        (lambda: wrappers.ClipRewardParallelV1(Shifts()), [38, 69, 165], [3, 3, 5]),
        (lambda: wrappers.ClipRewardV1(wrappers.ClipRewardV1(Turns(), -5, 5)), [21, 60, 1500], [6, 3, 5]),
    ],
)
def test_returns_are_the_tasks_own_under_a_reward_wrapper(env, task, clipped):
    job = pm.Job(env, {"agent": Obedient}, **TINY)
    assert_resumes_exactly(job, [9], 60)
    job.run("run")
    assert (
        metrics("run")[-1]["episode_return"] == metrics("resumed")[-1]["episode_return"] == pytest.approx(np.mean(task))
    )
    assert list(returns().values()) == task and list(returns(returns="wrapped").values()) == clipped
    policy = next(iter(Trained.open("run", job=job).modules.values()))
    assert 1 <= max(batch["reward"].max() for batch in policy.batches) <= 3


@pytest.mark.parametrize("failure", [lambda: None.x, lambda: np.zeros(7)])
def test_a_state_that_fails_once_an_agent_has_left_is_zeros(failure, caplog):
    class Fragile(StatefulShifts):
        present = {"early_1": (0, 1), "late_2": range(5), "boss_3": range(5)}

        def state(self):
            return super().state() if "early_1" in self.agents else failure()

    columns = moves(Fragile, "boss", Central)
    assert set(zip(columns["obs"][:, 1], columns["state"][:, 0], strict=True)) == {
        (0, 100),
        (1, 101),
        *((time, 0) for time in (2, 3, 4)),
    }
    assert "has a state() that fails once an agent has left" in caplog.text


def test_a_state_that_fails_while_all_play_is_the_envs_error():
    class Broken(Hands):
        def state(self):
            return np.float32([1 / (self.time - 1)])

    with pytest.raises(Exception, match="division by zero"):
        moves(Broken, agent=Central)


@pytest.mark.slow
@pytest.mark.without_xla
def test_mappo_learns_from_multiwalkers_falls(caplog):
    settings = {"steps": 256, "rollout_steps": 128, "envs_per_worker": 1, "hidden": [8], "eval_every": 0}
    pm.Job("pettingzoo.sisl.multiwalker_v10:parallel_env", {"agent": "ppo"}, central_critic=True, **settings).run("run")
    assert metrics("run")[-1]["episode_return"] < -50 and "state()" not in caplog.text  # a fall costs 100

"""Episodes are reported whole, or as cut."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import parmod as pm
from parmod.runtime.workers import evaluation
from tests.support.envs import Walk
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear, recorder


class Clock(Walk):
    """Pays 1, 2, 3 and so on, and never ends."""

    def reset(self, **arguments):
        self.time = 0
        return super().reset(**arguments)

    def step(self, action):
        self.time += 1
        return self.observe(), float(self.time), False, False, {"is_success": self.time == 4}


def limited(steps):
    return lambda: gym.wrappers.TimeLimit(Clock(), steps)


def vectors(env, **options):
    return lambda num_envs: SyncVectorEnv([env] * num_envs, **options)


@pytest.mark.parametrize("is_vector", [False, True])
def test_an_evaluation_plays_to_the_time_limit_and_says_when_it_has_cut(monkeypatch, caplog, is_vector):
    monkeypatch.setattr(evaluation, "_ENDLESS", 20)
    for name, env, length, cut in [("limited", limited(30), 30, None), ("endless", Clock, 20, 2)]:
        small_job(vectors(env) if is_vector else env, vector=is_vector, eval_every=5, eval_episodes=2).run(
            name, steps=5
        )
        line = metrics(name)[-1]
        assert (line["eval_length"], line.get("eval_cut")) == (length, cut)
        assert ("cut after 20 steps" in caplog.text) == bool(cut)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_begins_each_cut_episode_afresh(mode):
    small_job(vectors(Clock, autoreset_mode=mode), vector=True).run("job", steps=5)
    scores = pm.evaluate("job", episodes=25, eval_max_steps=4)
    assert (scores["returns"], scores["cut_episodes"], scores["success_rate"]) == ([10] * 25, 25, 1)


@pytest.mark.parametrize("is_vector", [False, True])
def test_an_episode_that_a_resume_cuts_is_not_a_finished_one(is_vector):
    def uneven(num_envs):
        return SyncVectorEnv([limited(2), limited(7)][:num_envs])

    seen, whole = [], {(2, 3), (7, 28)}
    job = small_job(uneven if is_vector else limited(7), others={"log": recorder(seen)}, vector=is_vector)
    for steps in (50, 90, 160):
        job.run("job", steps=steps, envs_per_worker=2, replay_envs=False)
    episodes = [episode for _, info in seen for episode in info.episodes]
    assert len(episodes) > 12 and {(episode.length, episode.total_reward) for episode in episodes} <= whole
    for batch, info in seen:
        assert sum(episode.length == 7 for episode in info.episodes) == (batch["reward"] == 7).sum()


@pytest.mark.parametrize(("given", "rate"), [([True, False], 0), ([1.0, 1.0], 1), ({"a": True, "b": False}, 0)])
def test_success_in_several_goals_needs_them_all(given, rate):
    class Goals(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": given}

    small_job(Goals).run("job", steps=50)
    assert metrics("job")[-1]["episode_success"] == pm.evaluate("job")["success_rate"] == rate


def test_an_episode_that_reports_no_success_has_failed():
    class Seldom(Walk):
        episodes = 0

        def step(self, action):
            self.episodes += 1
            return self.observe(), 0.0, True, False, {"is_success": True} if self.episodes == 2 else {}

    small_job(Seldom, log_every=5).run("job", steps=10)
    assert [line["episode_success"] for line in metrics("job")] == [0.2, 0]


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_termination_on_the_last_allowed_step_stays_one(is_vector):
    class JustInTime(Clock):
        def step(self, action):
            return *super().step(action)[:2], self.time == 5, self.time == 5, {}

    seen = []
    small_job(vectors(JustInTime) if is_vector else JustInTime, others={"log": recorder(seen)}).run(
        "job", steps=10, vector=is_vector
    )
    assert [(batch["terminated"][-1, 0], info.episodes[0].terminated) for batch, info in seen] == [(True, True)] * 2


class Pool(gym.vector.VectorEnv):
    """Like EnvPool, it takes its seed when it is built, and at no reset."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    transient = ("rng",)  # as if it were native
    single_observation_space, single_action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
    observation_space, action_space = single_observation_space, single_action_space

    def __init__(self, num_envs, seed):
        self.num_envs, self.rng = num_envs, np.random.default_rng(seed)

    def reset(self, **_arguments):
        return self.rng.random((self.num_envs, 2)), {}

    def step(self, actions):
        return self.reset()[0], actions, *np.zeros((2, self.num_envs), bool), {}


def test_an_env_that_is_seeded_when_built_repeats_nothing_after_an_inexact_resume():
    seen = []
    job = small_job(Pool, others={"log": recorder(seen)}, vector=True, max_replay_steps=20)
    for steps in (30, 40, 60):
        job.run("job", steps=steps)
    assert job.run("other", steps=30) and job.run("other", steps=60).digest == job.run("job", steps=60).digest
    del seen[12:]
    job.run("job", steps=80, envs_per_worker=2, allow_changes=True)
    values = np.concatenate([batch["next_obs"].ravel() for batch, _ in seen])
    assert len(set(values)) == len(values) == 160


def test_a_vector_env_must_say_when_it_resets():
    with pytest.raises(pm.UsageError, match="autoreset_mode"):
        small_job(type("Silent", (Pool,), {"metadata": {}}), vector=True).run("job")


def test_gymnasiums_vector_env_is_believed_over_its_metadata():
    def same_step(num_envs):
        env = SyncVectorEnv([limited(3)] * num_envs, autoreset_mode="SameStep")
        env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        return env

    small_job(same_step, vector=True).run("job", steps=30)
    assert metrics("job")[-1]["episode_return"] == 6


class Firing(Linear):
    def __init__(self, scope, spec, config):
        super(Linear, self).__init__(scope, spec, config)

    def act(self, obs, ctx):
        return {"action": np.ones(len(obs), int)}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


@pytest.mark.parametrize("mode", [pytest.param("NextStep", marks=pytest.mark.long), "SameStep"])
def test_ales_returns_are_whole_games_scores_while_modules_get_lives_and_clipped_rewards(mode):
    plain = {"noop_max": 0, "repeat_action_probability": 0.0, "autoreset_mode": mode}
    seen, settings = [], {"vector": True, "rollout_steps": 900, "eval_every": 900, "eval_episodes": 1}
    job = small_job("ALE/SpaceInvaders-v5", Firing, {"log": recorder(seen)}, **settings)
    job.run("job", steps=900, env_kwargs=plain | {"episodic_life": True})

    env, rewards = gym.make_vec("ALE/SpaceInvaders-v5", 1, reward_clipping=False, **plain), []
    env.reset(seed=0)
    for _ in range(900):
        _, [reward], [is_over], *_ = env.step(np.ones(1, int))
        rewards.append(reward)
        if is_over:
            break
    [line], [(batch, _)] = metrics("job"), seen
    assert line["episode_return"] == line["eval_return"] == sum(rewards) > 100
    assert line["episode_length"] == line["eval_length"] == len(rewards)
    np.testing.assert_array_equal(batch["reward"][: len(rewards), 0], np.sign(rewards))
    assert batch["terminated"][: len(rewards)].sum() == 3

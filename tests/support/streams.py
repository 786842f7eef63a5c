"""One small task as a single env, a team and a vector env of either, and jobs that combine any features on it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

import parmod as pm
from parmod.utils import nest
from tests.support.hierarchies import Idle

OBSERVATIONS = Dict(observation=Box(0, 9, (2,)), achieved_goal=Box(0, 9, (1,)), desired_goal=Box(0, 9, (1,)))


def observed(number, time):
    return {
        "observation": np.float32([number, time]),
        "achieved_goal": np.float32([time]),
        "desired_goal": np.float32([9]),
    }


def told(number, time):
    return {"action_mask": np.eye(3, dtype=np.int8)[time % 3], "load": 10 * number + time}


class _Goals:
    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)


class Relay(_Goals, gym.Env):
    """It shows [1, the time], allows only the action time % 3, and pays the time that it reaches less 9.

    By chance, an episode terminates at time 3 or else is truncated at 5.
    """

    observation_space, action_space = OBSERVATIONS, Discrete(3)
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.is_short = 0, self.np_random.random() < 0.5
        return observed(1, 0), told(1, 0)

    def step(self, action):
        self.time += 1
        return (
            observed(1, self.time),
            self.time - 9.0,
            self.is_short and self.time == 3,
            self.time == 5,
            told(1, self.time),
        )


class RelayTeam(_Goals, ParallelEnv):
    """runner_1 plays Relay. So does runner_2, who shows the number 2, but terminates at time 2."""

    metadata = {"name": "relay"}
    possible_agents = ["runner_1", "runner_2"]

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return OBSERVATIONS

    def action_space(self, agent):
        return Relay.action_space

    def _by_agent(self, function):
        return {agent: function(int(agent[-1]), self.time) for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.np_random = self.np_random if seed is None else np.random.default_rng(seed)
        self.time, self.is_short, self.agents = 0, self.np_random.random() < 0.5, self.possible_agents[:]
        return self._by_agent(observed), self._by_agent(told)

    def step(self, actions):
        self.time += 1
        terminated = self._by_agent(lambda number, time: time == 2 if number == 2 else self.is_short and time == 3)
        obs, rewards, truncated, infos = map(
            self._by_agent, (observed, lambda _, t: t - 9.0, lambda _, t: t == 5, told)
        )
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return obs, rewards, terminated, truncated, infos


def relays(num_envs, mode="NextStep", **options):
    return gym.vector.SyncVectorEnv([lambda: Relay(**options)] * num_envs, autoreset_mode=mode)


class RelayTeams(_Goals):
    """Several RelayTeams in arrays."""

    possible_agents = RelayTeam.possible_agents
    single_observation_space, single_action_space = RelayTeam.observation_space, RelayTeam.action_space

    def __init__(self, num_envs, mode="NextStep", render_mode=None):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode}
        self.time, self.is_short, self.is_over = (np.zeros(num_envs, kind) for kind in (int, bool, bool))

    def _by_agent(self, function):
        return {
            agent: nest.stack([function(int(agent[-1]), time) for time in self.time]) for agent in self.possible_agents
        }

    def _restart(self, rows):
        self.time[rows], self.is_short[rows] = 0, self.rng.random(rows.sum()) < 0.5

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self._restart(rows := (options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        self.is_over &= ~rows
        return self._by_agent(observed), self._by_agent(told)

    def step(self, actions):
        self.time += 1
        self._restart(self.is_over)
        terminated = {"runner_1": self.is_short & (self.time == 3), "runner_2": self.time == 2}
        self.is_over = terminated["runner_1"] | (self.time == 5)
        rewards, truncated = self._by_agent(lambda _, time: time - 9.0), self._by_agent(lambda _, time: time == 5)
        return self._by_agent(observed), rewards, terminated, truncated, self._by_agent(told)

    def render(self):
        return [np.full((16, 16, 3), 40 * time, np.uint8) for time in self.time]

    def close(self):
        pass


class Obeys(Idle):
    def act(self, obs, ctx):
        return {"action": ctx.mask.argmax(1)}


class HandsOver(Obeys):
    """`sub` acts at the times 1 and 2."""

    delegates_to = ("sub",)

    def act(self, obs, ctx):
        action, is_called = super().act(obs, ctx)["action"], np.isin(obs["observation"][:, 1], (1, 2))
        action[is_called] = ctx.call("sub", obs, is_called)["action"]
        return {"action": action}


FEATURES = ("memory", "hindsight", "dataset", "team", "calls", "vector", "async", "export")
SMALL = {"hidden": [4], "batch_size": 8, "warmup_steps": 0, "updates_per_round": 1, "n_step": 2, "buffer_size": 500}
SHAPE = {"envs_per_worker": 2, "rollout_steps": 4, "eval_every": 0, "tensorboard": False}


def recorded(env, folder=".", episodes=12):
    """The path of a dataset of Relay or RelayTeam."""
    if not (path := Path(folder, f"{env.__name__}-v0").absolute()).exists():
        teacher = pm.Job(env, {"agent": Obeys}, steps=1, threads=1, **SHAPE).run(
            Path(folder, f"{env.__name__}-teacher")
        )
        pm.collect(teacher, path, episodes)
    return str(path)


def job_with(features, learner="dqn", folder=".", **settings):
    """`learner` is the agent, or with calls the module `sub`. It has the memory and the hindsight."""
    single, vector = (RelayTeam, RelayTeams) if "team" in features else (Relay, relays)
    own = SMALL | ({"hindsight": "future"} if "hindsight" in features else {})
    own |= {"memory": "gru", "memory_size": 3, "sequence_length": 4, "burn_in": 1} if "memory" in features else {}
    learner = pm.module(learner, **own)
    modules = {"agent": HandsOver, "sub": learner} if "calls" in features else {"agent": learner}
    shape = SHAPE | {"vector": "vector" in features, "steps": 160}
    shape |= {"mode": "async"} if "async" in features else {}
    shape |= {"dataset": recorded(single, folder), "steps": 20} if "dataset" in features else {}
    return pm.Job(vector if "vector" in features else single, modules, **shape | settings)


COMBINATIONS = {
    " and ".join(features): features
    for features in [
        ("memory", "hindsight", "dataset"),
        ("team", "calls", "vector"),
        ("team", "calls", "dataset"),
        ("calls", "vector", "memory"),
        ("team", "vector", "hindsight"),
    ]
}


def episodes_in(batches):
    """Each whole episode's rows, as dicts, put together as a module with a simple buffer would: column by column."""
    steps, episodes = nest.concatenate(list(batches)), []
    for column in range(steps["reward"].shape[1]):
        rows = []
        for time in range(len(steps["reward"])):
            rows.append(nest.map_nest(lambda values: values[time, column].tolist(), steps))  # noqa: B023
            if rows[-1]["terminated"] or rows[-1]["truncated"]:
                episodes.append(rows)
                rows = []
    return episodes


def end_of(row):
    return "terminated" if row["terminated"] else "truncated" if row["truncated"] else ""

"""The jobs whose folders are kept in release_2. They use only what that release's manual shows, so do not edit them."""

import functools
from dataclasses import dataclass

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from pettingzoo import ParallelEnv

import parmod as pm
from parmod.agents import PPO

KEPT_AT, RESUMED_TO = 120, 160
DATASET = "logs.npz"
LICENSED_ENV = "tests.compatibility.jobs_2:licensed_cartpole"
API_KEY, PASSWORD = "made-up-key-7f3a9c", "made-up-password-51e8"


class Corridor(gym.Env):
    """Pays for staying near a goal that moves by `pace` with each episode, which a plain attribute counts."""

    observation_space = spaces.Box(-20, 20, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length, pace):
        self.length, self.pace = length, pace
        self.episodes, self.time, self.position = 0, 0, 0.0

    def observe(self):
        return np.array([self.position, self.time / self.length], np.float32)

    def goal(self):
        return self.pace * self.episodes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.time, self.position = self.episodes + 1, 0, float(self.np_random.uniform(-1, 1))
        return self.observe(), {}

    def step(self, action):
        self.time, self.position = self.time + 1, self.position + int(action) - 0.5
        return self.observe(), -abs(self.position - self.goal()), False, self.time == self.length, {}


def corridor_of(length):
    return lambda: Corridor(length, pace=0.0)


class Race(ParallelEnv):
    """Two agents, each paid for naming the sign of its own number, less what the other is paid."""

    metadata = {"name": "race"}
    possible_agents = ["red_0", "blue_0"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self):
        self.numbers = {agent: self.rng.uniform(-1, 1, 2).astype(np.float32) for agent in self.possible_agents}
        return dict(self.numbers)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.time = np.random.default_rng(seed), list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents, self.time = self.agents, self.time + 1
        paid = {agent: float(self.numbers[agent][0] * (2 * int(actions[agent]) - 1)) for agent in agents}
        rewards = {agent: 1.5 * paid[agent] - sum(paid.values()) / 2 for agent in agents}
        is_over = self.time == 7
        self.agents = [] if is_over else agents
        ends = dict.fromkeys(agents, is_over), dict.fromkeys(agents, False)
        return self.observe(), rewards, *ends, {agent: {} for agent in agents}


def normalized_pendulum():
    return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=25))


def licensed_cartpole(api_key, url):
    """Needs both secrets as they were given. It connects to nothing."""
    if api_key != API_KEY or f":{PASSWORD}@" not in url:
        raise PermissionError("The key or the password is wrong.")
    return gym.make("CartPole-v1")


def with_goal(obs, goal):
    return np.concatenate([obs, goal], -1)


class TwoLevels(pm.Agent):
    delegates_to = ("manager", "worker")

    def initial_carry(self):
        return {"steps": 0, "goal": np.zeros(1, np.float32)}

    def act(self, obs, ctx):
        goal, is_due = ctx.carry["goal"], ctx.carry["steps"] % 2 == 0
        goal[is_due] = ctx.call("manager", obs, is_due, hold=True)["action"]
        ctx.carry["steps"] += 1
        return {"action": ctx.call("worker", with_goal(obs, goal), first=is_due)["action"], "goal": goal}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


def keep_speed(batch):
    miss = batch["next_obs"][..., 2] - batch["goal"][..., 0]
    return {"next_obs": with_goal(batch["next_obs"], batch["goal"]), "reward": -abs(miss)}


class PredictsReward(PPO):
    @dataclass(frozen=True)
    class Config(PPO.Config):
        reward_weight: float = 1.0

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.reward_head = keras.layers.Dense(1)
        self.reward_head(tf.zeros((1, self.feature_size)))

    def extra_loss(self, batch, features):
        return {
            "reward_loss": self.config.reward_weight * tf.square(self.reward_head(features)[:, 0] - batch["reward"])
        }


_ANY = {"steps": KEPT_AT, "threads": 1, "hidden": [8], "batch_size": 8, "keep_checkpoints": 1, "tensorboard": False}
_ANY |= {"eval_every": KEPT_AT, "log_every": 40}
_ONLINE = _ANY | {"eval_episodes": 2, "envs_per_worker": 2, "rollout_steps": 10}
_ROLLOUTS = _ONLINE | {"epochs": 2}
_REPLAY = _ONLINE | {"warmup_steps": 40, "buffer_size": 200}
_SHORT = {"env_kwargs": {"max_episode_steps": 25}}
_SECRETS = {"api_key": API_KEY, "url": f"https://trainer:{PASSWORD}@simulator.invalid/v1"}
_SCHEDULES = {"schedules": {"reward_weight": "linear:0", "lr": "cosine:0.0001"}, "schedule_steps": 200}
_ROUNDS = {key: value for key, value in _ONLINE.items() if key not in ("hidden", "batch_size")}
_level = functools.partial(pm.module, "ppo", hidden=[8], batch_size=8, epochs=2)
_LEVELS = {
    "agent": TwoLevels,
    "manager": _level(spec=lambda env: env.with_spaces(action=spaces.Box(-8, 8, (1,)))),
    "worker": _level(spec=lambda env: env.with_spaces(obs=spaces.Box(-8, 8, (4,))), view=keep_speed),
}
_RIVALS = {
    "red": pm.module("ppo", central_critic=True, epochs=2),
    "blue": pm.module("dqn", warmup_steps=40, buffer_size=200),
}


def _job(env, agent, **settings):
    return pm.Job(env, {"agent": agent}, **settings)


JOBS = {
    "gru": _job("parmod/CartPoleNoVelocity", "ppo", memory="gru", memory_size=4, **_ROLLOUTS),
    "lstm": _job("Pendulum-v1", "sac", memory="lstm", memory_size=4, sequence_length=4, burn_in=2, **_SHORT, **_REPLAY),
    "rivals": pm.Job(Race, _RIVALS, **_ONLINE),
    "self_play": _job(Race, "ppo", self_play=0.5, pool_size=2, pool_every=40, **_ROLLOUTS),
    "calls": pm.Job("Pendulum-v1", _LEVELS, **_SHORT, **_ROUNDS),
    "extra_loss": _job("CartPole-v1", PredictsReward, **_SCHEDULES, **_ROLLOUTS),
    "tqc": _job("Pendulum-v1", "tqc", atoms=5, **_SHORT, **_REPLAY),
    "pqn": _job("CartPole-v1", "pqn", **_ROLLOUTS),
    "bc": _job(None, "bc", dataset=DATASET, **_ANY),
    "iql": _job("Pendulum-v1", "iql", dataset=DATASET, eval_episodes=2, **_SHORT, **_ANY),
    "td3bc": _job("Pendulum-v1", "td3bc", dataset=DATASET, holdout=0.2, eval_episodes=2, **_SHORT, **_ANY),
    "normalized": _job(normalized_pendulum, "ppo", normalize_obs=False, **_ROLLOUTS),
    "partial": _job(functools.partial(Corridor, length=9, pace=0.1), "pqn", **_ROLLOUTS),
    "closure": _job(corridor_of(11), "pqn", **_ROLLOUTS),
    "secrets": _job(LICENSED_ENV, "pqn", env_kwargs=_SECRETS, **_ROLLOUTS),
}

"""Jobs in which one module hands steps to others."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import parmod as pm


def cwyc_job():
    return runpy.run_path(str(Path(__file__).parents[2] / "jobs/boxes_cwyc.py"))["job"]


def small_cwyc_job():
    """Every kind of module trains within its 2,400 steps."""
    policies = {"hidden": [8], "warmup_steps": 40, "batch_size": 8, "updates_per_round": 2}
    small = {f"policy_*.{name}": value for name, value in policies.items()}
    small |= {"model.warmup_steps": 400, "model.deviations": 2, "model.hidden": [8], "model.updates_per_round": 2}
    shape = {"workers": 2, "envs_per_worker": 4, "rollout_steps": 25, "env_kwargs": {"max_steps": 30}}
    return cwyc_job().with_settings(steps=2_400, eval_every=0, tolerance=2.0, threads=0, **small | shape)


class Clock(gym.Env):
    """Shows its name, its episode and its step, and pays the step's number. Episodes take turns in how they end."""

    observation_space, action_space = Box(0, 1e4, (3,)), Discrete(2)
    episode = -1

    def reset(self, *, seed=None, options=None):
        self.name, self.episode, self.time = (options or {}).get("name", 0), self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        is_over = self.time == 4 + (self.name + 5 * self.episode) % 9
        is_odd = self.episode % 2 == 1
        return self._observe(), float(self.time), is_over and is_odd, is_over and not is_odd, {}

    def _observe(self):
        return np.array([self.name, self.episode, self.time], np.float32)

    def get_state(self):
        return {key: getattr(self, key) for key in ("name", "episode", "time")}

    def set_state(self, state):
        vars(self).update(state)


class Idle(pm.Agent):
    def act(self, obs, ctx):
        return {"action": np.zeros(len(ctx.first), int)}

    def store_transitions(self, batch, info):
        pass

    def train(self):
        pass


class Keeper(Idle):
    """Keeps all that it gets. Its carry counts the steps of its stretch."""

    replica_scopes = ()

    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.replica_scopes = ()  # or one that overrides `act` would send its replicas all batches, in every round

    def __init__(self, scope, spec):
        super().__init__(scope, spec)
        self.batches, self.infos = [], []

    def initial_carry(self):
        return np.int64(0)

    def act(self, obs, ctx):
        ctx.carry = ctx.carry + 1
        return {"action": ctx.carry % 2, "seen_steps": np.full(len(ctx.first), ctx.env_steps)}

    def store_transitions(self, batch, info):
        self.batches.append(batch)
        self.infos.append(info)


class Options(Idle):
    """A manager picks one of two experts for three steps."""

    delegates_to = ("manager", "expert_*")

    def initial_carry(self):
        return {"expert": np.int64(0), "left": np.int64(0)}

    def act(self, obs, ctx):
        expert, left = ctx.carry["expert"], ctx.carry["left"]
        expert[left == 0] = ctx.call("manager", obs, left == 0, hold=True)["action"]
        left[:] = np.where(left == 0, 2, left - 1)
        action = np.zeros((len(obs), 1), np.float32)
        for index in range(2):
            action[expert == index] = ctx.call(f"expert_{index}", obs, expert == index)["action"]
        return {"action": action}


def options_job(**settings):
    small = {"hidden": [8], "batch_size": 10}
    replay = small | {"warmup_steps": 20, "updates_per_round": 2, "n_step": 2}
    modules = {
        "agent": Options,
        "manager": pm.module("dqn", spec=lambda env: env.with_spaces(action=Discrete(2), num_envs=1), **replay),
        "expert_0": pm.module("sac", **replay),
        "expert_1": pm.module("ppo", memory="gru", memory_size=4, previous_reward=True, epochs=1, **small),
    }
    shape = {"workers": 2, "envs_per_worker": 2, "rollout_steps": 5, "steps": 200, "eval_every": 0}
    return pm.Job("Pendulum-v1", modules, env_kwargs={"max_episode_steps": 23}, **shape | settings)

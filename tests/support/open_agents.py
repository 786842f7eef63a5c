"""Tiny jobs for the agents that take hooks."""

import gymnasium as gym
import numpy as np

import parmod as pm
from parmod.modules.networks import MLP
from tests.support.envs import Walk
from tests.support.jobs import small_job

TINY = {"envs_per_worker": 2, "rollout_steps": 10, "steps": 60, "hidden": [4], "batch_size": 10, "eval_every": 0}
TINY |= {"log_every": 1, "tensorboard": False, "anneal_steps": 0}  # so that more steps later make the same job
RAW = {"normalize_obs": False, "normalize_reward": False}
_REPLAY = {"warmup_steps": 0, "updates_per_round": 6}


def steered_walk():
    return gym.wrappers.TransformAction(Walk(), lambda action: int(action[0] > 0), gym.spaces.Box(-1, 1, (1,)))


# Each takes six gradient steps in a round.
AGENTS = {
    "ppo": (Walk, {"epochs": 3}),
    "pqn": (Walk, {"epochs": 3}),
    "dqn": (Walk, _REPLAY),
    "sac": (steered_walk, _REPLAY),
    "tqc": (steered_walk, _REPLAY | {"atoms": 3}),
    "td3": (steered_walk, _REPLAY),
    "crossq": (steered_walk, _REPLAY | {"critic_hidden": [4]}),
}


def tiny_job(name, *mixins, env=None, others=None, without=(), **settings):
    """The agent of that name, or its subclass with these mixins."""
    pm.register("model", "dense", lambda obs, width=3: MLP(obs.size, [], width))
    agent = type("Mine", (*mixins, pm.lookup("module", name)), {}) if mixins else name
    settings = {key: value for key, value in (TINY | AGENTS[name][1] | settings).items() if key not in without}
    return small_job(env or AGENTS[name][0], agent, others, **settings)


def weights(job, folder):
    return pm.load(folder, job=job.with_settings(jobdir=folder)).get_params()[1]


def under(params, prefix):
    found = {path.removeprefix(prefix): value for path, value in params.items() if path.startswith(prefix)}
    assert found, prefix
    return found


def are_equal(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[path], second[path]) for path in first)

"""Small datasets, written as other tools would write them."""

import os
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import parmod as pm
from parmod.datasets.dataset import Dataset
from parmod.datasets.sources import open_source
from parmod.runtime.config.job_config import JobConfig
from parmod.runtime.config.offline import spec_of_data
from parmod.utils import nest
from parmod.utils.spaces import Spec
from tests.support.envs import AnySpaces
from tests.support.jobs import small_job
from tests.support.modules import Linear
from tests.support.tabular import machine


class Slide(gym.Env):
    """The spaces of `numbered`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.array([self.np_random.integers(9), 0], np.float32)
        return self.obs, {}

    def step(self, action):
        self.obs = self.obs + np.array([0, 1], np.float32)
        return self.obs, -float(abs(action[0] - 1)), False, bool(self.obs[1] >= 5), {}


def numbered(lengths=(3, 2, 4), terminal=(1,)):
    """D4RL's columns. An observation is its episode and step, and a reward its row. The others end by timeouts."""
    episode, step = np.array([(e, t) for e, length in enumerate(lengths) for t in range(length)]).T
    is_last, obs = step == np.array(lengths)[episode] - 1, np.stack([episode, step], 1).astype(np.float32)
    return {
        "observations": obs,
        "next_observations": obs + np.float32([0, 1]),
        "actions": 2 * np.sin(obs.sum(1, keepdims=True)),
        "rewards": np.arange(len(obs), dtype=np.float32),
        "terminals": is_last & np.isin(episode, terminal),
        "timeouts": is_last & ~np.isin(episode, terminal),
    }


def write_flat(path, columns):
    columns = {name: own for name, own in nest.named_leaves(columns) if own is not None}
    if str(path).endswith(".npz"):
        np.savez(path, **columns)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    return str(path)


DATASET_JOBS = ("bc on a dataset", "td3bc on a dataset", "iql and a model on a dataset", "a user's module on a dataset")
DATASET_JOBS += ("cql on a dataset that is a table",)


def dataset_jobs(folder):
    """Jobs that must have the same bits after any kill, and under any placement."""
    path = write_flat(Path(folder, "a.npz"), numbered([7, 3, 9, 5, 1] * 8, range(0, 40, 3)))
    small = {
        "dataset": path,
        "hidden": [16],
        "batch_size": 16,
        "updates_per_round": 10,
        "steps": 200,
        "eval_every": 100,
    }
    log, columns = machine().log(0, 40)
    log.to_csv(table := Path(folder, "log.csv"))
    model = {"model": pm.module("forward_model", hidden=[8], updates_per_round=2)}
    jobs = (
        small_job(None, "bc", **small),
        small_job(Slide, "td3bc", prioritized=True, n_step=3, envs_per_worker=2, **small),
        small_job(None, "iql", model, **small),
        small_job(Slide, Linear, dataset=path, steps=200),
        small_job(None, "cql", **small | {"dataset": table, "columns": columns}),
    )
    return dict(zip(DATASET_JOBS, jobs, strict=True))


def random_episodes(observation_space, action_space, lengths=(3, 1, 4)):
    """In Minari's columns. The second terminates."""
    for number, space in enumerate((observation_space, action_space)):
        space.seed(number)
    return [
        {
            "observations": nest.stack([observation_space.sample() for _ in range(length + 1)]),
            "actions": nest.stack([action_space.sample() for _ in range(length)]),
            "rewards": np.arange(length) + 0.5,
            "terminations": (np.arange(length) == length - 1) & (number == 1),
            "truncations": (np.arange(length) == length - 1) & (number != 1),
        }
        for number, length in enumerate(lengths)
    ]


def write_minari(name, episodes, observation_space, action_space, within="", **options):
    """By Minari itself, into the folder `minari`."""
    root = Path(within, "minari").absolute()
    with (
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(root)),
        warnings.catch_warnings(action="ignore"),
    ):
        buffers = [EpisodeBuffer(**episode) for episode in episodes]
        own = {"observation_space": observation_space, "action_space": action_space}
        minari.create_dataset_from_buffers(name, buffers, **own, **options)
    return str(root / name)


def read(path, env=None, info_keys=()):
    """All of its steps as parmod reads them, and its hash."""
    source = open_source(path)
    spec = (
        Spec.from_env(AnySpaces(*env) if isinstance(env, tuple) else env) if env else spec_of_data(source, JobConfig())
    )
    dataset = Dataset(source, spec, info_keys)
    try:
        return dataset.take(np.arange(dataset.ends[-1])), dataset.digest
    finally:
        dataset.close()


def assert_equal(first, second):
    first, second = dict(nest.named_leaves(first)), dict(nest.named_leaves(second))
    assert first.keys() == second.keys()
    for name, array in first.items():
        np.testing.assert_array_equal(array, second[name], name)

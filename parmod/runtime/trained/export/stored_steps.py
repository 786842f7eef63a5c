"""Real observations for an export that has no env to play: a job's dataset, its buffer, or where its envs stood."""

import contextlib
import itertools
from collections.abc import Generator

import numpy as np

from parmod.datasets.columns import Steps
from parmod.modules.context import Context
from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.buffer_files import read_replay
from parmod.runtime.checkpoints.format import WORKERS_FILE
from parmod.runtime.loop.job_datasets import open_dataset
from parmod.runtime.trained.collection import episodes_of
from parmod.runtime.trained.export.players import Sample, Sampler
from parmod.runtime.trained.export.policy_graph import PolicyGraph
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import archive, nest
from parmod.utils.seeding import GlobalStream

_STEPS = 5_000


def stored_samples(trained: Trained, graph: PolicyGraph) -> tuple[str, Sample | None, Sample | None]:
    """Where the steps are from, and those of every other episode and of the rest."""
    resolved = trained.resolved
    if resolved.config.dataset:
        source, episodes = "dataset", _of_dataset(trained, graph)
    elif buffers := _buffers_of_observations(trained):
        source, episodes = "buffer", episodes_of(buffers[0], np.random.default_rng(0))
    else:
        source, episodes = "checkpoint", _of_envs(trained)
    samplers, steps = [Sampler(trained, graph) for _ in range(2)], 0
    with contextlib.closing(episodes), GlobalStream(0):
        for sampler, episode in zip(itertools.cycle(samplers), episodes):
            steps += _replay(sampler, nest.rows_at(episode, slice(_STEPS)), trained)
            if steps >= 2 * _STEPS:
                break
    return source, samplers[0].sample(), samplers[1].sample()


def _replay(sampler: Sampler, episode: Steps, trained: Trained) -> int:
    """Returns its length. Without a hidden state, its steps go at once."""
    length = len(episode["reward"])
    size = 1 if sampler.initial_carry() else length
    ctx = Context(np.random.default_rng(0), True, trained.env_steps, modules=trained.helpers)
    rewards = np.concatenate([[0.0], episode["reward"]])
    for rows in np.arange(length).reshape(-1, size):
        ctx.first, ctx.reward, ctx.mask = rows == 0, rewards[rows], episode["mask"][rows] if "mask" in episode else None
        sampler._begin_episodes(ctx)
        sampler.act(nest.rows_at(episode["obs"], rows), ctx)
    return length


def _of_dataset(trained: Trained, graph: PolicyGraph) -> Generator[Steps, None, None]:
    if trained.resolved.team:
        return
    with contextlib.closing(open_dataset(trained.resolved, str(trained.resolved.config.dataset))) as dataset:
        for index in np.random.default_rng(0).permutation(len(dataset.ends)):
            steps = dataset.take(np.arange(dataset.ends[index] - dataset.lengths[index], dataset.ends[index]))
            yield steps | ({"obs": graph.normalization(steps["obs"])} if graph.normalization else {})


def _buffers_of_observations(trained: Trained) -> list:
    shapes = {path: space.shape for path, space in nest.named_leaves(trained.spec.obs)}
    return [
        buffer
        for buffer in read_replay(trained.checkpoint, trained.resolved.acting_scope)
        if {path: column.shape[1:] for path, column in nest.named_leaves(buffer._ring.layout["obs"])} == shapes
    ]


def _of_envs(trained: Trained) -> Generator[Steps, None, None]:
    if trained.resolved.team or not trained.env_steps:
        return
    for worker in migrate.collector_state(archive.read(trained.checkpoint.folder / WORKERS_FILE))["workers"]:
        envs = worker["envs"]
        for row in np.flatnonzero(~envs["ended"]):
            step = {name: envs[name] for name in ("obs", "mask") if envs[name] is not None}
            yield nest.rows_at(step, [row]) | {"reward": np.zeros(1)}

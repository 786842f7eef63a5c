"""Writes a trained job's experience as a dataset: new episodes of its policy, or what its replay buffer holds."""

import contextlib
import os
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.buffers import ReplayBuffer
from parmod.datasets import minari_writer, tables
from parmod.datasets.columns import Steps
from parmod.envs.group import COLUMNS
from parmod.envs.restore.snapshots import Statistics
from parmod.runtime.checkpoints.buffer_files import read_replay
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.trained.evaluation import Evaluation, open_for_evaluation
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import caller, nest, wrappers
from parmod.utils.errors import UsageError
from parmod.utils.seeding import GlobalStream
from parmod.utils.settings import check_range, convert
from parmod.utils.spaces import Spec, leaves_like


def write_dataset(
    trained: Trained,
    out: str | os.PathLike,
    episodes: Any,
    noise: Any,
    env: Any,
    settings: Mapping[str, Any],
    *,
    replay: bool,
) -> dict[str, Any]:
    folder, noise_option = Path(out).expanduser().absolute(), caller.option("noise")
    if not (is_table := tables.is_table(folder)):
        minari_writer.require_writable(folder)
    elif folder.exists():
        raise UsageError(f"{folder} exists already. Choose another place, or delete it first.")
    if replay == (episodes is not None):
        raise UsageError(f"Give either {caller.option('episodes')} to play, or {caller.switch('replay')}.")
    if replay and (noise or env is not None or settings):
        raise UsageError("A replay buffer is written as it is, so it takes no noise, env or settings.")
    agent = trained.resolved.modules[trained.resolved.acting_scope].name
    if replay:
        if len(policies := trained.policies()) > 1:
            raise UsageError(
                f"Each policy has a buffer of its own, and a dataset holds one. Play new {caller.option('episodes')}."
            )
        trained = policies[0]
        spec, env_spec, recorded = trained.spec, None, _replay_episodes(trained)
        description = f"The replay buffer of {agent} on {trained.resolved.env_name} at {trained.env_steps} steps."
    else:
        evaluation = Evaluation(trained, episodes, env, {**settings, "job.returns": "task"})
        noise = convert(noise_option, noise or 0, float)
        playing, spec = evaluation.resolved.for_evaluation()
        spec = spec._roster.spec(with_state=True) if spec._roster else spec
        has_choices = any(space.kind != "box" for space in nest.leaves(spec.action))
        check_range(noise_option, noise, {"low": 0, "high": 1 if has_choices else None})
        env_spec, recorded = _env_spec(playing), evaluation.record(noise)
        description = (
            f"{agent} after {trained.env_steps} steps of training, on {playing.env_name} with noise {noise:g}."
        )
    returns, lengths, about = list[float](), list[int](), {}

    def tallied() -> Iterator[Steps]:
        for steps in recorded:
            returns.append(float(steps["reward"].sum()))
            lengths.append(len(steps["reward"]))
            yield steps

    with contextlib.closing(recorded):  # if a write fails, the episodes under way must end too
        if is_table:
            from parmod.datasets.tables import writer

            about = {"columns": writer.write(folder, tallied(), spec)}
        else:
            minari_writer.write(
                folder, tallied(), spec, env_spec, {"algorithm_name": agent, "description": description}
            )
    return {
        "path": str(folder),
        "episodes": len(returns),
        "steps": sum(lengths),
        "mean_return": float(np.mean(returns)),
        **about,
    }


def _env_spec(playing: ResolvedJob) -> gym.envs.registration.EnvSpec | None:
    """The env's Gymnasium spec, if that alone builds the same env again."""
    make = playing.make_env
    if isinstance(make.source, gym.envs.registration.EnvSpec) and not (make.wrappers or playing.config.vector):
        with contextlib.closing(make()) as env, contextlib.suppress(TypeError, ValueError):
            env.spec.to_json()
            return None if Statistics(wrappers.layers(env)).statistics() else env.spec  # the data is not normalised
    return None


def _replay_episodes(trained: Trained) -> Generator[Steps, None, None]:
    scope = trained.resolved.acting_scope
    if dataset := trained.resolved.config.dataset:
        raise UsageError(f"This job's buffer held the dataset {dataset}, of which it keeps no copy.")
    if len(buffers := read_replay(trained.checkpoint, scope)) != 1:
        raise UsageError(f"{scope} must have one ReplayBuffer with steps in it, and has {len(buffers)}.")
    _require_plain_steps(buffers[0], trained.spec, scope)
    if cause := _why_steps_differ(trained, next(episodes_of(buffers[0]))):
        raise UsageError(
            f"This job {cause}, so its buffer holds other numbers than the env gave. "
            f"Play new {caller.option('episodes')} instead."
        )
    return episodes_of(buffers[0])


def _why_steps_differ(trained: Trained, episode: Steps) -> str | None:
    """What makes the stored steps differ from the env's, if anything."""
    from parmod.modules.base import ParallelModule

    scope, modules = trained.resolved.acting_scope, trained.resolved.modules
    if trained.env_statistics:
        return "has an env with a normalising wrapper"
    if getattr(modules[scope].config, "clip_reward", False):
        return "has clip_reward"
    if "view" in trained.checkpoint.manifest["settings"]["modules"][scope].get("functions", ()):
        return f"gives {scope} a view"
    for name, module in modules.items():
        annotates = getattr(module.factory, "annotate", ParallelModule.annotate) is not ParallelModule.annotate
        if annotates and (module.spec or _replaces_columns(trained.modules[name], episode)):
            return f"lets {name} annotate its batches"
    return None


def _replaces_columns(annotator: Any, episode: Steps) -> bool:
    """Whether `annotate` overwrites a column. It gets extreme rewards, as it may leave the stored ones alone."""
    batch = nest.map_nest(lambda column: column[:, None], episode)
    batch["reward"] = np.resize(np.array([-1e3, 0, 1e3], np.float32), batch["reward"].shape)
    annotated = nest.read_only(batch)
    try:
        with GlobalStream(0):
            annotated |= annotator.annotate(annotated) or {}
    except KeyError:  # it reads a column that no buffer keeps
        return True
    pairs = zip(nest.leaves(batch), leaves_like(batch, annotated), strict=True)
    return not all(np.array_equal(*pair) for pair in pairs)


def _require_plain_steps(buffer: ReplayBuffer, spec: Spec, scope: str) -> None:
    for name, spaces in (("obs", spec.obs), ("action", spec.action)):
        stored = {path: column.shape[1:] for path, column in nest.named_leaves(buffer._ring.layout[name])}
        if stored != {path: space.shape for path, space in nest.named_leaves(spaces)}:
            raise UsageError(
                f"{scope}'s buffer holds another {name} than its spaces have, so it is no dataset of them."
            )


def episodes_of(buffer: ReplayBuffer, rng: np.random.Generator | None = None) -> Generator[Steps, None, None]:
    """The buffer's episodes, in the order in which they began, or else shuffled by `rng`."""
    ring = buffer._ring
    ids = np.arange(ring.steps.start, ring.steps.end)
    ids = ids[ring.episode_of(ids).argsort(kind="stable")]
    episodes = np.split(ids, np.flatnonzero(np.diff(ring.episode_of(ids))) + 1)
    if rng:
        rng.shuffle(episodes)
    for episode_ids in episodes:
        steps = {name: ring.read(name, episode_ids) for name in COLUMNS if name in ring.layout}
        if "next_mask" in steps and "mask" not in steps:  # DQN keeps none for an episode's first step
            steps["mask"] = np.ones_like(steps["next_mask"])
        yield steps


def collect(
    jobdir: str | os.PathLike,
    out: str | os.PathLike,
    episodes: int | None = None,
    *,
    noise: float = 0.0,
    replay: bool = False,
    env: Any = None,
    best: bool = False,
    checkpoint: int | None = None,
    job: JobSpec | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Write `episodes` of a job's greedy policy, or its `replay` buffer, as a Minari folder or a CSV or Parquet file.

    For a Box, `noise` is the standard deviation of Gaussian noise, as a share of half the action range. For discrete
    actions it is the probability of a random one. The other arguments are those of `evaluate`. It returns the dataset's
    `path`, `episodes`, `steps` and `mean_return`, and for a table the `columns` that read it.
    """
    trained = open_for_evaluation(jobdir, best=best, checkpoint=checkpoint, job=job)
    return write_dataset(trained, out, episodes, noise, env, settings, replay=convert("replay", replay, bool))

"""Finds a carry that outlives its episode, and a learner that replays a rollout unlike its actor played it."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parmod.modules.agent import Context
from parmod.modules.base import Batch
from parmod.utils import nest
from parmod.utils.errors import UsageError, unknown
from parmod.utils.findings import Finding
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import leaves_like

logger = logging.getLogger(__name__)
_PAST_STEPS, _NEW_STEPS = 8, 3
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 4, 40
_LEAK = "after an episode has ended in the rollout, so its carry leaks. Restart it wherever batch['first'] is True"
_OPENING = "until the first episode begins in the rollout. Start from batch['carry'][0]"
_ANYWHERE = (
    "in all parts of a rollout. Start from batch['carry'][0], restart wherever batch['first'] is True, and give the "
    "networks what act() gave them"
)


def _play(agent: Any, seen: Batch, restarts: np.ndarray, others: Any) -> tuple[Any, list[np.ndarray]]:
    """The last carry, and all that the agent does from the step on at which `restarts` begin a new episode."""
    ctx, done = Context(np.random.default_rng(0), env_steps=10**9, modules=others), []
    with GlobalStream(0):
        for time in range(_PAST_STEPS + _NEW_STEPS):
            step = nest.map_nest(lambda column, time=time: column[time], seen)
            ctx.first, ctx.mask = restarts * (time == _PAST_STEPS) | (time == 0), step.get("mask")
            agent._begin_episodes(ctx)
            action = agent.act(step["obs"], ctx)["action"]
            ctx.reward = step["reward"]
            if time >= _PAST_STEPS:
                done += [np.array(own) for own in nest.leaves([action, ctx.carry]) if own is not None]
    return ctx.carry, done


def check_actor(agent: Any, batch: Batch, others: Any) -> Iterator[Finding]:
    """Some envs get two different pasts, and then the same new episode."""
    (time, envs), steps = batch["reward"].shape, np.arange(_PAST_STEPS + _NEW_STEPS)[:, None]
    restarts = np.arange(envs) % 2 == min(envs - 1, 1)
    is_other = (steps < _PAST_STEPS) & restarts
    columns = {name: batch[name] for name in ("obs", "mask", "reward") if name in batch}

    def played(shift: Any) -> tuple[Any, list[np.ndarray]]:
        places = (steps + shift * (time // 2)) % time, (np.arange(envs) + shift) % envs
        return _play(agent, nest.map_nest(lambda column: column[places], columns), restarts, others)

    (carry, usual), (_, after_other) = played(np.zeros_like(is_other, int)), played(is_other.astype(int))
    if carry is not None and not all(map(_is_same, usual, after_other)):
        has_start = agent._carry_at_start() is not None
        advice = "Keep each env's state in its own row of ctx.carry, and nowhere else."
        advice = advice if has_start else "Write initial_carry(), and the worker restarts it with each episode."
        yield Finding("carry", f"The carry leaks: what act() does in an episode depends on the one before. {advice}")


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, atol=1e-5, equal_nan=True) if first.dtype.kind == "f" else (first == second).all()


def _errors(agent: Any, batch: Batch) -> dict[str, np.ndarray]:
    """For each column that the learner computes again, its distance from the actor's at each step."""
    label, errors = f"{type(agent).__name__}.recompute_columns", {}
    with GlobalStream(0):
        columns = agent.recompute_columns(nest.read_only(batch))
    if not isinstance(columns, dict):
        raise UsageError(
            f'{label} must return columns by name, as in {{"log_prob": ...}}, not a {type(columns).__name__}.'
        )
    for name, column in columns.items():
        if name not in batch:
            raise UsageError(unknown(f"column from {label}:", name, batch) + " act() must return it too.")
        errors[name] = np.zeros(batch["reward"].shape)
        for acted, own in zip(nest.leaves(batch[name]), leaves_like(batch[name], column), strict=True):
            if np.shape(own) != acted.shape:
                raise UsageError(f"{label} must give {name!r} the shape {acted.shape}, not {np.shape(own)}.")
            distance = np.abs(np.asarray(own, float) - acted) / np.maximum(np.abs(acted), 1)
            errors[name] = np.maximum(errors[name], distance.reshape(*acted.shape[:2], -1).max(-1))
    return errors


def check_learner(agent: Any, roll_out: Callable[[], Batch], tolerance: float) -> Iterator[Finding]:
    """`roll_out` acts with the learner's weights. It is called until an episode has begun in mid-rollout."""
    batches = [roll_out()]
    if not _errors(agent, batches[0]):
        if "carry" in batches[0]:
            logger.warning(
                "%s has a carry, but its learner is not compared with its actor. For that, write recompute_columns.",
                type(agent).__name__,
            )
        return
    while len(batches) < _FEWEST_ROLLOUTS or (len(batches) < _MOST_ROLLOUTS and not _has_a_start(batches[-1])):
        batches.append(roll_out())
    errors = nest.concatenate([_errors(agent, batch) for batch in batches], 1)
    first = nest.concatenate([batch.get("first", np.zeros(batch["reward"].shape)) != 0 for batch in batches], 1)
    starts = first.cumsum(0)
    for name, error in errors.items():
        if (is_wrong := ~(error <= tolerance)).any():
            where = _ANYWHERE if "carry" in batches[0] else "with the same weights"
            if "carry" in batches[0] and (starts > first[0])[is_wrong].all():
                where = _LEAK
            elif "carry" in batches[0] and not starts[is_wrong].any():
                where = _OPENING
            yield Finding("carry", f"The learner's {name!r} differs from the actor's by {error.max():.2g}, {where}.")
            return


def _has_a_start(batch: Batch) -> bool:
    return "carry" not in batch or batch["first"][1:].any()


def with_wrong(name: str, batch: Batch) -> Batch:
    """The batch with other values in the column `first` or `carry`."""
    return batch | {name: nest.map_nest(lambda own: own + 0.5 if own.dtype.kind == "f" else own == 0, batch[name])}


def columns_replayed(agent: Any, batch: Batch) -> list[str]:
    """Those of `first` and `carry` on which `recompute_columns` depends."""
    if not {"first", "carry"} <= batch.keys():
        return []

    def recomputed(own: Batch) -> list[np.ndarray]:
        with GlobalStream(0):
            return list(map(np.asarray, nest.leaves(agent.recompute_columns(nest.read_only(own)))))

    usual = recomputed(batch)
    return [name for name in ("first", "carry") if not all(map(_is_same, usual, recomputed(with_wrong(name, batch))))]

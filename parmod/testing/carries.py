"""Finds a carry (an RNN's hidden state) that outlives its episode, and a learner that unrolls it unlike the actor."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from parmod.graphs.compiled import compiled
from parmod.modules.base import Batch
from parmod.modules.calls import take_step
from parmod.modules.context import Context
from parmod.state.walker import StateTree
from parmod.utils import nest
from parmod.utils.errors import UsageError, unknown
from parmod.utils.findings import Finding
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import leaves_like

logger = logging.getLogger(__name__)
_PAST_STEPS, _NEW_STEPS = 8, 3
_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 4, 40
_COLUMNS = {"first": "Restart the carry wherever it is True", "carry": "Start from batch['carry'][0]"}
_STUCK = "and act() never changes the carry. Assign the next one to ctx.carry"
_LEAK = "after an episode has ended in the rollout, so its carry leaks. Restart it wherever batch['first'] is True"
_OPENING = "until the first episode begins in the rollout. Start from batch['carry'][0]"
_ANYWHERE = (
    "in all parts of a rollout. Start from batch['carry'][0], restart wherever batch['first'] is True, and give the "
    "networks what act() gave them"
)


def _play(agent: Any, seen: Batch, restarts: np.ndarray, others: Any) -> tuple[Any, list[np.ndarray]]:
    """Returns the last carry, and the actions and carries from the step at which `restarts` begin a new episode."""
    ctx, done = Context(env_steps=10**9, modules=others), []
    for time in range(_PAST_STEPS + _NEW_STEPS):
        with GlobalStream(time):
            ctx.rng = np.random.default_rng(time)  # how much the steps before drew may depend on the past
            step = nest.rows_at(seen, time)
            ctx.first, ctx.mask = restarts * (time == _PAST_STEPS) | (time == 0), step.get("mask")
            agent._begin_episodes(ctx)
            action = take_step(agent, step["obs"], ctx)["action"]
            ctx.reward = step["reward"].copy()
            if time >= _PAST_STEPS:
                done += [np.array(leaf) for leaf in nest.leaves([action, ctx.carry]) if leaf is not None]
    return ctx.carry, done


def check_actor(agent: Any, batch: Batch, others: Any) -> Iterator[Finding]:
    """Some envs get two different histories and then the same new episode, in which they must act alike."""
    (time, envs), steps = batch["reward"].shape, np.arange(_PAST_STEPS + _NEW_STEPS)[:, None]
    restarts = np.arange(envs) % 2 == min(envs - 1, 1)
    is_other = (steps < _PAST_STEPS) & restarts
    columns = {name: batch[name] for name in ("obs", "mask", "reward") if name in batch}

    def played(shift: Any) -> tuple[Any, list[np.ndarray]]:
        places = (steps + shift * (time // 2)) % time, (np.arange(envs) + shift) % envs
        return _play(agent, nest.rows_at(columns, places), restarts, others)

    (carry, usual), (_, after_other) = played(np.zeros_like(is_other, int)), played(is_other.astype(int))
    if carry is not None and not all(map(_is_same, usual, after_other)):
        has_start = agent._carry_at_start() is not None
        advice = "Keep each env's state in its own row of ctx.carry, and nowhere else."
        advice = advice if has_start else "Write initial_carry(), and the worker restarts it with each episode."
        yield Finding("carry", f"The carry leaks: what act() does in an episode depends on the one before. {advice}")


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    if np.shape(first) != np.shape(second) or np.asarray(first).dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)


def _errors(agent: Any, batch: Batch) -> dict[str, np.ndarray]:
    """Returns for each column that the learner recomputes its distance from the actor's at each step."""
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
        for acted, recomputed in zip(nest.leaves(batch[name]), leaves_like(batch[name], column), strict=True):
            if np.shape(recomputed) != acted.shape:
                raise UsageError(f"{label} must give {name!r} the shape {acted.shape}, not {np.shape(recomputed)}.")
            distance = np.abs(np.asarray(recomputed, float) - acted) / np.maximum(np.abs(acted), 1)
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
            if "carry" not in batches[0]:
                where = "with the same weights"
            elif all((carry == carry[:1]).all() for carry in nest.leaves(batches[0]["carry"])):
                where = _STUCK
            else:
                is_leak = (starts > first[0])[is_wrong].all()
                where = _LEAK if is_leak else _ANYWHERE if starts[is_wrong].any() else _OPENING
            yield Finding("carry", f"The learner's {name!r} differs from the actor's by {error.max():.2g}, {where}.")
            return


def _has_a_start(batch: Batch) -> bool:
    return "carry" not in batch or batch["first"][1:].any()


def check_greedy_step(agent: Any, batch: Batch, others: Any) -> Iterator[Finding]:
    if agent._has_memory or agent._exported_carry() is None:
        return
    ctx, greedy_step = Context(greedy=True, env_steps=10**9, modules=others), compiled(agent.greedy_step, jit=False)
    for time in range(min(len(batch["reward"]), _PAST_STEPS)):
        step = nest.rows_at(batch, time)
        ctx.first, ctx.mask = np.full(len(step["reward"]), time == 0), step.get("mask")
        agent._begin_episodes(ctx)
        exported = greedy_step(step["obs"], ctx.carry, ctx.mask, ctx.reward)
        with GlobalStream(0):
            acted = agent.act(step["obs"], ctx)["action"], ctx.carry
        ctx.reward = step["reward"].copy()
        for name, from_act, from_step in zip(("actions", "carry"), acted, exported, strict=False):
            if not all(map(_is_same, nest.leaves(from_act), leaves_like(from_act, from_step))):
                yield Finding(
                    "carry", f"greedy_step and a greedy act() differ in their {name}, and so would an export."
                )
                return


def _with_wrong(name: str, batch: Batch, steps: slice = slice(None)) -> Batch:
    def wrong(column: np.ndarray) -> np.ndarray:
        changed = column.copy()
        changed[steps] = column[steps] + 0.5 if column.dtype.kind == "f" else column[steps] == 0
        return changed

    return batch | {name: nest.map_nest(wrong, batch[name])}


def columns_replayed(agent: Any, batch: Batch) -> list[str] | None:
    """Returns which of `first` and `carry` `recompute_columns` depends on, or None if training may need neither."""
    keeps_steps = StateTree(agent).buffers or any(isinstance(value, (list, deque)) for value in vars(agent).values())
    if agent._has_memory or keeps_steps or not {"first", "carry"} <= batch.keys():  # it may replay whole episodes
        return None

    def recomputed(columns: Batch) -> list[np.ndarray]:
        with GlobalStream(0):
            return list(map(np.asarray, nest.leaves(agent.recompute_columns(nest.read_only(columns)))))

    usual = recomputed(batch)
    return [name for name in _COLUMNS if not all(map(_is_same, usual, recomputed(_with_wrong(name, batch))))]


def check_training(needed: list[str], batch: Batch, ignores: Callable[[Callable], bool]) -> Iterator[Finding]:
    """`ignores(change)` trains on changed batches, and says whether the weights came out as usual.

    A learner that uses one of the two columns needs the other too, unless it takes each step's carry as it is stored.
    """
    ignored = [name for name in _COLUMNS if ignores(partial(_with_wrong, name))]
    if (
        ignored == ["first"] and ("first" in needed or ignores(partial(_with_wrong, "carry", steps=slice(1, None))))
    ) or (ignored == ["carry"] and not _has_a_copy_of_the_carry(batch)):
        needed = ignored
    for name in ignored:
        if name in needed:
            fault = f"Training ignores batch[{name!r}], so it replays unlike the actor."
            yield Finding("carry", f"{fault} {_COLUMNS[name]}.")


def _has_a_copy_of_the_carry(batch: Batch) -> bool:
    others = nest.leaves([column for name, column in batch.items() if name != "carry"])
    return any(np.array_equal(carry, other) for carry in nest.leaves(batch["carry"]) for other in others)

"""The greedy actions that an agent would have taken at each row of a log."""

from collections.abc import Iterator

import numpy as np

from parmod.modules.calls import take_step
from parmod.ope.log import Log
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.replicas import Replicas, Weights
from parmod.utils import nest
from parmod.utils.nest import Nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import Space

_WIDTH = 1_024


def greedy_actions(resolved: ResolvedJob, replicas: Replicas, weights: Weights, env_steps: int, log: Log) -> Nest:
    """An agent that remembers goes through each episode in order, and is told the logged actions and rewards."""
    replicas.load(weights)
    replicas.seed(0, "log")
    agent, spaces = replicas.agent, resolved.spec.action
    actions = nest.map_nest(lambda space: np.zeros((len(log.reward), *space.shape), space.dtype), spaces)
    remembers = agent._carry_at_start() is not None or bool(agent.delegates_to)
    rng = np.random.default_rng(0)
    with GlobalStream(0):
        for block in _episodes_side_by_side(log) if remembers else _rows_side_by_side(log):
            ctx = replicas.new_context(rng, greedy=True)
            ctx.env_steps = env_steps
            for time, rows in enumerate(block):
                ctx.first, ctx.reward = log.time[rows] == 0, log.reward[rows - 1].astype(np.float64)
                ctx.mask = None if log.mask is None else log.mask[rows]
                agent._begin_episodes(ctx)
                chosen = take_step(agent, nest.read_only(nest.rows_at(log.obs, rows)), ctx)["action"]
                is_new = rows != block[time - 1] if time else slice(None)
                for part, values in zip(
                    nest.leaves(actions), nest.leaves(nest.map_nest(_clipped, spaces, chosen)), strict=True
                ):
                    part[rows[is_new]] = values[is_new]
                if agent._agent_memory:
                    agent._agent_memory.write_action(ctx.carry, nest.rows_at(log.action, rows))
    return actions


def _clipped(space: Space, actions: np.ndarray) -> np.ndarray:
    return np.clip(actions, space.low, space.high) if space.kind == "box" else np.asarray(actions)


def _rows_side_by_side(log: Log) -> Iterator[np.ndarray]:
    rows = np.arange(len(log.reward))
    return (rows[None, start : start + _WIDTH] for start in range(0, len(rows), _WIDTH))


def _episodes_side_by_side(log: Log) -> Iterator[np.ndarray]:
    """`[time, episodes]` rows. A shorter episode repeats its last, and none is less than half as long as another."""
    episodes = log.lengths.argsort(kind="stable")
    while len(episodes):
        lengths = log.lengths[episodes[:_WIDTH]]
        block, episodes = np.split(episodes, [np.searchsorted(lengths, 2 * lengths[0], "right")])
        yield log.starts[block] + np.minimum(np.arange(log.lengths[block[-1]])[:, None], log.lengths[block] - 1)

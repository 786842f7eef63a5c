"""How closely an agent's greedy actions match recorded ones."""

import dataclasses
from typing import Any

import numpy as np

from parmod.modules.base import Batch
from parmod.modules.calls import take_step
from parmod.modules.distributions import centre_and_radius
from parmod.runtime.config.job_config import HELD_OUT_ACCURACY, HELD_OUT_LOSS
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.replicas import Replicas, Weights
from parmod.utils import nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import at_choices, has_only_choices, leaves_like

_LEAST_PROBABILITY = 1e-12


class Imitation:
    def __init__(self, resolved: ResolvedJob) -> None:
        self._spaces, self._stream = resolved.spec.action, GlobalStream(0)
        self._replicas = Replicas(resolved, self._stream)
        self._has_only_choices = has_only_choices(self._spaces)

    def begin(self, weights: Weights, env_steps: int) -> None:
        self._stream.seed(0)
        self._replicas.load(weights)
        self._replicas.seed(0, "held out")
        self._ctx = self._replicas.new_context(np.random.default_rng(0), greedy=True)
        self._ctx.env_steps, self._last_reward = env_steps, 0.0

    def scores(self, batch: Batch) -> dict[str, float]:
        """Means over `[time, 1, ...]` steps, which follow the last call's. An agent with a carry takes them in turn."""
        rows = nest.map_nest(lambda column: column[:, 0], batch)
        rows["last_reward"] = np.append(self._last_reward, rows["reward"][:-1])
        self._last_reward, count = rows["reward"][-1], len(rows["reward"])
        size = count if self._replicas.agent._carry_at_start() is None else 1
        with self._stream:
            parts = [
                self._of(nest.map_nest(lambda own, at=at: own[at : at + size], rows)) for at in range(0, count, size)
            ]
        return {name: float(np.mean([part[name] for part in parts])) for name in parts[0]}

    def _of(self, rows: Batch) -> dict[str, Any]:
        agent, ctx, obs = self._replicas.agent, self._ctx, nest.read_only(rows["obs"])
        ctx.first, ctx.mask, ctx.reward = rows["first"], rows.get("mask"), rows["last_reward"]
        agent._begin_episodes(ctx)
        shares = agent.estimate(obs, dataclasses.replace(ctx)).get("probabilities") if self._has_only_choices else None
        own, recorded = (leaves_like(self._spaces, of) for of in (take_step(agent, obs, ctx)["action"], rows["action"]))
        loss, count, matches = 0.0, len(rows["reward"]), []
        for space, ours, theirs in zip(nest.leaves(self._spaces), own, recorded, strict=True):
            if space.kind == "box":
                error = (np.clip(ours, space.low, space.high) - theirs).reshape(count, -1)
                loss += np.square(error / centre_and_radius(space)[1]).mean()
            else:
                matches.append((np.asarray(ours) == theirs).reshape(count, -1))
        if not matches:
            return {HELD_OUT_LOSS: loss}
        accuracy = np.concatenate(matches, 1).mean()
        if shares is None:
            return {HELD_OUT_LOSS: loss + 1 - accuracy, HELD_OUT_ACCURACY: accuracy}
        surprise = -np.log(np.maximum(at_choices(np.asarray(shares), self._spaces, rows["action"]), _LEAST_PROBABILITY))
        return {HELD_OUT_LOSS: surprise.sum(1).mean(), HELD_OUT_ACCURACY: accuracy}

"""Scores how closely an agent's greedy actions match the held-out actions of a dataset."""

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

_MIN_PROBABILITY = 1e-12


class Imitation:
    def __init__(self, resolved: ResolvedJob, scope: str) -> None:
        self._spaces, self._stream = (resolved.modules[scope].spec or resolved.spec).action, GlobalStream(0)
        self.replicas = Replicas(dataclasses.replace(resolved, acting_scope=scope), self._stream)
        called = [name for name, module in resolved.modules.items() if module.is_called and not module.agents]
        self._has_carry = any(self.replicas.modules[name]._carry_at_start() is not None for name in (scope, *called))
        self._has_only_choices = has_only_choices(self._spaces)

    def begin(self, weights: Weights, env_steps: int) -> None:
        self._stream.seed(0)
        self.replicas.load(weights)
        self.replicas.seed(0, "held out")
        self._ctx = self.replicas.new_context(np.random.default_rng(0), greedy=True)
        self._ctx.env_steps, self._last_reward = env_steps, 0.0

    def scores(self, batch: Batch) -> dict[str, float]:
        """Mean scores over `[time, 1, ...]` steps that follow the last call's. A recurrent agent takes them singly."""
        rows = nest.map_nest(lambda column: column[:, 0], batch)
        rows["last_reward"] = np.append(self._last_reward, rows["reward"][:-1])
        self._last_reward, count = rows["reward"][-1], len(rows["reward"])
        size = 1 if self._has_carry else count
        with self._stream:
            parts = [
                self._score_rows(nest.rows_at(rows, slice(start, start + size))) for start in range(0, count, size)
            ]
        return {name: float(np.mean([part[name] for part in parts])) for name in parts[0]}

    def _score_rows(self, rows: Batch) -> dict[str, Any]:
        agent, ctx, obs = self.replicas.agent, self._ctx, nest.read_only(rows["obs"])
        ctx.first, ctx.mask, ctx.reward = rows["first"], rows.get("mask"), rows["last_reward"]
        agent._begin_episodes(ctx)
        probabilities = None
        if self._has_only_choices:
            probabilities = agent.estimate(obs, dataclasses.replace(ctx)).get("probabilities")
        greedy_parts = leaves_like(self._spaces, take_step(agent, obs, ctx)["action"])
        if agent._agent_memory:  # the next observation follows from the recorded action
            agent._agent_memory.write_action(ctx.carry, rows["action"])
        recorded_parts = leaves_like(self._spaces, rows["action"])
        loss, count, matches = 0.0, len(rows["reward"]), []
        for space, greedy, recorded in zip(nest.leaves(self._spaces), greedy_parts, recorded_parts, strict=True):
            if space.kind == "box":
                error = (np.clip(greedy, space.low, space.high) - recorded).reshape(count, -1)
                loss += np.square(error / centre_and_radius(space)[1]).mean()
            else:
                matches.append((np.asarray(greedy) == recorded).reshape(count, -1))
        if not matches:
            return {HELD_OUT_LOSS: loss}
        accuracy = np.concatenate(matches, 1).mean()
        if probabilities is None:
            return {HELD_OUT_LOSS: loss + 1 - accuracy, HELD_OUT_ACCURACY: accuracy}
        likelihood = at_choices(np.asarray(probabilities), self._spaces, rows["action"])
        cross_entropy = -np.log(np.maximum(likelihood, _MIN_PROBABILITY))
        return {HELD_OUT_LOSS: cross_entropy.sum(1).mean(), HELD_OUT_ACCURACY: accuracy}

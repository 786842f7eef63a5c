"""Turns the batches of a multi-agent env into one policy's batches, which hold only the moves that its agents made."""

from collections.abc import Iterator

import numpy as np

from parmod.envs.multi_agent.team_group import entries, side_by_side
from parmod.modules.base import Batch, RoundInfo
from parmod.modules.calls import Steps
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.call_router import SETTLED, Router
from parmod.runtime.workers.module_view import View
from parmod.utils import nest


class PolicyRouter(Router):
    """Has a queue for each agent of each env. The module's view is applied last, so it too sees only real moves."""

    def __init__(self, resolved: ResolvedJob, scope: str, *, wants_env_reward: bool) -> None:
        recipe, roster = resolved.modules[scope], resolved.spec._roster
        assert recipe.spec
        columns = recipe.spec.num_envs
        super().__init__(View(scope, None, recipe.spec), resolved.config.rollout_steps, columns, columns)
        self._module_view = recipe.view and View(scope, recipe.view, recipe.spec)
        self._agents, self._agent_indices = recipe.agents, [roster.agents.index(agent) for agent in recipe.agents]
        self._has_masks, self._has_state = recipe.agents[0] in roster.masked, recipe.spec.state is not None
        self._wants_env_reward = wants_env_reward

    def route(self, batch: Batch, steps: Steps | None, info: RoundInfo) -> Iterator[tuple[Batch, RoundInfo]]:
        if steps:
            steps = steps | {"env": steps["env"] * len(self._agents) + steps["agent"]}
        for routed, routed_info in super().route(self._by_agent(batch), steps, info):
            yield self._module_view.of(routed) if self._module_view else routed, routed_info

    def _by_agent(self, batch: Batch) -> Batch:
        """The env's columns as `[time, envs * agents, ...]`."""
        before, after, agents = batch["obs"], batch["next_obs"], self._agents
        acts, terminated, truncated = (
            entries(after[name], self._agent_indices) != 0 for name in ("acts", "terminated", "truncated")
        )
        is_cut = np.repeat(batch["truncated"], len(agents), 1)  # also by a resume, or in async mode
        columns = {
            "reward": entries(after["reward"], self._agent_indices),
            "next_obs": side_by_side(after["agents"], agents, 1),
            "terminated": terminated,
            "truncated": truncated | is_cut,
            SETTLED: acts | terminated | truncated,
        }
        if self._has_masks:
            for name, obs in (("mask", before), ("next_mask", after)):
                columns[name] = side_by_side(obs["masks"], agents, 1) != 0
        if self._has_state:
            for name, obs in (("state", before), ("next_state", after)):
                state = batch.get(name, obs["agents"])
                columns[name] = nest.map_nest(lambda part: np.repeat(part, len(agents), 1), state)
        return columns | ({"env_reward": columns["reward"]} if self._wants_env_reward else {})

    def _env_columns(self, batch: Batch, steps: Steps | None) -> Batch:
        return batch | {"truncated": batch["truncated"] & ~batch["terminated"]}

    def cut(self, envs: np.ndarray) -> None:
        super().cut(np.repeat(envs, len(self._agents)))

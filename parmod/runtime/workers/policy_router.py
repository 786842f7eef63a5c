"""Turns the batches of an env with several agents into one policy's, which hold its agents' real moves alone."""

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
    """Each agent of each env has a queue. The view comes last, so that it too sees only moves that were made."""

    def __init__(self, resolved: ResolvedJob, scope: str, *, wants_env_reward: bool) -> None:
        own, roster = resolved.modules[scope], resolved.spec._roster
        assert own.spec
        columns = own.spec.num_envs
        super().__init__(View(scope, None, own.spec), resolved.config.rollout_steps, columns, columns)
        self._own_view = own.view and View(scope, own.view, own.spec)
        self._agents, self._places = own.agents, [roster.agents.index(agent) for agent in own.agents]
        self._has_masks, self._has_state = own.agents[0] in roster.masked, own.spec.state is not None
        self._wants_env_reward = wants_env_reward

    def route(self, batch: Batch, steps: Steps | None, info: RoundInfo) -> Iterator[tuple[Batch, RoundInfo]]:
        steps = steps and steps | {"env": steps["env"] * len(self._agents) + steps["agent"]}
        for own, own_info in super().route(self._by_agent(batch), steps, info):
            yield self._own_view.of(own) if self._own_view else own, own_info

    def _by_agent(self, batch: Batch) -> Batch:
        before, after, agents = batch["obs"], batch["next_obs"], self._agents
        acts, terminated, truncated = (
            entries(after[name], self._places) != 0 for name in ("acts", "terminated", "truncated")
        )
        is_cut = np.repeat(batch["truncated"], len(agents), 1)  # also by a resume, or in async mode
        columns = {
            "reward": entries(after["reward"], self._places),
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
                columns[name] = nest.map_nest(
                    lambda own: np.repeat(own, len(agents), 1), batch.get(name, obs["agents"])
                )
        return columns | ({"env_reward": columns["reward"]} if self._wants_env_reward else {})

    def _seen(self, batch: Batch, steps: Steps | None) -> Batch:
        return batch | {"truncated": batch["truncated"] & ~batch["terminated"]}

    def cut(self, envs: np.ndarray) -> None:
        super().cut(np.repeat(envs, len(self._agents)))

"""A multi-agent env's dataset in which each row is the step of one agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parmod.datasets.columns import AGENT, Steps
from parmod.datasets.dataset import Dataset
from parmod.datasets.sources import Source
from parmod.utils import nest
from parmod.utils.spaces import Spec


class AgentRows(Dataset):
    """Its steps are read as the whole env's, with all other agents absent.

    `spec` is that of the rows' `agents`, and `joint` the whole env's. Rows that name no agent are the first one's.
    """

    def __init__(self, source: Source, spec: Spec, info_keys: Sequence[str], joint: Spec, agents: list[str]) -> None:
        super().__init__(source, spec, info_keys)
        self._joint, self._agents, self._names = joint, agents, joint._roster.agents

    def take(self, ids: np.ndarray) -> Steps:
        steps = super().take(ids)
        codes = steps.pop(AGENT, np.full(ids.shape, self._names.index(self._agents[0])))
        is_mover, has_ended = codes[..., None] == np.arange(len(self._names)), steps["terminated"] | steps["truncated"]

        def zeros(spaces: nest.Nest) -> nest.Nest:
            return nest.map_nest(lambda space: np.zeros((*ids.shape, *space.shape), space.dtype), spaces)

        def flags(where: Any) -> np.ndarray:
            return (is_mover & np.expand_dims(where, -1)).astype(np.uint8)

        def joint_obs(prefix: str) -> dict[str, Any]:
            obs = zeros(self._joint.obs)
            obs["agents"] |= dict.fromkeys(self._agents, steps[f"{prefix}obs"])
            mask = steps.pop(f"{prefix}mask", None)
            for agent, allowed in obs.get("masks", {}).items():
                allowed[...] = mask if mask is not None and agent in self._agents else 1
            return obs

        outcome = {name: flags(steps[name]) for name in ("terminated", "truncated")}
        outcome |= {"acts": flags(~has_ended), "reward": is_mover * steps["reward"][..., None]}
        joint = {"obs": joint_obs("") | {"acts": flags(True)}, "next_obs": joint_obs("next_") | outcome}
        return steps | joint | {"action": zeros(self._joint.action) | dict.fromkeys(self._agents, steps["action"])}

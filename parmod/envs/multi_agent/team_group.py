"""A worker's multi-agent envs, and the columns that a policy gets of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parmod.envs.group import EnvGroup, Reading
from parmod.envs.masks import MaskReader
from parmod.envs.multi_agent.joint_env import joint_class
from parmod.envs.multi_agent.roster import Roster
from parmod.envs.multi_agent.team_wrappers import RewardTap, tap_task_rewards
from parmod.envs.validation import EnvReader
from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest, map_nest

LIVE = -1  # the version of a policy that is learning. A frozen one has its slot in the pool.
_SAVED = ("agent_returns", "took_part", "versions")


def side_by_side(by_agent: Nest, agents: Sequence[str], axis: int) -> Nest:
    """Merges agents' arrays, which have envs on `axis`, into one with `envs * agents` there, env by env."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        shape = arrays[0].shape
        return np.stack(arrays, axis + 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])

    return map_nest(join, *(by_agent[agent] for agent in agents))


def entries(array: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    """Picks agents from `[..., envs, agents]`, and lays them out as `side_by_side` does."""
    return array[..., indices].reshape(*array.shape[:-2], -1)


class TeamGroup(EnvGroup):
    """Its rows are whole envs. `versions` says who plays each agent in the episode under way."""

    def __init__(
        self, roster: Roster, envs: list[Any], stream: tuple, max_log: int, reading: Reading, *, with_state: bool
    ) -> None:
        reader = EnvReader(reading.name, {}, is_strict=reading.is_strict)
        taps = [tap_task_rewards(env) for env in envs if reading.returns == "task"]
        self._taps: list[RewardTap] = list(filter(None, taps))
        if self._taps and list(map(str, self._taps[0].all_agents)) != roster.agents:
            raise EnvError(f"{reading.name} has other agents beneath its reward wrapper. Set returns=wrapped.")
        joints = [joint_class(env)(env, roster, reader, reading.log_info, with_state) for env in envs]
        super().__init__(roster.spec(with_state=with_state), joints, stream, max_log, reading=reading)
        for tracked, joint in zip(self.envs, joints, strict=True):
            tracked.snapshots.is_complete &= joint.saver is joint.inner  # PettingZoo's wrappers have state too
        self.roster = roster
        self._mask_readers = {agent: MaskReader(self.reader, roster.action[agent]) for agent in roster.masked}
        shape = len(envs), len(roster.agents)
        self.agent_returns, self.took_part = np.zeros(shape), np.zeros(shape, bool)
        self.versions = np.full(shape, LIVE)

    def _layers_of(self, env: Any) -> list[Any]:
        return env.layers

    def reset_ended(self, choose_options: Callable[[int], Any]) -> None:
        super().reset_ended(choose_options)
        rows = self.ended
        self.agent_returns[rows], self.took_part[rows] = self.obs["reward"][rows], self.obs["acts"][rows]

    def step(self, action: Nest) -> dict[str, Any]:
        for tap in self._taps:
            tap.paid.clear()
        return super().step(action)

    def _advance(self, next_obs: Nest, *outcomes: Any) -> dict[str, Any]:
        task_rewards = [[np.squeeze(tap.paid.get(agent, 0.0)) for agent in tap.all_agents] for tap in self._taps]
        self.agent_returns += task_rewards or next_obs["reward"]
        self.took_part |= (next_obs["acts"] != 0) | (next_obs["reward"] != 0)
        return super()._advance(next_obs, *outcomes)

    def _finish(self, row: int, terminated: bool, success: bool | None) -> None:
        super()._finish(row, terminated, success)
        indices, agents = np.flatnonzero(self.took_part[row]), self.roster.agents
        returns, is_frozen = self.agent_returns[row], self.versions[row] != LIVE
        by_agent = {agents[index]: (float(returns[index]), bool(is_frozen[index])) for index in indices}
        self._finished[-1] = (row, float(returns[indices].mean()), *self._finished[-1][2:], by_agent)

    def roll_out(
        self, step: Callable[[int], dict[str, Any]], length: int, steps: list[dict[str, Any]]
    ) -> dict[str, Any]:
        batch = super().roll_out(step, length, steps)
        if "state" in batch["obs"]:
            batch |= {"state": batch["obs"].pop("state"), "next_state": batch["next_obs"].pop("state")}
        return batch

    def check(self, batch: dict[str, Any]) -> None:
        self.reader.check_bounds({"obs": batch["obs"] | {"state": batch.get("state")}})
        for agent, reader in self._mask_readers.items():
            moves = batch["obs"]["acts"][..., self.roster.agents.index(agent)] != 0
            if moves.any():
                columns = {"mask": batch["obs"]["masks"][agent], "action": batch["action"][agent]}
                reader.check_obeyed(map_nest(lambda column: column[moves][None], columns))  # noqa: B023

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {name: getattr(self, name) for name in _SAVED}

    def set_state(self, state: dict[str, Any]) -> tuple[np.ndarray, list[str]]:
        for name in _SAVED:
            setattr(self, name, state[name].copy())
        if self.roster.masked:  # the env may have had none, or none that were read, when this was saved
            all_allowed = {agent: np.ones_like(mask) for agent, mask in self.obs["masks"].items()}
            state = state | {"obs": state["obs"] | {"masks": all_allowed | state["obs"].get("masks", {})}}
        return super().set_state(state)

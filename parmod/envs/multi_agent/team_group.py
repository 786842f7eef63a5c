"""A worker's multi-agent envs, and the columns that a policy gets of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parmod.envs.group import EnvGroup, Reading
from parmod.envs.masks import MaskReader
from parmod.envs.multi_agent.joint_env import JointEnv, SavingJointEnv, joint_class
from parmod.envs.multi_agent.joint_vector_env import JointVectorEnv, joint_vector_class
from parmod.envs.multi_agent.roster import FLAGS, Roster
from parmod.envs.multi_agent.team_wrappers import RewardTap, tap_task_rewards
from parmod.envs.random_actions import uniform_actions
from parmod.envs.validation import EnvReader
from parmod.envs.vector.group import VectorEnvGroup
from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest, map_nest

LIVE = -1  # the version of a policy that is learning. A frozen one has its slot in the pool.
BONUS = ":bonus"  # what annotate has added to the mean reward, which each agent is paid
Batch = dict[str, Any]
_OF_THE_WHOLE_ENV = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first", "state", "next_state")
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


def by_agent(batch: Batch, roster: Roster, agents: Sequence[str], *, with_state: bool) -> tuple[Batch, np.ndarray]:
    """The outcomes in a whole env's batch, as `[time, envs * agents, ...]`, and where they settle an agent's move.

    Of the further columns, a dict by agent gives each its own, and any other is the same for all.
    """
    before, after, indices = batch["obs"], batch["next_obs"], [roster.agents.index(agent) for agent in agents]
    acts, terminated, truncated = (entries(after[name], indices) != 0 for name in FLAGS)

    def spread(column: Nest) -> Nest:
        if isinstance(column, dict) and column.keys() == set(roster.agents):
            return side_by_side(column, agents, 1)
        return map_nest(lambda part: part.repeat(len(agents), 1), column)

    columns = {name: spread(column) for name, column in batch.items() if name not in _OF_THE_WHOLE_ENV}
    paid = entries(after["reward"], indices)
    columns |= {
        "reward": paid + columns.pop(BONUS, np.float32(0)),
        "env_reward": paid,
        "next_obs": spread(after["agents"]),
    }
    columns |= {"terminated": terminated, "truncated": (truncated | spread(batch["truncated"])) & ~terminated}
    for prefix, obs in (("", before), ("next_", after)):
        if agents[0] in roster.masked:
            columns[f"{prefix}mask"] = side_by_side(obs["masks"], agents, 1) != 0
        if with_state:
            state = batch.get(f"{prefix}state", obs["agents"])
            columns[f"{prefix}state"] = map_nest(lambda part: part.repeat(len(agents), 1), state)
    return columns, acts | terminated | truncated


def with_state_apart(batch: Batch) -> Batch:
    """Moves any global state out of the observations, into the columns `state` and `next_state`."""
    if "state" not in batch["obs"]:
        return batch
    obs, next_obs = dict(batch["obs"]), dict(batch["next_obs"])
    return batch | {"state": obs.pop("state"), "next_state": next_obs.pop("state"), "obs": obs, "next_obs": next_obs}


class _Teams(EnvGroup):
    """Adds the agents' accounts to a group whose rows are whole envs. `versions` says who plays each agent."""

    _taps: Sequence[RewardTap] = ()

    def _begin_accounts(self, roster: Roster, info_keys: tuple) -> None:
        self.roster, self._info_columns = roster, info_keys
        self._mask_readers = {agent: MaskReader(self.reader, roster.action[agent]) for agent in roster.masked}
        shape = self.count, len(roster.agents)
        self.agent_returns, self.took_part = np.zeros(shape), np.zeros(shape, bool)
        self.versions = np.full(shape, LIVE)

    def _joints(self) -> list[JointEnv]:
        raise NotImplementedError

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
        step = super()._advance(next_obs, *outcomes)
        for key in self._info_columns:
            column = np.array([joint.info_columns[key] for joint in self._joints()])
            step[key] = dict(zip(self.roster.agents, column.swapaxes(0, 1), strict=True))
        return step

    def random_actions(self, rng: np.random.Generator) -> Nest:
        return {agent: self.random_actions_of(agent, rng) for agent in self.roster.agents}

    def random_actions_of(self, agent: str, rng: np.random.Generator) -> Nest:
        mask = self.obs["masks"][agent] != 0 if agent in self.roster.masked else None
        return uniform_actions(self.roster.action[agent], rng, self.count, mask)

    def _finish(self, row: int, terminated: bool, success: bool | None) -> None:
        super()._finish(row, terminated, success)
        indices, agents = np.flatnonzero(self.took_part[row]), self.roster.agents
        returns, is_frozen = self.agent_returns[row], self.versions[row] != LIVE
        by_agent = {agents[index]: (float(returns[index]), bool(is_frozen[index])) for index in indices}
        self._finished[-1] = (row, float(returns[indices].mean()), *self._finished[-1][2:], by_agent)

    def roll_out(
        self, step: Callable[[int], dict[str, Any]], length: int, steps: list[dict[str, Any]]
    ) -> dict[str, Any]:
        return with_state_apart(super().roll_out(step, length, steps))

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
        if self.roster.masked:  # the env may have had none, or none that were read, when this was saved
            all_allowed = {agent: np.ones_like(mask) for agent, mask in self.obs["masks"].items()}
            state = state | {"obs": state["obs"] | {"masks": all_allowed | state["obs"].get("masks", {})}}
        outcome = super().set_state(state)
        for name in _SAVED:  # after any replay
            setattr(self, name, state[name].copy())
        return outcome


class TeamGroup(_Teams):
    """Separate PettingZoo envs."""

    def __init__(
        self,
        roster: Roster,
        envs: list[Any],
        stream: tuple,
        max_log: int,
        info_keys: tuple,
        reading: Reading,
        *,
        with_state: bool,
    ) -> None:
        reader = EnvReader(reading.name, {}, is_strict=reading.is_strict)
        self._taps = list(filter(None, [tap_task_rewards(env) for env in envs if reading.returns == "task"]))
        if self._taps and list(map(str, self._taps[0].all_agents)) != roster.agents:
            raise EnvError(f"{reading.name} has other agents beneath its reward wrapper. Set returns=wrapped.")
        joints = [joint_class(env)(env, roster, reader, reading.log_info, with_state, info_keys) for env in envs]
        super().__init__(roster.spec(with_state=with_state), joints, stream, max_log, reading=reading)
        for tracked, joint in zip(self.envs, joints, strict=True):
            tracked.snapshots.is_complete &= joint.saver is joint.inner  # PettingZoo's wrappers have state too
        self._begin_accounts(roster, info_keys)

    def _joints(self) -> list[JointEnv]:
        return [tracked.env for tracked in self.envs]


class VectorTeamGroup(_Teams, VectorEnvGroup):
    """One env that steps a batch of them. `rebuild` builds it again from a seed, if its factory takes one."""

    def __init__(
        self,
        roster: Roster,
        env: Any,
        stream: tuple,
        max_log: int,
        info_keys: tuple,
        reading: Reading,
        rebuild: Callable[[int], Any] | None,
        *,
        with_state: bool,
    ) -> None:
        reader = EnvReader(reading.name, {}, is_strict=reading.is_strict)

        def joined(batched: Any) -> JointVectorEnv:
            def make_joint(row: Any) -> JointEnv:
                return SavingJointEnv(row, roster, reader, reading.log_info, with_state, info_keys)

            return joint_vector_class(batched)(batched, make_joint, reader)

        spec = roster.spec(with_state=with_state)
        VectorEnvGroup.__init__(
            self, spec, joined(env), stream, max_log, (), reading, rebuild and (lambda seed: joined(rebuild(seed)))
        )
        self._begin_accounts(roster, info_keys)

    def _joints(self) -> list[JointEnv]:
        return self.env.joints

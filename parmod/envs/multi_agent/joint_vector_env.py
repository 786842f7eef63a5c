"""A batch of parallel multi-agent envs, stepped as one, as a vector env whose sub-envs are `JointEnv`s."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from parmod.envs.multi_agent import team_wrappers
from parmod.envs.restore.snapshots import saves_itself
from parmod.envs.validation import EnvReader
from parmod.envs.vector.infos import entry_of
from parmod.utils import nest
from parmod.utils.errors import EnvError


def is_batched(env: Any) -> bool:
    """Whether a multi-agent env stands for several."""
    return isinstance(getattr(env, "num_envs", None), (int, np.integer))


class SubEnv:
    """One row of the batch as a parallel env of its own. It only reports what the whole batch has just done."""

    def __init__(self, batched: Any, row: int) -> None:
        self._batched, self._row = batched, row
        self.possible_agents = self.agents = list(getattr(batched, "possible_agents", ()))
        self.result: tuple = ()
        self.state_space = getattr(batched, "single_state_space", getattr(batched, "state_space", None))

    @classmethod
    def first_of(cls, batched: Any) -> "SubEnv":
        """Resets the batch, so that its roster can be read."""
        first = cls(batched, 0)
        first.result = batched.reset(seed=0)
        return first

    def observation_space(self, agent: Any) -> Any:
        return (getattr(self._batched, "single_observation_space", None) or self._batched.observation_space)(agent)

    def action_space(self, agent: Any) -> Any:
        return (getattr(self._batched, "single_action_space", None) or self._batched.action_space)(agent)

    def state(self) -> Any:
        if not callable(getattr(self._batched, "state", None)):
            raise NotImplementedError
        return nest.map_nest(lambda part: part[self._row], self._batched.state())

    def reset(self, **_arguments: Any) -> tuple:
        self.agents = list(self.possible_agents)
        return self._own_row()

    def step(self, _actions: Any) -> tuple:
        _, _, terminations, truncations, _ = result = self._own_row()
        self.agents = [agent for agent in self.agents if not (terminations.get(agent) or truncations.get(agent))]
        return result

    def _own_row(self) -> tuple:
        """Of the agents that are still present."""
        *parts, infos = self.result
        try:
            rows = [
                {agent: nest.map_nest(lambda column: column[self._row], part[agent]) for agent in self.agents}
                for part in parts
            ]
        except (KeyError, IndexError, TypeError) as error:
            raise EnvError(
                f"A vector env with several agents must return an array for each, with a row for every env: {error!r}."
            ) from None
        absent = set(self.possible_agents).difference(self.agents)
        return *rows, {key: info for key, info in entry_of(dict(infos), self._row).items() if key not in absent}

    def get_state(self) -> list[int]:
        return list(map(self.possible_agents.index, self.agents))

    def set_state(self, state: list[int]) -> None:
        self.agents = [self.possible_agents[index] for index in state]


class JointVectorEnv(VectorEnv):
    """All agents begin an episode, which ends when the last of them is terminated or truncated."""

    def __init__(self, batched: Any, make_joint: Callable[[SubEnv], Any], reader: EnvReader) -> None:
        self.inner, self.layers, self.num_envs = batched, team_wrappers.layers(batched), batched.num_envs
        self.metadata, self._reader = dict(getattr(batched, "metadata", {})), reader
        mode = self.metadata.get("autoreset_mode")
        if getattr(mode, "value", mode) not in (AutoresetMode.NEXT_STEP.value, AutoresetMode.DISABLED.value):
            raise EnvError(
                f'{reader.name} needs metadata = {{"autoreset_mode": MODE}}, with "NextStep" or "Disabled". A reset in '
                "the same step would hide its agents' last observations and its last state."
            )
        self.joints = [make_joint(SubEnv(batched, row)) for row in range(self.num_envs)]
        self._observations: list[Any] = [None] * self.num_envs
        self._has_ended = np.zeros(self.num_envs, bool)

    def _results(self, method: str, *arguments: Any, **keywords: Any) -> None:
        self._reader.check_fields([result := getattr(self.inner, method)(*arguments, **keywords)], method)
        for joint in self.joints:
            joint.inner.result = result

    def _begin(self, row: int) -> None:
        sub_env = self.joints[row].inner
        sub_env.result = sub_env.result[0], sub_env.result[-1]
        self._observations[row], self._has_ended[row] = self.joints[row].reset(seed=None, options=None)[0], False

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        rows = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        self._results("reset", seed=seed, options=options)
        for row in rows.tolist():
            self._begin(row)
        return nest.stack(self._observations), {}

    def step(self, actions: Mapping[str, Any]) -> tuple:
        self._results("step", {agent: actions[str(agent)] for agent in self.inner.possible_agents})
        reward, ends, infos = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool), dict[str, Any]()
        for row, joint in enumerate(self.joints):
            if self._has_ended[row]:
                self._begin(row)
                continue
            self._observations[row], reward[row], *ends[:, row], info = joint.step(actions)
            infos = self._add_info(infos, {key: value for key, value in info.items() if value is not None}, row)
        self._has_ended = ends[0] | ends[1]
        return nest.stack(self._observations), reward, *ends, infos

    def render(self) -> Any:
        return self.inner.render()

    def close_extras(self, **_arguments: Any) -> None:
        self.inner.close()


class SavingJointVectorEnv(JointVectorEnv):
    """For a batch that has get_state and set_state."""

    def get_state(self) -> dict[str, Any]:
        joints = [joint.get_state() for joint in self.joints]
        return {"env": self.inner.get_state(), "joints": joints, "has_ended": self._has_ended}

    def set_state(self, state: dict[str, Any]) -> None:
        self.inner.set_state(state["env"])
        for joint, joint_state in zip(self.joints, state["joints"], strict=True):
            joint.set_state(joint_state)
        self._has_ended = state["has_ended"].copy()


def joint_vector_class(batched: Any) -> type[JointVectorEnv]:
    return SavingJointVectorEnv if saves_itself(batched) else JointVectorEnv

"""The agents of a PettingZoo env: their names and spaces, and what the env offers besides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.envs.masks import MASK, MASK_METHOD, choices
from parmod.envs.multi_agent import team_wrappers
from parmod.envs.validation import EnvReader, as_numbers
from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest, leaves
from parmod.utils.spaces import Encoding, Spec, convert_space

FLAGS = ("acts", "terminated", "truncated")


def has_agents(env: Any) -> bool:
    """Whether an env is multi-agent. It goes by the attributes, since one need not subclass PettingZoo's."""
    spaces = getattr(env, "observation_space", None)
    return callable(spaces) or (
        hasattr(env, "possible_agents") and not isinstance(env, (gym.Env, gym.vector.VectorEnv))
    )


def has_own_mask(obs: Nest) -> bool:
    return isinstance(obs, dict) and MASK in obs


@dataclass(frozen=True, eq=False)
class Roster:
    """`obs` and `action` hold each agent's spaces by its name, in the order of `possible_agents`."""

    obs: dict[str, Nest]
    action: dict[str, Nest]
    masked: tuple[str, ...]
    state: Nest  # the spaces of the env's state(), or None
    takes_turns: bool
    hides_state: bool = False  # it has a state(), whose spaces are unknown

    @classmethod
    def of(cls, env: Any, name: str, encoding: Encoding, *, asks_for_masks: bool = True) -> "Roster":
        """Reads an env's roster. It resets the env, to see its infos and its state."""
        ids = list(getattr(env, "possible_agents", None) or ())
        if not ids:
            raise EnvError(f"{name} must list every agent that can ever appear in possible_agents.")
        if len(set(map(str, ids))) < len(ids):
            raise EnvError(f"{name} names an agent twice in possible_agents: {ids}.")
        obs = {str(agent): convert_space(_space(env, name, "observation", agent), encoding=encoding) for agent in ids}
        action = {
            str(agent): convert_space(_space(env, name, "action", agent), keep_uint8=False, encoding=encoding)
            for agent in ids
        }
        takes_turns = team_wrappers.takes_turns(env)
        infos = _first_infos(env, EnvReader(name, {}), takes_turns)
        gives_masks = any(isinstance(info, Mapping) and info.get(MASK) is not None for info in infos)
        gives_masks |= asks_for_masks and team_wrappers.method_by_agent(env, MASK_METHOD) is not None
        has_choices = {agent: any(space.kind != "box" for space in leaves(part)) for agent, part in action.items()}
        masked = tuple(agent for agent in obs if has_own_mask(obs[agent]) or (gives_masks and has_choices[agent]))
        state = _first_state(env)
        spaces = None if state is None else _state_spaces(env, state, encoding)
        return cls(obs, action, masked, spaces, takes_turns, state is not None and spaces is None)

    @property
    def agents(self) -> list[str]:
        return list(self.obs)

    def mask_size(self, agent: str) -> int:
        return choices(self.action[agent]) if agent in self.masked else 0

    def spec(self, num_envs: int = 1, make_env: Callable[[], Any] | None = None, *, with_state: bool = False) -> Spec:
        """The joint env's Spec.

        `reward` and the flags in its observation have each agent's outcome of the last step.
        """
        count, encoding = len(self.obs), leaves(self.obs)[0].encoding

        def flags(size: int) -> Nest:
            return convert_space(gym.spaces.Box(0, 1, (size,), np.uint8), encoding=encoding)

        obs = {"agents": self.obs, "reward": convert_space(gym.spaces.Box(-np.inf, np.inf, (count,)))}
        obs |= {name: flags(count) for name in FLAGS}
        if self.masked:
            obs["masks"] = {agent: flags(self.mask_size(agent)) for agent in self.masked}
        if with_state and self.state is not None:
            obs["state"] = self.state
        return Spec(obs, self.action, num_envs, make_env, _roster=self)


def _space(env: Any, name: str, kind: str, agent: Any) -> gym.Space:
    try:
        space = getattr(env, f"{kind}_space")(agent)
    except (AttributeError, KeyError, TypeError) as error:
        raise EnvError(f"{name} needs a method {kind}_space(agent) that knows {agent!r}: {error!r}.") from None
    if not isinstance(space, gym.Space):
        raise EnvError(f"{name}'s {kind}_space({agent!r}) must return a Gymnasium space, not {space!r}.")
    return space


def _first_infos(env: Any, reader: EnvReader, takes_turns: bool) -> list[Any]:
    try:
        result = env.reset(seed=0, options=None)
        if takes_turns:
            return [env.last()[-1], *env.infos.values()]
    except (Exception, SystemExit) as error:
        reader.blame(error, "reset")
    reader.check_fields([result], "reset")
    return list(result[1].values())


def _first_state(env: Any) -> Any:
    """The result of `state()`, or None. An env may keep data under that name, also beneath a wrapper."""
    if not (callable(getattr(env, "state", None)) and callable(getattr(getattr(env, "unwrapped", env), "state", None))):
        return None
    try:
        return env.state()
    except NotImplementedError:
        return None


def _state_spaces(env: Any, state: Any, encoding: Encoding) -> Nest:
    if (space := getattr(env, "state_space", None)) is None and (numbers := as_numbers(state)) is not None:
        space = gym.spaces.Box(-np.inf, np.inf, numbers.shape)
    return convert_space(space, encoding=encoding) if isinstance(space, gym.Space) else None

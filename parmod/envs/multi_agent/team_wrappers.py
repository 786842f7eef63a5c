"""Looks inside a PettingZoo env's wrappers, without importing PettingZoo."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from parmod.utils.errors import EnvError

# PettingZoo's and SuperSuit's. They share no base class that marks them.
_CHANGE_REWARDS = frozenset({"ClipRewardV1", "ClipRewardParallelV1", "aec_reward_lambda"})


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper in. Wrappers pass on what they lack, so only their own attributes count."""
    children = (getattr(env, "__dict__", {}).get(name) for name in ("env", "aec_env"))
    return [env, *next((layers(inner) for inner in children if hasattr(inner, "possible_agents")), [])]


def takes_turns(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def method_by_agent(env: Any, name: str) -> Callable[[Any], Any] | None:
    """The method of the outermost layer that has it, as a function of an agent.

    It may take the agent, return a dict by agent, or answer for whoever is to move.
    """
    owner = next((layer for layer in layers(env) if callable(inspect.getattr_static(layer, name, None))), None)
    if owner is None:
        return None
    method, agents = getattr(owner, name), frozenset(env.possible_agents)
    if inspect.signature(method).parameters:
        return method

    def answer_for(agent: Any) -> Any:
        answer = method()
        if isinstance(answer, Mapping) and answer.keys() <= agents:
            return answer.get(agent)
        if answer is not None and takes_turns(owner) and not takes_turns(env):
            raise EnvError(f"{name}() answers for one agent, and all move at once. Give parmod the turn-based env.")
        return answer

    return answer_for


class RewardTap:
    """Lies beneath a reward wrapper, and adds up what each agent is paid there."""

    def __init__(self, env: Any) -> None:
        self.env, self._takes_turns, self.all_agents = env, takes_turns(env), list(env.possible_agents)
        self.paid: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        for agent, reward in (self.env.rewards if self._takes_turns else result[1]).items():
            self.paid[agent] = self.paid.get(agent, 0.0) + reward
        return result


def tap_task_rewards(env: Any) -> RewardTap | None:
    """Puts a tap beneath the innermost reward wrapper, if there is one."""
    changers = [layer for layer in layers(env) if any(cls.__name__ in _CHANGE_REWARDS for cls in type(layer).__mro__)]
    if not changers:
        return None
    changers[-1].env = RewardTap(changers[-1].env)
    return changers[-1].env

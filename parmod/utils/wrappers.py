"""Looks inside an env's wrappers, single or vector."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

NORMALISE_REWARDS = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
CHANGE_REWARDS: Any = (gym.RewardWrapper, gym.vector.VectorRewardWrapper, *NORMALISE_REWARDS)


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env itself."""
    while isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
        yield env
        env = env.env
    yield env


def core(env: Any) -> Any:
    return list(layers(env))[-1]


def sub_envs(env: Any) -> list[Any]:
    """Those of a vector env's own envs that live in this process."""
    return list(core(env).envs) if isinstance(core(env), gym.vector.SyncVectorEnv) else []


def time_limit(env: Any) -> int:
    """The longest of its TimeLimits, or 0. One that lies inside a frame skip counts more steps than an agent takes."""
    limits = (layer._max_episode_steps for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit))
    return max(limits, default=0)


def own_method(env: Any, name: str) -> Callable[..., Any] | None:
    """The method of the outermost layer that has it."""
    return next((method for layer in layers(env) if callable(method := getattr(layer, name, None))), None)


def method_of_each(env: Any, name: str) -> Callable[..., tuple] | None:
    """For Gymnasium's own vector envs: a function that calls the method in each of their envs."""
    inner = core(env)
    if isinstance(inner, (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)) and all(
        inner.call("has_wrapper_attr", name)
    ):
        return lambda *arguments: inner.call(name, *arguments)
    return None

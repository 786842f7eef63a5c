"""Calls into the sub-envs of a Gymnasium vector env, whether they live in this process or each in its own."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from parmod.envs import normalization
from parmod.envs.restore.attributes import Attributes
from parmod.envs.restore.snapshots import Statistics
from parmod.envs.rewards import TaskRewards
from parmod.envs.validation import EnvReader
from parmod.utils import wrappers
from parmod.utils.errors import EnvError
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.spaces import convert_space

# AsyncVectorEnv.call can reach only an attribute of the env in another process, so each SubEnv is hung on its env.
_HANDLE = "_parmod_sub_env"


class SubEnv:
    """Lives in its env's process. Calling it calls one of its methods, so that one handle serves them all."""

    def __init__(self, env: Any, index: int) -> None:
        self._env, self._index = env, index
        self._rewards = TaskRewards([])
        self.attributes = Attributes(env)
        self._statistics = Statistics(wrappers.layers(env))
        self._mistake: str | None = None

    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def tap_rewards(self) -> bool:
        self._rewards = TaskRewards([self._env])
        return bool(self._rewards)

    def take_reward(self) -> float:
        """The task's reward since the last call, or NaN if that is not one number."""
        [reward] = self._rewards.unwrapped(np.full(1, np.nan))
        self._rewards.before_step()
        return float(reward)

    def watch_observations(self, name: str) -> None:
        spaces = convert_space(self._env.observation_space)
        reader = EnvReader(name, map_nest(lambda space: replace(space, dtype=space.source.dtype), spaces))

        def watched(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            try:
                reader.observations(result[:1])
            except EnvError as error:
                self._mistake = str(error)  # raising it would end this process, with a traceback
            return result

        vars(self._env).update(
            {name: functools.partial(watched, getattr(self._env, name)) for name in ("reset", "step")}
        )

    def mistake(self) -> str | None:
        return self._mistake

    def time_limit(self) -> int:
        return wrappers.time_limit(self._env)

    def statistics(self) -> list[dict[str, Any]]:
        return self._statistics.statistics()

    def set_statistics(self, statistics: list[list[dict[str, Any]]], freeze: bool) -> None:
        self._statistics.set_statistics(statistics[self._index], freeze)

    def note_start(self) -> None:
        self.attributes.note_start()

    def get_attributes(self) -> dict[str, Any]:
        return self.attributes.get_state()

    def set_attributes(self, states: list[dict[str, Any]], needs_reset: bool) -> None:
        self.attributes.set_state(states[self._index])
        if needs_reset and self.attributes.can_rewind:
            self._env.reset(seed=0)  # lazy setup must have run before its "done" flag is restored

    def rewind(self) -> None:
        self.attributes.rewind()

    def restore(self) -> list[str]:
        return self.attributes.restore()


def _with_handle(make_env: Callable[[], Any], index: int) -> Any:
    env = make_env()
    vars(env)[_HANDLE] = SubEnv(env, index)
    return env


def init_with_handles(init: Callable[..., None], env: Any, /, env_fns: Any, *arguments: Any, **keywords: Any) -> None:
    """Replaces AsyncVectorEnv.__init__, and gives each sub-env its SubEnv."""
    env_fns = [functools.partial(_with_handle, make, index) for index, make in enumerate(env_fns)]
    init(env, env_fns, *arguments, **keywords)


class SubEnvs:
    """Empty for a native vector env. `is_opaque` marks an AsyncVectorEnv that was built without handles."""

    def __init__(self, env: Any) -> None:
        core = wrappers.core(env)
        self._local = [SubEnv(inner, index) for index, inner in enumerate(wrappers.sub_envs(env))]
        is_remote = isinstance(core, AsyncVectorEnv) and all(core.call("has_wrapper_attr", _HANDLE))
        self._remote = core if is_remote else None
        self.is_opaque = isinstance(core, AsyncVectorEnv) and not is_remote
        self._outer_wrappers = [
            type(layer).__name__ for layer in wrappers.layers(env) if normalization.may_change_observations(layer)
        ]
        self._has_statistics = any(self.call_each("statistics"))
        self._has_remote_taps = self._is_watching = False

    def call_each(self, method: str, *arguments: Any) -> list[Any]:
        if self._remote is not None:
            return list(self._remote.call(_HANDLE, method, *arguments))
        return [inner(method, *arguments) for inner in self._local]

    def tap_remote_rewards(self) -> None:
        self._has_remote_taps = self._remote is not None and any(self.call_each("tap_rewards"))

    def watch_observations(self, name: str, spaces: Nest) -> None:
        """Checks integer observations in the envs' processes, since shared memory would silently cast them."""
        is_as_given = self._remote is not None and not self._outer_wrappers
        self._is_watching = is_as_given and any(space.source.dtype.kind != "f" for space in leaves(spaces))
        if self._is_watching:
            self.call_each("watch_observations", name)

    def first_mistake(self) -> str | None:
        return next(filter(None, self.call_each("mistake")), None) if self._is_watching else None

    def unwrapped(self, reward: np.ndarray) -> np.ndarray:
        """The rewards as they were before the reward wrappers in other processes."""
        if not self._has_remote_taps:
            return reward
        paid = np.array(self.call_each("take_reward"))
        return np.where(np.isnan(paid), reward, paid)

    def statistics(self) -> list[list[dict[str, Any]]]:
        by_sub_env = self.call_each("statistics") if self._has_statistics else []
        for entry in itertools.chain.from_iterable(by_sub_env):
            if "outer_wrappers" in entry:
                entry["outer_wrappers"] = self._outer_wrappers + entry["outer_wrappers"]
        return by_sub_env

    def set_statistics(self, by_sub_env: list[list[dict[str, Any]]], *, freeze: bool = False) -> None:
        if self._has_statistics and by_sub_env:
            self.call_each("set_statistics", by_sub_env, freeze)

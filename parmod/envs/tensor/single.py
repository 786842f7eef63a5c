"""One env of a TensorEnv behind Gymnasium's API."""

from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.envs.masks import MASK
from parmod.envs.tensor.dynamics import Dynamics, draw_seeds
from parmod.envs.tensor.traced import State, TracedEnv
from parmod.envs.tensor_env import TensorEnv
from parmod.utils.errors import EnvError
from parmod.utils.nest import map_nest
from parmod.utils.spaces import Space, join_observations


class SingleEnv(gym.Env):
    """A job builds one to learn the spaces, and steps it only if it has been wrapped. Until then nothing is traced."""

    transient = ("tensor_env", "_dynamics", "_state", "_length")
    render_mode = "rgb_array"

    def __init__(self, env: TensorEnv) -> None:
        name, limit = type(env).__name__, env.max_episode_steps
        for space in ("observation_space", "action_space"):
            if getattr(env, space, None) is None:
                raise EnvError(f"{name} has no {space}. Set it in the class or in __init__.")
        if not (limit is None or (isinstance(limit, (int, np.integer)) and limit >= 1)):
            raise EnvError(f"{name}.max_episode_steps must be a whole number from 1, or None, not {limit!r}.")
        self.tensor_env, self.observation_space, self.action_space = env, env.observation_space, env.action_space
        self.metadata = {"render_modes": ["rgb_array"]} | env.metadata
        self._state: State = []
        self._length = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("compute_"):  # a goal env's, for hindsight
            return getattr(self.tensor_env, name)
        raise AttributeError(name)

    @cached_property
    def _dynamics(self) -> Dynamics:
        """Outside XLA, assertions and indices are checked. JAX's code has neither, and needs XLA."""
        return Dynamics(TracedEnv(self.tensor_env, 1), None, jit=self.tensor_env._is_vectorised_by_jax)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise EnvError(f"{type(self.tensor_env).__name__} is a TensorEnv, whose reset takes no options.")
        super().reset(seed=seed)
        self._dynamics.traced.refuse_changed_values()
        empty, self._length = self._dynamics.traced.zero_state(), 0
        self._state, seen = self._dynamics.restart(empty, np.ones(1, bool), draw_seeds(self.np_random))
        return self._obs_and_info(seen["obs"], seen.get("mask"))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._state:
            raise gym.error.ResetNeeded("Call reset before step.")
        actions = join_observations(self._dynamics.traced.spec.action, [action])
        arguments = self._state, np.array([self._length]), actions, draw_seeds(self.np_random)
        self._state, outcome = self._dynamics.step(*arguments)
        self._length += 1
        obs, info = self._obs_and_info(outcome["next_obs"], outcome.get("next_mask"))
        info |= map_nest(lambda column: column[0], outcome["info"])
        return obs, float(outcome["reward"][0]), bool(outcome["terminated"][0]), bool(outcome["truncated"][0]), info

    def _obs_and_info(self, obs: Any, mask: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        def of_the_env(space: Space, column: np.ndarray) -> Any:
            return (column + getattr(space.source, "start", 0)).astype(space.source.dtype)[0]

        info = {} if mask is None else {MASK: mask[0].astype(np.int8)}
        return map_nest(of_the_env, self._dynamics.traced.spec.obs, obs), info

    def render(self) -> Any:
        return self._dynamics.traced.render(self._state)

    def get_state(self) -> tuple[State, int]:
        return self._state, self._length

    def set_state(self, state: tuple[State, int]) -> None:
        self._state, self._length = list(state[0]), state[1]

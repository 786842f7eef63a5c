"""A Gymnax env as a TensorEnv. jax2tf hands XLA the program that JAX would, so the numbers are JAX's."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import gymnax
import jax
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf

from parmod.envs.tensor_env import GYMNAX, TensorEnv
from parmod.graphs.frozen_values import Constant
from parmod.utils.errors import UsageError, unknown
from parmod.utils.nest import Nest

_NO_LIMIT = 2**31 - 1


def _space(space: Any) -> gym.Space:
    """Its registered envs have no other kinds."""
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    shape = tuple(np.atleast_1d(space.shape).astype(int))
    low, high = (np.broadcast_to(np.float32(bound), shape) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high)


class GymnaxEnv(TensorEnv, Constant):
    """Its state is the last observation, which may be random, and the leaves of Gymnax's state."""

    _is_vectorised_by_jax = True

    def __init__(self, name: str, changes: dict[str, Any]) -> None:
        if name not in gymnax.registered_envs:
            raise UsageError(unknown("Gymnax env", name, gymnax.registered_envs))
        self._name, self._changes = name, changes
        self._env, params = gymnax.make(name)
        fields = [field.name for field in dataclasses.fields(params)]
        if wrong := sorted(changes.keys() - fields):
            raise UsageError(unknown(f"parameter of {GYMNAX}{name}:", wrong[0], fields))
        self._params = params.replace(**changes)
        shown = ", ".join(f"{key}={value!r}" for key, value in changes.items())
        self.__name__ = GYMNAX + name + (shown and f"({shown})")
        self.observation_space = _space(self._env.observation_space(self._params))
        self.action_space = _space(self._env.action_space(self._params))
        self.max_episode_steps = int(self._params.max_steps_in_episode)

    def __call__(self, **changes: Any) -> "GymnaxEnv":
        """So that it is its own factory, whose `env_kwargs` are parameters."""
        return GymnaxEnv(self._name, self._changes | changes)

    def __reduce__(self) -> tuple:
        return GymnaxEnv, (self._name, self._changes)

    def reset(self, count: int, seed: tf.Tensor) -> Nest:
        return _for_each_env(self._reset_one, count)(seed)

    def observe(self, state: Nest) -> Nest:
        return state[0]

    def step(self, state: Nest, action: Nest, seed: tf.Tensor) -> tuple[Nest, Any, Any, dict[str, Any]]:
        return _for_each_env(self._step_one, state[0].shape[0])(seed, state[1], action)

    def _reset_one(self, key: Any) -> Nest:
        obs, state = self._env.reset_env(key, self._params)
        first, later = jax.eval_shape(self._first_states, key)
        # Gymnax may start with a whole number where steps give a float.
        dtypes = map(jax.numpy.result_type, jax.tree.leaves(first), jax.tree.leaves(later))
        return self._shaped(obs), list(map(jax.numpy.asarray, jax.tree.leaves(state), dtypes))

    def _first_states(self, key: Any) -> tuple[Any, Any]:
        state = jax.tree.map(jax.numpy.asarray, self._env.reset_env(key, self._params)[1])
        dtype = np.float32 if isinstance(self.action_space, gym.spaces.Box) else np.int32
        action = jax.numpy.zeros(self.action_space.shape, dtype)
        return state, self._env.step_env(key, state, action, self._params)[1]

    def _step_one(self, key: Any, leaves: list[Any], action: Any) -> Nest:
        structure = jax.tree.structure(jax.eval_shape(self._first_states, key)[0])
        obs, state, reward, is_done, info = self._env.step_env(key, structure.unflatten(leaves), action, self._params)
        # Gymnax's `done` includes the time limit, which only truncates.
        is_terminal = self._env.is_terminal(state, self._params.replace(max_steps_in_episode=_NO_LIMIT))
        terminated = is_done & (is_terminal | (state.time < self.max_episode_steps))
        pairs = zip(jax.tree.leaves(state), leaves, strict=True)
        leaves = [jax.numpy.asarray(new, old.dtype).reshape(old.shape) for new, old in pairs]
        return (self._shaped(obs), leaves), jax.numpy.reshape(reward, ()), jax.numpy.reshape(terminated, ()), info

    def _shaped(self, obs: Any) -> Any:
        return jax.numpy.asarray(obs, np.float32).reshape(self.observation_space.shape)


def _for_each_env(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """TensorFlow code that takes a seed in place of the function's key."""

    def batched(seed: Any, *arguments: Any) -> Any:
        return jax.vmap(function)(jax.random.split(seed.astype(np.uint32), count), *arguments)

    return jax2tf.convert(batched, with_gradient=False, native_serialization_platforms=["cpu"])

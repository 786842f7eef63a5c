"""TensorEnv: an env that is written in TensorFlow. This file does not import TensorFlow."""

import importlib
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from parmod.utils.errors import import_extra
from parmod.utils.nest import Nest

GYMNAX = "gymnax/"  # begins the name of a Gymnax env


class TensorEnv:
    """A batch of envs as pure TensorFlow functions, which a job compiles together with its policy.

    Every tensor has a leading axis of envs. All that changes lives in the state, which is any nest of tensors. `seed`
    is for one `tf.random.stateless_*` op, and `tf.random.split` makes more of it. parmod resets the envs that end.
    """

    observation_space: gym.Space
    """Of one env."""
    action_space: gym.Space
    """Of one env."""
    max_episode_steps: int | None = None
    """The steps after which an episode is truncated."""
    metadata: ClassVar[dict[str, Any]] = {}
    """A video follows its `render_fps`."""
    _is_vectorised_by_jax = False  # then no env can see another's numbers

    def reset(self, count: int, seed: Any) -> Nest:
        """The first state of `count` episodes."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(count, seed).")

    def observe(self, state: Nest) -> Nest:
        """The observations, or with masks `(observations, {"action_mask": mask})`."""
        raise NotImplementedError(f"{type(self).__name__} must define observe(state).")

    def step(self, state: Nest, action: Nest, seed: Any) -> tuple[Nest, Any, Any, dict[str, Any]]:
        """The next state, the reward, whether the episode has terminated, and a dict of info."""
        raise NotImplementedError(f"{type(self).__name__} must define step(state, action, seed).")

    def render(self, state: Nest) -> np.ndarray:
        """An RGB image for `--video`, of one env's state. That comes as NumPy arrays, without the axis of envs."""
        raise NotImplementedError(f"{type(self).__name__} must define render(state).")

    def as_gymnasium(self) -> gym.Env:
        """One of these envs behind Gymnasium's API, to step by hand or to wrap."""
        return importlib.import_module("parmod.envs.tensor.single").SingleEnv(self)

    @staticmethod
    def from_gymnax(name: str, **params: Any) -> Any:
        """Gymnax's env of that name, with these changes to its `EnvParams`. A job takes it in place of a factory."""
        import_extra("gymnax", "jax", GYMNAX + name)
        return importlib.import_module("parmod.envs.tensor.gymnax_env").GymnaxEnv(name, params)

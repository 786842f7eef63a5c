"""A vector env on `mujoco.batch`, which steps all simulations in one native call."""

import operator
import os
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from parmod.system import libraries
from parmod.utils.errors import EnvError, NonFiniteError, import_extra
from parmod.utils.nest import Nest, map_nest

__all__ = ["MujocoBatchEnv"]

mujoco: Any = import_extra("mujoco", "mujoco", "MujocoBatchEnv")
mujoco_batch: Any = import_extra("mujoco.batch", "mujoco", "MujocoBatchEnv")
_NO_STAGE, _ALL_STAGES = int(mujoco.mjtStage.mjSTAGE_NONE), int(mujoco.mjtStage.mjSTAGE_ACC)
_BLOWN_UP = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC")]
_NOT_COMPUTED = ("cacc", "cfrc_int", "cfrc_ext", "subtree_linvel", "subtree_angmom", "qfrc_inverse", "energy")


class _Batch(mujoco_batch.Batch):
    """Once a derived field is read, such as `xpos`, every call leaves it current, and so a function of the state."""

    def __init__(self, model: Any, count: int, threads: int) -> None:
        super().__init__(model, count, threads)
        self.stage, self.has_model_values = _NO_STAGE, False
        self._fields: dict[str, np.ndarray] = {}

    def bind(self, name: str) -> np.ndarray:
        if name not in self._fields:
            if name in _NOT_COMPUTED:
                raise EnvError(f"A step need not compute {name}, which would hold any env's numbers. Read a sensor.")
            field = self._fields[name] = super().bind(name)
            if not field.flags.writeable:
                self.stage = _ALL_STAGES
                self.forward()
        return self._fields[name]

    def expand(self, name: str) -> np.ndarray:
        self.has_model_values = True
        return super().expand(name)

    def model_values(self) -> dict[str, np.ndarray]:
        found = {name: self.expanded(name) for name in sorted(mujoco_batch.MODEL_FIELDS)}
        return {name: values.copy() for name, values in found.items() if values is not None}


class MujocoBatchEnv(VectorEnv):
    """Many simulations of one MuJoCo model, or of the XML file at that path. A subclass writes three methods on them.

    `self.batch` is the `mujoco.batch.Batch`, whose fields have a leading axis of envs. The actions are the model's
    controls, unless the subclass has a `single_action_space`. Unless it has a `single_observation_space`, `__init__`
    calls `observe` to find one, so set what that reads first.
    """

    frame_skip: int = 1
    """MuJoCo's steps in each of the env's."""
    max_episode_steps: int | None = None
    """The steps after which an episode is truncated."""
    metadata = {"autoreset_mode": AutoresetMode.DISABLED}
    transient: tuple[str, ...] = ("model", "batch", "_lengths")

    def __init__(self, model: Any, num_envs: int) -> None:
        self.model = mujoco.MjModel.from_xml_path(os.fspath(model)) if isinstance(model, (str, os.PathLike)) else model
        self.batch = _Batch(self.model, num_envs, min(libraries.default_threads(), num_envs))  # which change no bit
        self.num_envs, self._lengths = num_envs, np.zeros(num_envs, np.int64)
        if not hasattr(self, "single_action_space"):
            is_limited = self.model.actuator_ctrllimited.astype(bool)[:, None]
            low, high = np.where(is_limited, self.model.actuator_ctrlrange, [-np.inf, np.inf]).astype(np.float32).T
            self.single_action_space = gym.spaces.Box(low, high)
        if not hasattr(self, "single_observation_space"):
            self.single_observation_space = _space_of(self.observe())
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def start(self, rows: np.ndarray) -> None:
        """Begin episodes in the envs with these indices, which have the model's default state.

        Write their rows of `batch.qpos` and `batch.qvel`, and of any model values, such as `batch.expand("body_mass")`.
        Draw from `self.np_random`.
        """

    def observe(self) -> Nest:
        """The observations of all envs."""
        raise NotImplementedError(f"{type(self).__name__} must define observe().")

    def advance(self, action: Any) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """Call `simulate`, and return each env's reward, whether it has terminated, and a dict of info."""
        raise NotImplementedError(f"{type(self).__name__} must define advance(action).")

    @property
    def dt(self) -> float:
        """The seconds that `simulate` takes, by the model's own timestep."""
        return self.model.opt.timestep * self.frame_skip

    def simulate(self, control: np.ndarray) -> None:
        """Apply `[envs, actuators]` controls for `frame_skip` steps."""
        batch = self.batch
        batch.ctrl[:] = control
        batch.step(nstep=self.frame_skip, stage=batch.stage)
        if batch.warning.any() and batch.warning[:, _BLOWN_UP].any():  # MuJoCo would go on from its default state
            raise NonFiniteError(
                f"The simulation of {type(self).__name__} has become unstable. Lower the model's timestep or its "
                "forces, or give its joints damping."
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        rows = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        self.batch.reset(rows, stage=self.batch.stage)
        self._lengths[rows] = 0
        self.start(rows)
        if self.batch.has_model_values:
            self.batch.set_const(rows)
        if self.batch.stage != _NO_STAGE:
            self.batch.forward(rows)
        return map_nest(np.array, self.observe()), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        outcome = self.advance(actions)
        if not (isinstance(outcome, tuple) and len(outcome) == 3):
            raise EnvError(f"{type(self).__name__}.advance must return (reward, terminated, info).")
        reward, terminated, info = outcome
        self._lengths += 1
        truncated = self._lengths >= (self.max_episode_steps or np.inf)
        return map_nest(np.array, self.observe()), reward, terminated, truncated, info

    def get_state(self) -> dict[str, Any]:
        """Each simulation's state, with the solver's warm start, and its model values."""
        return {
            "simulations": self.batch.state.copy(),
            "model": self.batch.model_values(),
            "lengths": self._lengths.copy(),
            "rng": self.np_random.bit_generator.state,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Go on from what `get_state` gave, to the same bits."""
        defaults = {name: operator.attrgetter(name)(self.model) for name in self.batch.model_values()}
        for name, values in (defaults | state["model"]).items():
            self.batch.expand(name)[...] = values
        self.batch.state[:], self._lengths[:] = state["simulations"], state["lengths"]
        self.np_random.bit_generator.state = state["rng"]
        if self.batch.stage != _NO_STAGE:
            self.batch.forward()


def _space_of(obs: Nest) -> gym.Space:
    if isinstance(obs, dict):
        return gym.spaces.Dict([(key, _space_of(part)) for key, part in obs.items()])
    if isinstance(obs, (tuple, list)):
        return gym.spaces.Tuple(map(_space_of, obs))
    return gym.spaces.Box(-np.inf, np.inf, np.shape(obs)[1:], np.float64)

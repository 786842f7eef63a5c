"""Gymnasium spaces as modules see them. Values are converted once, at the env boundary."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from numpy.random import mtrand

from parmod.utils.errors import NonFiniteError, ParmodError, UsageError
from parmod.utils.nest import Nest, leaves, map_nest, pack_as
from parmod.utils.table_schema import TableSchema

Encoding = Literal["bounds", "bytes"]
_MAX_LISTED_CHOICES = 10_000
_MAX_CHANNELS = 16
_NO_BOUND = 2**31 - 1  # and anything beyond it, which is how people spell infinity for whole numbers


@dataclass(frozen=True, eq=False)
class Space:
    """One array of an observation or an action.

    A box is float32, or uint8 where the env's observations are. The other kinds are int32 and count from 0,
    whatever the env's `start`; `sizes` holds the number of choices at each position.
    """

    kind: Literal["box", "discrete", "multi_discrete", "multi_binary"]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    source: Any
    encoding: Encoding = "bounds"
    is_standardised: bool = False  # by a Normalizer, so that the bounds no longer hold

    @cached_property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def sizes(self) -> np.ndarray:
        return self.high + 1 if self.shape else self._one_size

    @cached_property
    def _one_size(self) -> Any:
        return self.high + 1  # a scalar, which no caller can change

    @property
    def is_bounded_box(self) -> bool:
        return self.kind == "box" and bool(np.all(np.maximum(-self.low, self.high) < 1e30))

    @property
    def is_image(self) -> bool:
        axes = (2, 3, 4) if self.encoding == "bounds" else (2, 3)
        return self.kind == "box" and self.dtype == np.uint8 and len(self.shape) in axes

    @property
    def channel_axis(self) -> int | None:
        return channel_axis(self.shape)

    @property
    def scaled_from(self) -> tuple[Any, ...]:
        """The values that an encoder maps to 0 and to 1, or nothing if it does not scale this space."""
        if self.kind != "box" or self.source.dtype.kind not in "iu":
            return ()
        if self.encoding == "bytes":
            return (0, 255) if self.dtype == np.uint8 else ()
        if self.dtype == np.uint8:
            return self.low, self.high
        bounded = self.source.bounded_below & self.source.bounded_above & (np.maximum(-self.low, self.high) < _NO_BOUND)
        return (np.where(bounded, self.low, 0), np.where(bounded, self.high, 1)) if bounded.any() else ()

    @property
    def is_read_by_bounds(self) -> bool:
        """Whether an encoder gives other features than it would with the encoding "bytes"."""
        if self.encoding == "bytes" or not self.scaled_from:
            return False
        low, high = self.scaled_from
        is_plain = np.all(low == 0) and np.all(high == (255 if self.dtype == np.uint8 else 1))
        return not is_plain or (self.is_image and len(self.shape) == 4)

    def holds(self, batch: np.ndarray) -> bool:
        """Whether a module's values lie within the bounds. A float64 may pass a Box's by its rounding."""
        margin = 1e-6 * np.maximum(np.abs(self.low), np.abs(self.high)) if self.kind == "box" else 0
        return bool(((self.low - margin <= batch) & (batch <= self.high + margin)).all())

    def from_env(self, values: Sequence[Any] | np.ndarray, *, copy: bool | None = True) -> np.ndarray:
        """Join one value per env into a fresh `[envs, ...]` array. With `copy=None` it may reuse the one given."""
        array = np.array(values, self.dtype, copy=copy)
        if array.shape[1:] != self.shape:
            raise ParmodError(f"The env returned an array of shape {array.shape[1:]} for the space {self.source}.")
        if self.kind in ("discrete", "multi_discrete"):
            array -= np.asarray(self.source.start, self.dtype)
        return array

    def to_env(self, batch: np.ndarray) -> np.ndarray:
        """A fresh `[envs, ...]` array whose rows lie in the env's space. Boxes are clipped."""
        source = self.source
        if batch.shape[1:] != self.shape:
            raise ParmodError(f"act() returned actions of shape {batch.shape}; {source} needs [envs, *{self.shape}].")
        if self.kind == "box":
            if not np.isfinite(batch).all():
                raise NonFiniteError("act() returned an action that is NaN or infinite")
            values = batch if source.dtype.kind == "f" else np.rint(batch)
            return np.minimum(np.maximum(values, source.low), source.high).astype(source.dtype, copy=False)
        if batch.dtype.kind not in "iub" or ((batch < 0) | (batch > self.high)).any():
            raise ParmodError(f"act() returned {batch.tolist()}; {source} needs whole numbers from 0 to {self.high}.")
        return (batch if self.kind == "multi_binary" else batch + source.start).astype(source.dtype)


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Of an image, counted from the end."""
    if len(shape) == 2:
        return None
    return -3 if shape[-3] < shape[-1] and shape[-3] <= _MAX_CHANNELS else -1


def convert_space(space: gym.Space, *, keep_uint8: bool = True, encoding: Encoding = "bounds") -> Nest:
    """A `Space`, or dicts and tuples of them."""
    if isinstance(space, gym.spaces.Dict):
        return {key: convert_space(item, keep_uint8=keep_uint8, encoding=encoding) for key, item in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(convert_space(item, keep_uint8=keep_uint8, encoding=encoding) for item in space)
    if isinstance(space, gym.spaces.Box):
        dtype = np.dtype(np.uint8 if keep_uint8 and space.dtype == np.uint8 else np.float32)
        with np.errstate(over="ignore"):  # float64's largest bounds mean "unbounded"
            return Space("box", space.shape, dtype, space.low.astype(dtype), space.high.astype(dtype), space, encoding)
    kind: Any
    if isinstance(space, gym.spaces.Discrete):
        kind, sizes = "discrete", np.asarray(space.n)
    elif isinstance(space, gym.spaces.MultiDiscrete):
        kind, sizes = "multi_discrete", space.nvec
    elif isinstance(space, gym.spaces.MultiBinary):
        kind, sizes = "multi_binary", np.full(space.shape, 2)
    elif type(space).__module__.startswith("gym."):
        raise UsageError(
            f"The space {space} is the old Gym's. Write `import gymnasium as gym`, or wrap it with Shimmy."
        )
    else:
        raise UsageError(
            f"parmod cannot use the space {space}. Wrap the env so that it has only Box, Discrete, MultiDiscrete "
            "and MultiBinary spaces, or Dicts and Tuples of them."
        )
    high = np.asarray(sizes - 1, np.int32)
    return Space(kind, sizes.shape, np.dtype(np.int32), np.zeros_like(high), high, space)


def copy_observation(spaces: Nest, observation: Any) -> Nest:
    """Envs may reuse their arrays, so copy what they return before calling them again."""
    return map_nest(lambda _, value: np.array(value), spaces, observation)


def join_observations(spaces: Nest, observations: Sequence[Any]) -> Nest:
    if isinstance(spaces, Space):
        return spaces.from_env(observations)
    return map_nest(lambda space, *values: space.from_env(values), spaces, *observations)


def split_actions(spaces: Nest, actions: Nest) -> Any:
    """One env action for each row of `actions`."""
    if isinstance(spaces, Space):
        rows = spaces.to_env(np.asarray(actions))
        if spaces.kind == "discrete":
            return list(rows)
        return rows if spaces.shape else [np.asarray(row) for row in rows]
    columns = [split_actions(*pair) for pair in zip(leaves(spaces), leaves_like(spaces, actions), strict=True)]
    return [pack_as(spaces, row) for row in zip(*columns, strict=True)]


def action_splitter(spaces: Nest) -> Callable[[Nest], Any]:
    """`split_actions` for these spaces. Looking a choice up is several times faster than checking and converting it."""
    if not (isinstance(spaces, Space) and spaces.kind == "discrete" and spaces.sizes <= _MAX_LISTED_CHOICES):
        return partial(split_actions, spaces)
    look_up = dict(enumerate(spaces.to_env(np.arange(int(spaces.sizes))))).__getitem__

    def split(actions: Nest) -> Any:
        if type(actions) is np.ndarray and actions.ndim == 1 and actions.dtype.kind == "i":
            try:
                return list(map(look_up, actions.tolist()))
            except KeyError:
                pass
        return split_actions(spaces, actions)

    return split


def leaves_like(spaces: Nest, values: Nest) -> list[Any]:
    """The leaves of `values` in the order of `spaces`, whatever order its dicts were built in."""
    return leaves(map_nest(lambda _, value: value, spaces, values))


def has_only_choices(spaces: Nest) -> bool:
    return all(space.kind != "box" for space in leaves(spaces))


def choice_sizes(spaces: Nest) -> np.ndarray:
    """The number of choices at each position, in the order of a flat mask."""
    return np.concatenate([np.ravel(space.sizes) for space in leaves(spaces)])


def at_choices(flat: np.ndarray, spaces: Nest, actions: Nest) -> np.ndarray:
    """Of rows that are laid out like a flat mask, the entries of the choices that `actions` make."""
    sizes = choice_sizes(spaces)
    taken = np.concatenate([part.reshape(len(part), -1) for part in leaves_like(spaces, actions)], 1)
    return np.take_along_axis(flat[: len(taken)], taken + sizes.cumsum() - sizes, 1)


@dataclass(frozen=True, eq=False)
class Spec:
    """What a module is told about the env.

    `obs` and `action` are each a `Space`, or dicts and tuples of them. `num_envs` counts the envs of all workers.
    `make_env` builds another env, for modules that need one of its methods. `state` is for a policy with
    `central_critic=true` among several agents: the spaces of its batches' columns `state` and `next_state`.
    """

    obs: Nest
    action: Nest
    num_envs: int = 1
    make_env: Callable[[], gym.Env] | None = None
    _has_own_actions: bool = False  # a module's, to which the env's masks do not apply
    state: Nest = None
    _roster: Any = None  # in the spec of a whole env with several agents
    _has_mask_in_obs: bool = False  # as PettingZoo's envs give it
    _is_tensor_env: bool = False  # and without wrappers
    _table: TableSchema | None = None  # where the spaces come from a table's columns

    @classmethod
    def from_env(
        cls,
        env: Any,
        num_envs: int = 1,
        make_env: Callable[[], gym.Env] | None = None,
        obs_encoding: Encoding = "bounds",
    ) -> "Spec":
        """The spec of a Gymnasium env, for building a module outside a job."""
        observations = getattr(env, "single_observation_space", env.observation_space)
        actions = getattr(env, "single_action_space", env.action_space)
        obs = convert_space(observations, encoding=obs_encoding)
        return cls(obs, convert_space(actions, keep_uint8=False, encoding=obs_encoding), num_envs, make_env)

    def with_spaces(
        self, obs: gym.Space | None = None, action: gym.Space | None = None, *, num_envs: int | None = None
    ) -> "Spec":
        """A copy with other Gymnasium spaces, for `pm.module(..., spec=...)`.

        For a module that `ctx.call` reaches, `num_envs` is how many columns its batches have.
        """
        spec, encoding = self, self._encoding
        if obs is not None:
            spec = replace(spec, obs=convert_space(obs, encoding=encoding), _has_mask_in_obs=False, _table=None)
        if action is not None:
            actions = convert_space(action, keep_uint8=False, encoding=encoding)
            spec = replace(spec, action=actions, _has_own_actions=True, _has_mask_in_obs=False, _table=None)
        return spec if num_envs is None else replace(spec, num_envs=num_envs)

    def with_obs_encoding(self, encoding: Encoding) -> "Spec":
        """A copy for a module that loads params which were trained with another `obs_encoding`."""
        return replace(self, obs=map_nest(lambda space: replace(space, encoding=encoding), self.obs))

    @property
    def _encoding(self) -> Encoding:
        return leaves(self.obs)[0].encoding

    @property
    def observation_space(self) -> gym.Space:
        """The env's own Gymnasium space."""
        return _source(self.obs)

    @property
    def action_space(self) -> gym.Space:
        """The env's own Gymnasium space."""
        return _source(self.action)

    @property
    def action_names(self) -> list[Any]:
        """In a job on a table without an env: its discrete actions, in the order of `q_values` and `probabilities`."""
        return [choice[0] if len(choice) == 1 else choice for choice in (self._table.choices if self._table else ())]

    def zero_obs(self, count: int = 1) -> Nest:
        """A `[count, ...]` observation, for building networks."""
        return map_nest(lambda space: np.zeros((count, *space.shape), space.dtype), self.obs)

    def discrete_actions(self, agent: str) -> int:
        """The number of actions, or an error that says why `agent` cannot act here."""
        if not (isinstance(self.action, Space) and self.action.kind == "discrete"):
            raise UsageError(f"{agent} needs Discrete actions, but this env has {self.action_space}. Try ppo.")
        return int(self.action.sizes)

    def bounded_actions(self, agent: str) -> Space:
        """The Box of actions, or an error that says why `agent` cannot act here."""
        if not (isinstance(self.action, Space) and self.action.kind == "box"):
            raise UsageError(f"{agent} needs Box actions, but this env has {self.action_space}. Try ppo.")
        if not self.action.is_bounded_box:
            raise UsageError(
                f"{agent} needs finite action bounds, but this env has {self.action_space}. Give it some with "
                "gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high)), or use ppo."
            )
        return self.action


def source_of(spaces: Nest) -> gym.Space:
    """With the keys in their order, where a `Spec`'s own properties sort them."""
    if isinstance(spaces, dict):
        return gym.spaces.Dict([(key, source_of(item)) for key, item in spaces.items()])
    return gym.spaces.Tuple(map(source_of, spaces)) if isinstance(spaces, tuple) else spaces.source


def _source(spaces: Nest) -> gym.Space:
    if isinstance(spaces, dict):
        return gym.spaces.Dict({key: _source(item) for key, item in spaces.items()})
    if isinstance(spaces, tuple):
        return gym.spaces.Tuple(map(_source, spaces))
    # So that sample() draws from the caller's global stream, which a job seeds and saves.
    space = copy.copy(spaces.source)
    space._np_random = np.random.Generator(mtrand.get_bit_generator())
    return space

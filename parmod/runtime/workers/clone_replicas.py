"""Acts with a policy from a dataset in an env whose spaces hold the same values in another way."""

from typing import Any

import numpy as np

from parmod.modules.agent import Context
from parmod.runtime.config.clone_spaces import can_play, is_file, parts_for, start_of
from parmod.runtime.config.eval_env import require_same_spaces
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.workers.replicas import Replicas
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import Space, Spec

_NOT_OFFERED = -1


def _env_values(array: Any, space: Space) -> np.ndarray:
    """`[envs, size]`, as the env counts them."""
    flat = np.reshape(array, (len(array), -1))
    return flat if space.kind == "box" else flat + start_of(space)


def _in_space(values: np.ndarray, space: Space) -> np.ndarray:
    values = values if space.kind == "box" else values - start_of(space)
    return values.astype(space.dtype, copy=False).reshape(len(values), *space.shape)


def _mask_widths(space: Space) -> np.ndarray:
    return np.ones(space.size, int) if space.kind == "box" else np.ravel(space.sizes)


class _TranslatedEnvs:
    """Stands in for a `group` of envs, with the policy's spaces."""

    group: Any

    def __init__(self, name: str, env: Spec, policy: Spec) -> None:
        self._name, self._env, self._policy = name, env, policy
        self._shown = dict(nest.named_leaves(env.obs))
        self._sources = [parts_for(space, path, self._shown) for path, space in nest.named_leaves(policy.obs)]
        self._taken = dict(nest.named_leaves(policy.action))
        entries, self._env_width = self._mask_entries()
        self._entries, self._firsts = np.concatenate(entries), np.cumsum([0, *map(len, entries[:-1])])
        self._has_same_masks = np.array_equal(self._entries, np.arange(self._env_width))

    def _mask_entries(self) -> tuple[list[np.ndarray], int]:
        """For each position of the policy's action, where its choices are in the env's mask. Also that mask's width."""
        entries, width = {path: list[np.ndarray]() for path in self._taken}, 0
        for path, offered in nest.named_leaves(self._env.action):
            taken, lows = self._taken[path], offered.low.ravel() + start_of(offered)
            positions = zip(_mask_widths(taken), start_of(taken), _mask_widths(offered), lows, strict=True)
            for count, start, env_count, low in positions:
                values = start + np.arange(count)
                places = np.full(count, width) if offered.kind == "box" else width + values - low
                entries[path].append(places if taken.kind == "box" else np.where(values < low, _NOT_OFFERED, places))
                width += int(env_count)
        return [position for part in entries.values() for position in part], width

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    @property
    def obs(self) -> Nest:
        arrays, parts = dict(nest.named_leaves(self.group.obs)), []
        for space, paths in zip(nest.leaves(self._policy.obs), self._sources, strict=True):
            part = _in_space(np.concatenate([_env_values(arrays[path], self._shown[path]) for path in paths], 1), space)
            if space.kind != "box":  # a state that the data never visited has a one-hot code of zeros
                part = np.where((part < 0) | (part > space.high), space.sizes, part)
            parts.append(part)
        return nest.pack_as(self._policy.obs, parts)

    @property
    def mask(self) -> np.ndarray | None:
        mask, is_offered = self.group.mask, self._entries != _NOT_OFFERED
        if self._has_same_masks or (mask is None and is_offered.all()):
            return mask
        if mask is None:
            return np.tile(is_offered, (self.group.count, 1))
        if mask.shape[1] != self._env_width:
            raise UsageError(f"{self._name} gave a mask of {mask.shape[1]} entries, for {self._env_width} choices.")
        allowed = mask[:, self._entries] & is_offered
        if not np.logical_or.reduceat(allowed, self._firsts, 1).all():
            raise UsageError(
                f"{self._name} allows only actions that the dataset never showed. Name the env when you train on it."
            )
        return allowed

    def step(self, action: Nest) -> dict[str, Any]:
        chosen = dict(nest.named_leaves(action))
        parts = [
            _in_space(_env_values(chosen[path], self._taken[path]), space)
            for path, space in nest.named_leaves(self._env.action)
        ]
        return self.group.step(nest.pack_as(self._env.action, parts))


class CloneReplicas(Replicas):
    def __init__(self, resolved: ResolvedJob, stream: GlobalStream) -> None:
        assert resolved.eval_env
        name, env = f"The evaluation env {resolved.eval_env.name}", resolved.eval_env.spec
        if not can_play(env, resolved.spec, is_guessed=is_file(resolved.config) and not resolved.has_env):
            require_same_spaces(name, env, resolved.spec, in_any_order=True)
        super().__init__(resolved, stream)
        self._envs = _TranslatedEnvs(name, env, resolved.spec)

    def step(self, envs: Any, ctx: Context) -> dict[str, Any]:
        self._envs.group = envs
        return super().step(self._envs, ctx)

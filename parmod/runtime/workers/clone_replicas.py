"""Plays a policy that was trained on a dataset in an env whose spaces hold the same values in another layout."""

from typing import Any

import numpy as np

from parmod.modules.context import Context
from parmod.runtime.config.clone_spaces import can_play, is_file, parts_for, start_of
from parmod.runtime.config.eval_env import require_same_spaces
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.config.table_spaces import TableInEnv
from parmod.runtime.workers.replicas import Replicas
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.seeding import GlobalStream
from parmod.utils.spaces import Space, Spec

_NOT_OFFERED = -1


def _env_values(array: Any, space: Space) -> np.ndarray:
    """`[envs, size]`, with a discrete space's `start` added."""
    flat = np.reshape(array, (len(array), -1))
    return flat if space.kind == "box" else flat + start_of(space)


def _to_space(values: np.ndarray, space: Space) -> np.ndarray:
    """The inverse of `_env_values`."""
    values = values if space.kind == "box" else values - start_of(space)
    return values.astype(space.dtype, copy=False).reshape(len(values), *space.shape)


def _mask_widths(space: Space) -> np.ndarray:
    return np.ones(space.size, int) if space.kind == "box" else np.ravel(space.sizes)


class _TranslatedEnvs:
    """Wraps a `group` of envs, and presents it with the policy's spaces."""

    group: Any

    def __init__(self, name: str, env: Spec, policy: Spec) -> None:
        self._name, self._env, self._policy = name, env, policy
        self._env_obs_spaces = dict(nest.named_leaves(env.obs))
        self._sources = [parts_for(space, path, self._env_obs_spaces) for path, space in nest.named_leaves(policy.obs)]
        self._policy_action_spaces = dict(nest.named_leaves(policy.action))
        heads, self._env_width = self._mask_layout()
        self._mask_indices = np.concatenate(heads)
        self._head_starts = np.cumsum([0, *map(len, heads[:-1])])
        self._has_same_masks = np.array_equal(self._mask_indices, np.arange(self._env_width))

    def _mask_layout(self) -> tuple[list[np.ndarray], int]:
        """For each head of the policy's action, its choices' indices in the env's mask. Also that mask's width."""
        heads, width = {path: list[np.ndarray]() for path in self._policy_action_spaces}, 0
        for path, offered in nest.named_leaves(self._env.action):
            taken, lows = self._policy_action_spaces[path], offered.low.ravel() + start_of(offered)
            ranges = zip(_mask_widths(taken), start_of(taken), _mask_widths(offered), lows, strict=True)
            for count, start, env_count, low in ranges:
                values = start + np.arange(count)
                indices = np.full(count, width) if offered.kind == "box" else width + values - low
                heads[path].append(indices if taken.kind == "box" else np.where(values < low, _NOT_OFFERED, indices))
                width += int(env_count)
        return [head for part in heads.values() for head in part], width

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    @property
    def obs(self) -> Nest:
        arrays, parts = dict(nest.named_leaves(self.group.obs)), []
        for space, paths in zip(nest.leaves(self._policy.obs), self._sources, strict=True):
            values = [_env_values(arrays[path], self._env_obs_spaces[path]) for path in paths]
            part = _to_space(np.concatenate(values, 1), space)
            if space.kind != "box":  # a state that the data never visited has a one-hot code of zeros
                part = np.where((part < 0) | (part > space.high), space.sizes, part)
            parts.append(part)
        return nest.pack_as(self._policy.obs, parts)

    @property
    def mask(self) -> np.ndarray | None:
        mask, is_offered = self.group.mask, self._mask_indices != _NOT_OFFERED
        if self._has_same_masks or (mask is None and is_offered.all()):
            return mask
        if mask is None:
            return np.tile(is_offered, (self.group.count, 1))
        if mask.shape[1] != self._env_width:
            raise UsageError(f"{self._name} gave a mask of {mask.shape[1]} entries, for {self._env_width} choices.")
        allowed = mask[:, self._mask_indices] & is_offered
        if not np.logical_or.reduceat(allowed, self._head_starts, 1).all():
            raise UsageError(
                f"{self._name} allows only actions that the dataset never showed. Name the env when you train on it."
            )
        return allowed

    def step(self, action: Nest) -> dict[str, Any]:
        chosen = dict(nest.named_leaves(action))
        parts = [
            _to_space(_env_values(chosen[path], self._policy_action_spaces[path]), space)
            for path, space in nest.named_leaves(self._env.action)
        ]
        return self.group.step(nest.pack_as(self._env.action, parts))


class _EnvsAsRows:
    """The same for a policy from a table."""

    group: Any

    def __init__(self, table: TableInEnv) -> None:
        self._table = table

    def __getattr__(self, name: str) -> Any:
        return getattr(self.group, name)

    @property
    def obs(self) -> Nest:
        return self._table.obs(self.group.obs)

    @property
    def mask(self) -> np.ndarray | None:
        return self._table.mask(self.group.mask)

    def step(self, action: Nest) -> dict[str, Any]:
        return self.group.step(self._table.action(action))


class CloneReplicas(Replicas):
    def __init__(self, resolved: ResolvedJob, stream: GlobalStream) -> None:
        assert resolved.eval_env
        name, env = f"The evaluation env {resolved.eval_env.name}", resolved.eval_env.spec
        spec, is_guessed = resolved.spec, is_file(resolved.config) and not resolved.has_env
        if not (spec._table or can_play(env, spec, is_guessed=is_guessed)):
            require_same_spaces(name, env, spec, in_any_order=True)
        super().__init__(resolved, stream)
        self._envs = _EnvsAsRows(TableInEnv(name, env, spec)) if spec._table else _TranslatedEnvs(name, env, spec)

    def step(self, envs: Any, ctx: Context) -> dict[str, Any]:
        self._envs.group = envs
        return super().step(self._envs, ctx)

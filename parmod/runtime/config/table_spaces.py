"""How a policy from a table plays an env, whose observations and actions hold the values of its columns."""

from typing import Any

import numpy as np

from parmod.datasets.tables.env_columns import columns_by_part
from parmod.runtime.config.clone_spaces import start_of
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec
from parmod.utils.table_schema import UNKNOWN, codes_of


class TableInEnv:
    """Refuses an env that the policy cannot play."""

    def __init__(self, name: str, env: Spec, policy: Spec) -> None:
        assert policy._table
        self._name, self._env, self._policy, self._schema = name, env, policy, policy._table
        schema = self._schema
        try:
            if env._roster:
                raise UsageError("It has several agents.")
            for column, values in (schema.obs | schema.action).items():
                if values and isinstance(values[0], str):
                    raise UsageError(f"The column {column} is text, and an env has only numbers.")
            self._obs = columns_by_part(list(schema.obs), env.obs, "obs", needs_all=False)
            self._actions = columns_by_part(list(schema.action), env.action, "action")
            self._require_actions()
        except UsageError as error:
            raise UsageError(f"{name} does not fit the table that the policy learned from. {error}") from None

    def _require_actions(self) -> None:
        space = self._policy.action
        extremes = np.arange(space.sizes) if self._schema.choices else np.stack([space.low, space.high])
        for (path, offered), values in zip(nest.named_leaves(self._env.action), self._from_zero(extremes), strict=True):
            is_inside = (values >= offered.low.ravel()) & (values <= offered.high.ravel())
            if not (is_inside.all() and (offered.kind == "box" or (self._schema.choices and not (values % 1).any()))):
                raise UsageError(f"{', '.join(self._actions[path])} has values outside its {offered.source}.")

    def _from_zero(self, actions: np.ndarray) -> list[np.ndarray]:
        """For each part of the env's action, `[rows, size]`."""
        named = self._schema.named_actions(actions)
        columns = named if isinstance(named, dict) else dict.fromkeys(self._schema.action, named)
        return [
            np.stack([columns[column] for column in self._actions[path]], 1).astype(np.float32) - start_of(space)
            for path, space in nest.named_leaves(self._env.action)
        ]

    def obs(self, obs: Nest) -> Nest:
        arrays, spaces, columns = dict(nest.named_leaves(obs)), dict(nest.named_leaves(self._env.obs)), dict[str, Any]()
        for path, names in self._obs.items():
            values = arrays[path].reshape(len(arrays[path]), -1) + start_of(spaces[path])
            columns |= zip(names, values.T, strict=True)
        for column, categories in self._schema.categories.items():
            codes = codes_of(columns[column].astype(np.float32), np.array(categories, np.float32))
            columns[column] = np.where(codes == UNKNOWN, len(categories), codes)  # a one-hot code of zeros
        return self._schema.packed(columns, len(nest.leaves(obs)[0]))

    def mask(self, mask: np.ndarray | None) -> np.ndarray | None:
        if mask is None or not self._schema.choices:
            return None
        allowed, start = np.ones((len(mask), len(self._schema.choices)), bool), 0
        for space, values in zip(
            nest.leaves(self._env.action), self._from_zero(np.arange(allowed.shape[1])), strict=True
        ):
            for position in range(space.size):
                is_box = space.kind == "box"
                allowed &= True if is_box else mask[:, start + values[:, position].astype(int)]
                start += 1 if is_box else int(np.ravel(space.sizes)[position])
        if not allowed.any(1).all():
            raise UsageError(f"{self._name} allows only actions that the table never showed.")
        return allowed

    def action(self, action: np.ndarray) -> Nest:
        parts = zip(nest.leaves(self._env.action), self._from_zero(action), strict=True)
        return nest.pack_as(self._env.action, [v.astype(space.dtype).reshape(-1, *space.shape) for space, v in parts])

"""Keeps the steps of an evaluation's episodes, whose actions may have noise."""

from typing import Any

import numpy as np

from parmod.envs.group import COLUMNS
from parmod.envs.surplus_steps import IS_REAL
from parmod.modules.base import Batch
from parmod.modules.distributions import centre_and_radius
from parmod.modules.exploration import uniform_actions
from parmod.utils import nest
from parmod.utils.errors import NonFiniteError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space


def normalises_rewards(statistics: list[dict[str, Any]]) -> bool:
    return any("return_rms.var" in entry for entry in statistics)


class RecordedEnvs:
    """Stands in for a group of envs."""

    def __init__(self, group: Any, actions: Nest, noise: float, rng: np.random.Generator) -> None:
        self._group, self._actions, self._noise, self._rng = group, actions, noise, rng
        self._steps: list[list[Batch]] = [[] for _ in range(group.count)]
        self._takes_task_rewards = normalises_rewards(group.statistics())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def step(self, action: Nest) -> Batch:
        if self._noise:
            count, mask = self._group.count, self._group.mask
            is_random, others = (
                self._rng.random(count) < self._noise,
                uniform_actions(self._actions, self._rng, count, mask),
            )

            def disturbed(space: Space, own: np.ndarray, other: np.ndarray) -> np.ndarray:
                if space.kind != "box":
                    return np.where(is_random.reshape(-1, *[1] * len(space.shape)), other, own)
                radius = centre_and_radius(space)[1].reshape(space.shape)
                return (own + self._noise * radius * self._rng.standard_normal(own.shape)).astype(np.float32)

            action = nest.map_nest(disturbed, self._actions, action, others)
        returns = self._group.returns.copy()
        outcome = self._group.step(action)
        columns = {name: own for name, own in outcome.items() if name in COLUMNS} | {"action": action}
        if self._takes_task_rewards:  # statistics of another run would give the normalised ones another meaning
            columns["reward"] = self._group.returns - returns
        is_real = outcome.get(IS_REAL, np.ones(len(returns), bool))  # a vector env may spend a step on a reset
        for row in np.flatnonzero(is_real):
            self._steps[row].append(nest.map_nest(lambda column, row=row: np.array(column[row]), columns))
        return outcome

    def take_episode(self, row: int) -> Batch:
        """`[steps, ...]` columns of the one that has just ended."""
        episode, self._steps[row] = nest.stack(self._steps[row]), []
        for name, column in nest.named_leaves(episode):
            if not np.isfinite(column).all():
                raise NonFiniteError(f"{self._group.reader.name} returned a NaN or infinite {name}.")
        return episode

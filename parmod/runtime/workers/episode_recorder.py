"""Records the episodes that an evaluator plays, and adds noise to their actions if asked."""

from typing import Any

import numpy as np

from parmod.datasets.columns import PROBABILITY
from parmod.envs.group import COLUMNS
from parmod.envs.vector.surplus_steps import IS_REAL
from parmod.modules.base import Batch
from parmod.modules.distributions import centre_and_radius
from parmod.ope.log import flat
from parmod.utils import nest
from parmod.utils.errors import NonFiniteError
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, choice_sizes, has_only_choices


def normalises_rewards(statistics: list[dict[str, Any]]) -> bool:
    return any("return_rms.var" in entry for entry in statistics)


class RecordedEnvs:
    """Wraps a group of envs, and keeps each env's steps until `take_episode`."""

    def __init__(self, group: Any, actions: Nest, noise: float, rng: np.random.Generator) -> None:
        self._group, self._actions, self._noise, self._rng = group, actions, noise, rng
        self._steps: list[list[Batch]] = [[] for _ in range(group.count)]
        self._takes_task_rewards = normalises_rewards(group.statistics())
        self._has_probabilities = has_only_choices(actions) and not getattr(group, "roster", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def step(self, action: Nest) -> Batch:
        greedy, action = action, self._with_noise(action) if self._noise else action
        probability = {PROBABILITY: self._probability(action, greedy)} if self._has_probabilities else {}
        returns = self._group.returns.copy()
        outcome = self._group.step(action)
        columns = (
            {name: column for name, column in outcome.items() if name in COLUMNS} | {"action": action} | probability
        )
        if self._takes_task_rewards:  # normalised rewards mean nothing without this job's statistics
            columns["reward"] = self._group.returns - returns
        is_real = outcome.get(IS_REAL, np.ones(len(returns), bool))  # a vector env may spend a step on a reset
        for row in np.flatnonzero(is_real):
            self._steps[row].append(nest.map_nest(lambda column, row=row: np.array(column[row]), columns))
        return outcome

    def _with_noise(self, action: Nest) -> Nest:
        """Epsilon-greedy for discrete parts, and Gaussian noise for a Box."""
        count = self._group.count
        is_random = self._rng.random(count) < self._noise
        random_action = self._group.random_actions(self._rng)

        def perturbed(space: Space, greedy: np.ndarray, random: np.ndarray) -> np.ndarray:
            if space.kind != "box":
                return np.where(is_random.reshape(-1, *[1] * len(space.shape)), random, greedy)
            radius = centre_and_radius(space)[1].reshape(space.shape)
            return (greedy + self._noise * radius * self._rng.standard_normal(greedy.shape)).astype(np.float32)

        return nest.map_nest(perturbed, self._actions, action, random_action)

    def _probability(self, action: Nest, greedy: Nest) -> np.ndarray:
        mask, sizes = self._group.mask, choice_sizes(self._actions)
        allowed = sizes[None] if mask is None else np.add.reduceat(mask.astype(int), sizes.cumsum() - sizes, 1)
        is_greedy = (flat(self._actions, action) == flat(self._actions, greedy)).all(1)
        return (1 - self._noise) * is_greedy + self._noise / allowed.prod(1, dtype=np.float64)

    def take_episode(self, row: int) -> Batch:
        """The `[steps, ...]` columns of the episode that has just ended in the env `row`."""
        episode, self._steps[row] = nest.stack(self._steps[row]), []
        for name, column in nest.named_leaves(episode):
            if not np.isfinite(column).all():
                raise NonFiniteError(f"{self._group.reader.name} returned a NaN or infinite {name}.")
        return episode

"""Random Fourier features (Rahimi and Recht, 2007), in which a model of a log is a linear regression."""

import numpy as np

from parmod.ope.log import Choices, Log
from parmod.utils import nest
from parmod.utils.nest import Nest
from parmod.utils.spaces import Space, leaves_like

_WAVES = 256
_MEASURED_ROWS, _MEASURED_CELLS = 20_000, 20_000_000
_MOST_INPUTS, _PROJECTED_INPUTS = 384, 256
_MOST_PRODUCTS, _MOST_ONE_HOT_ACTIONS = 256, 128
_LIMIT = 5.0  # deviations


class Inputs:
    """Values of any space as vectors: Boxes standardised, and choices one-hot. Very wide ones are projected."""

    def __init__(self, spaces: Nest, values: Nest, rng: np.random.Generator) -> None:
        self._spaces, self._projection = spaces, None
        widths = [space.size if space.kind == "box" else int(space.sizes.sum()) for space in nest.leaves(spaces)]
        count = len(nest.leaves(values)[0])
        rows = rng.choice(count, min(count, _MEASURED_ROWS, _MEASURED_CELLS // sum(widths) + 2), replace=False)
        parts = [part[rows].reshape(len(rows), -1).astype(np.float64) for part in leaves_like(spaces, values)]
        self._moments = [(part.mean(0), np.where(np.ptp(part, axis=0) > 0, part.std(0), np.inf)) for part in parts]
        sizes = [
            size
            for space in nest.leaves(spaces)
            for size in ([1] * space.size if space.kind == "box" else space.sizes.flat)
        ]
        self.variables = np.repeat(np.arange(len(sizes)), sizes)  # for each entry, the variable that it belongs to
        if sum(widths) > _MOST_INPUTS:
            self._projection = np.float32(rng.standard_normal((sum(widths), _PROJECTED_INPUTS)) / np.sqrt(len(sizes)))
            self.variables = np.arange(_PROJECTED_INPUTS)

    def __call__(self, values: Nest) -> np.ndarray:
        parts = zip(nest.leaves(self._spaces), leaves_like(self._spaces, values), self._moments, strict=True)
        vectors = np.concatenate([_encoded(*part) for part in parts], 1, dtype=np.float32)
        return vectors if self._projection is None else vectors @ self._projection


def _encoded(space: Space, values: np.ndarray, moments: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    values = values.reshape(len(values), -1)
    if space.kind == "box":
        return ((values - moments[0]) / moments[1]).clip(-_LIMIT, _LIMIT)
    sizes = np.ravel(space.sizes)
    one_hot = np.zeros((len(values), sizes.sum()), np.float32)
    np.put_along_axis(one_hot, values + sizes.cumsum() - sizes, 1.0, 1)
    return one_hot


def _frequencies(variables: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each wave runs along a few variables, so that the many which do not matter leave some waves alone."""
    count = variables.max() + 1
    expected = rng.choice([1, 2, 4, 8], _WAVES)
    is_used = rng.random((count, _WAVES)) * count < expected
    is_used[rng.integers(count, size=_WAVES), np.arange(_WAVES)] = True
    scales = np.exp(rng.uniform(np.log(0.3), np.log(2.0), _WAVES)) / np.sqrt(is_used.sum(0))
    return (rng.standard_normal((len(variables), _WAVES)) * is_used[variables] * scales).astype(np.float32)


class StateFeatures:
    """Of an observation and its step's number: the inputs, and the angles of waves over them."""

    def __init__(self, log: Log) -> None:
        rng, self._log = np.random.default_rng(0), log
        self._inputs = Inputs(log.spec.obs, log.obs, rng)
        variables = np.append(self._inputs.variables, self._inputs.variables.max() + 1)
        self._frequencies, self._phases = _frequencies(variables, rng), np.float32(rng.uniform(0, 2 * np.pi, _WAVES))
        self._time_moments = log.time.mean(), log.time.std() or 1.0
        self.width = len(variables)

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        time = ((self._log.time[rows, None] - self._time_moments[0]) / self._time_moments[1]).clip(-_LIMIT, _LIMIT)
        inputs = np.concatenate([self._inputs(nest.rows_at(self._log.obs, rows)), time], 1, dtype=np.float32)
        return inputs, inputs @ self._frequencies + self._phases


class Features:
    """Of a state and an action. They are linear in the action's embedding, so their mean under a policy is quick."""

    def __init__(self, log: Log, target: Nest, choices: Choices | None) -> None:
        rng, self._states, self._choices = np.random.default_rng(1), StateFeatures(log), choices
        self._log, self._target = log, target
        if choices is None:
            self._action_inputs = Inputs(log.spec.action, log.action, rng)
            width = len(self._action_inputs.variables)
            angles = rng.standard_normal((width, _WAVES)) / np.sqrt(width)
        else:
            # Neighbouring codes are often alike, as doses and amounts are. Some waves take them so, and some do not.
            rank = (np.arange(choices.size)[:, None] - choices.logged.mean()) / (choices.logged.std() or 1.0)
            is_smooth = rng.random(_WAVES) < 0.7
            angles = np.where(
                is_smooth, rank * rng.standard_normal(_WAVES), 2 * rng.standard_normal((len(rank), _WAVES))
            )
        angles = np.float32(angles * rng.uniform(0.2, 1.0, _WAVES) * (rng.random(_WAVES) < 0.6))
        if choices is None:
            self._action_frequencies = angles
        else:
            one_hot = np.eye(choices.size, choices.size * (choices.size <= _MOST_ONE_HOT_ACTIONS))
            self._table = np.concatenate([np.cos(angles), np.sin(angles), one_hot], 1, dtype=np.float32)

    def _embedded(self, actions: Nest, rows: np.ndarray) -> np.ndarray:
        inputs = self._action_inputs(nest.rows_at(actions, rows))
        angles = inputs @ self._action_frequencies
        return np.concatenate([np.cos(angles), np.sin(angles), inputs], 1)

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the logged action, and their mean under the evaluated policy. The first feature is 1."""
        if (choices := self._choices) is None:
            embeddings = self._embedded(self._log.action, rows), self._embedded(self._target, rows)
        else:
            embeddings = self._table[choices.logged[rows]], choices.expected(self._table, rows)
        inputs, angles = self._states(rows)
        cos, sin = np.cos(angles), np.sin(angles)

        def joined(embedding: np.ndarray) -> np.ndarray:
            action_cos, action_sin, action = np.split(embedding.astype(np.float32, copy=False), [_WAVES, 2 * _WAVES], 1)
            parts = [np.ones_like(inputs[:, :1]), inputs, action, 0.3 * (cos * action_cos - sin * action_sin)]
            if inputs.shape[1] * action.shape[1] <= _MOST_PRODUCTS:  # then a small task's table is in reach
                parts.append((inputs[:, :, None] * action[:, None]).reshape(len(rows), -1))
            return np.concatenate(parts, 1)

        return joined(embeddings[0]), joined(embeddings[1])

"""Random actions."""

import itertools

import numpy as np

from parmod.utils.nest import Nest, map_nest
from parmod.utils.spaces import Space


def uniform_actions(spaces: Nest, rng: np.random.Generator, count: int, mask: np.ndarray | None = None) -> Nest:
    """Any of the allowed actions, each as likely as the others."""
    start = 0

    def draw(space: Space) -> np.ndarray:
        nonlocal start
        if space.kind == "box":
            start, low, high = start + space.size, np.maximum(space.low, -1e3), np.minimum(space.high, 1e3)
            return rng.uniform(low, high, (count, *space.shape)).astype(np.float32)
        if mask is None:
            return rng.integers(space.sizes, size=(count, *space.shape))
        edges = start + np.cumsum([0, *np.ravel(space.sizes)])
        start, scores = int(edges[-1]), rng.random(mask.shape) + mask
        chosen = [scores[:, low:high].argmax(-1) for low, high in itertools.pairwise(edges)]
        return np.stack(chosen, -1).reshape(count, *space.shape)

    return map_nest(draw, spaces)

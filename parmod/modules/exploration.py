"""Acting on Q-values."""

from typing import Any

import numpy as np

from parmod.modules.agent import Context


def epsilon_greedy(action: np.ndarray, epsilon: float, choices: Any, ctx: Context) -> np.ndarray:
    """Replaces a share `epsilon` of the greedy actions, in place, with any of the allowed ones."""
    explores = ctx.rng.random(len(action)) < epsilon
    if np.count_nonzero(explores):
        scores = ctx.rng.random((len(explores), choices))
        action[explores] = (scores if ctx.mask is None else scores + ctx.mask).argmax(-1)[explores]
    return action


def q_estimates(q_values: np.ndarray, mask: Any) -> dict[str, np.ndarray]:
    allowed = np.where(True if mask is None else mask, q_values, -np.inf)
    return {"values": allowed.max(-1), "q_values": allowed}

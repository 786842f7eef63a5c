"""Gumbel search with sequential halving (Danihelka et al., 2022), over a batch of trees at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

VISIT_OFFSET = 50  # the paper's c_visit
MIN_RANGE = 0.01  # values closer than this are not sub-episodeed apart, as in EfficientZero


class Node(NamedTuple):
    """A model's outputs for a batch: state [B, S], logits [B, A], value [B], and the reward [B] for getting there."""

    state: np.ndarray
    logits: np.ndarray
    value: np.ndarray
    reward: np.ndarray


class Result(NamedTuple):
    """action [B], the improved policy [B, A], the root's value [B], and its children's visits [B, A]."""

    action: np.ndarray
    policy: np.ndarray
    value: np.ndarray
    visits: np.ndarray


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def halving_phases(considered: int, simulations: int) -> list[tuple[int, int]]:
    """How many actions each phase keeps, and how many simulations it spends on them in turn."""
    phases, size, left = [], considered, simulations
    while left:
        share = max(1, simulations // (max(1, math.ceil(math.log2(considered))) * size)) * size
        phases.append((size, left if size <= 2 else min(share, left)))
        size, left = max(size // 2, 2), left - phases[-1][1]
    return phases


class _Trees:
    """Node `n` of tree `b` is row `n * batch + b`. Edge statistics are `[rows, actions]`."""

    def __init__(self, root: Node, simulations: int, gamma: float, q_scale: float) -> None:
        self.batch, actions = root.logits.shape
        rows = self.batch * (simulations + 1)
        self.gamma, self.q_scale, self.size = gamma, q_scale, 0
        self.states = np.zeros((rows, *root.state.shape[1:]), root.state.dtype)
        self.values, self.rewards = np.zeros((2, rows))
        self.logits, self.priors, self.visits, self.returns = np.zeros((4, rows, actions))
        self.children = np.zeros((rows, actions), np.int64)  # 0 is a root, so it also means "not expanded"
        self.low, self.high = root.value.astype(np.float64), root.value.astype(np.float64)
        self.roots = self.add(root)

    def add(self, node: Node) -> np.ndarray:
        rows = slice(self.size, self.size + self.batch)
        self.states[rows], self.logits[rows], self.values[rows], self.rewards[rows] = node
        self.priors[rows] = softmax(self.logits[rows])
        self.size += self.batch
        return np.arange(rows.start, rows.stop)

    def improved_logits(self, rows: np.ndarray) -> np.ndarray:
        """logits + sigma(completed Q). Unvisited actions get a mix of the node's value and its visited children's."""
        visits, trees = self.visits[rows], rows % self.batch
        q = self.returns[rows] / np.maximum(visits, 1)
        weights, total = self.priors[rows] * (visits > 0), visits.sum(-1)
        mixed = (self.values[rows] + total * (weights * q).sum(-1) / np.maximum(weights.sum(-1), 1e-300)) / (1 + total)
        scale = (
            (VISIT_OFFSET + visits.max(-1)) * self.q_scale / np.maximum(self.high[trees] - self.low[trees], MIN_RANGE)
        )
        return self.logits[rows] + scale[:, None] * (np.where(visits > 0, q, mixed[:, None]) - mixed[:, None])

    def simulate(self, first_actions: np.ndarray, model: Callable[[np.ndarray, np.ndarray], tuple]) -> None:
        parents, actions = self.roots.copy(), first_actions.copy()
        trees, path = self.roots, [(self.roots, self.roots, first_actions)]
        while True:  # a level at a time, in the trees that have not reached a leaf
            rows = self.children[path[-1][1], path[-1][2]]
            trees, rows = trees[rows > 0], rows[rows > 0]
            if not len(trees):
                break
            visits = self.visits[rows]
            chosen = (softmax(self.improved_logits(rows)) - visits / (1 + visits.sum(-1, keepdims=True))).argmax(-1)
            parents[trees], actions[trees] = rows, chosen
            path.append((trees, rows, chosen))
        leaves = self.children[parents, actions] = self.add(
            Node(*model(self.states[parents], actions.astype(np.int32)))
        )
        returns = self.values[leaves]
        for trees, rows, chosen in reversed(path):
            returns[trees] = self.rewards[self.children[rows, chosen]] + self.gamma * returns[trees]
            self.returns[rows, chosen] += returns[trees]
            self.visits[rows, chosen] += 1
            q = self.returns[rows, chosen] / self.visits[rows, chosen]
            self.low[trees], self.high[trees] = np.minimum(self.low[trees], q), np.maximum(self.high[trees], q)


def gumbel_search(
    root: Node,
    model: Callable[[np.ndarray, np.ndarray], tuple],
    gumbel: np.ndarray,
    mask: np.ndarray | None,
    *,
    simulations: int,
    considered: int,
    gamma: float,
    q_scale: float,
) -> Result:
    """`model(states, actions)` gives the fields of the next Nodes. `mask` [B, A] marks the roots' legal actions."""
    mask = np.ones(root.logits.shape, bool) if mask is None else mask | ~mask.any(-1, keepdims=True)
    trees = _Trees(root._replace(logits=np.where(mask, root.logits, -np.inf)), simulations, gamma, q_scale)
    roots, is_candidate = trees.roots, mask
    for size, budget in halving_phases(min(considered, gumbel.shape[-1], simulations), simulations):
        ranked = np.argsort(-np.where(is_candidate, gumbel + trees.improved_logits(roots), -np.inf), -1, kind="stable")
        counts = np.minimum(is_candidate.sum(-1), size)  # with few legal actions, those get the spare turns
        is_candidate = np.argsort(ranked, -1) < counts[:, None]
        for turn in range(budget):
            trees.simulate(ranked[roots, turn % counts], model)
    logits, visits = trees.improved_logits(roots), trees.visits[roots]
    action = np.where(is_candidate, gumbel + logits, -np.inf).argmax(-1)
    value = (root.value + trees.returns[roots].sum(-1)) / (1 + simulations)
    return Result(action.astype(np.int32), softmax(logits).astype(np.float32), value.astype(np.float32), visits)

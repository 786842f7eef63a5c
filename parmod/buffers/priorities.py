"""A sum tree that draws and updates whole batches."""

import numpy as np

_TOP_WIDTH = 4096  # one binary search over this level replaces the levels above it


class SumTree:
    """Parents are always recomputed from their children, so sums never drift and a restored tree has the same bits."""

    def __init__(self, size: int) -> None:
        self._leaf_count = 1 << (size - 1).bit_length()
        self._width = min(self._leaf_count, _TOP_WIDTH)
        self._depth = (self._leaf_count // self._width).bit_length() - 1
        self._nodes = np.zeros(2 * self._leaf_count)
        self.leaves = self._nodes[self._leaf_count : self._leaf_count + size]
        self._bounds: np.ndarray | None = None

    def set(self, slots: np.ndarray, values: np.ndarray | float) -> None:
        nodes = slots + self._leaf_count
        self._nodes[nodes] = values
        for _ in range(self._depth):
            left = nodes & -2
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes.take(left) + self._nodes.take(left + 1)
        self._bounds = None

    def _top_bounds(self) -> np.ndarray:
        if self._bounds is None:
            self._bounds = np.concatenate([[0], self._nodes[self._width : 2 * self._width].cumsum()])
        return self._bounds

    @property
    def total(self) -> float:
        return float(self._top_bounds()[-1])

    def find(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots at which the cumulative sum reaches these shares of the total, in [0, 1), and their values."""
        bounds = self._top_bounds()
        remaining = shares * bounds[-1]
        nodes = bounds[1:-1].searchsorted(remaining, "right")
        remaining -= bounds.take(nodes)
        nodes += self._width
        for _ in range(self._depth):
            nodes += nodes
            left = self._nodes.take(nodes)
            goes_right = remaining >= left
            remaining -= left * goes_right
            nodes += goes_right
        values = self._nodes.take(nodes)
        if not values.all():  # rounding carried a draw just past the last positive leaf
            nodes[values == 0] = self._leaf_count + self.leaves.argmax()
            values = self._nodes.take(nodes)
        return nodes - self._leaf_count, values

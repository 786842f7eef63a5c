"""ReplayBuffer: a ring of steps, and uniform or prioritised sampling of transitions and sequences from it."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from parmod.buffers import buffer_file
from parmod.buffers.hindsight import Hindsight, require_goals
from parmod.buffers.priorities import SumTree
from parmod.buffers.ring import Ring
from parmod.buffers.subsequences import Subsequences, subsequences_around
from parmod.buffers.table import Segment
from parmod.buffers.windows import Windows, as_sequences, as_transitions
from parmod.system.ram import require_memory
from parmod.utils import context, nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.penalty import COSTS, Penalty

_RESERVED = {"discount", "index", "weight", "valid"}


class ReplayBuffer:
    """A replay buffer with n-step returns, priorities, hindsight relabelling and frame stacking.

    It holds the last `capacity` steps, rounded down to a multiple of the envs, and allocates at the first `add`.

    The options combine. `alpha` above 0 draws in proportion to priority ** alpha. `frame_stack` says that an
    observation's first axis holds that many frames, newest last, so that each is stored once. With `example_obs`,
    shaped `[1, ...]`, a capacity too large for the machine is refused now and not at the first `add`.
    """

    penalty = Penalty()
    """Is taken off the rewards as they are sampled, since a stored one would go stale. Set it to `info.penalty`."""
    _holds_dataset = False  # then it takes no more steps, and a checkpoint has no copy of them
    _ignores_adds = False

    def __init__(
        self,
        capacity: int,
        *,
        gamma: float = 0.99,
        n_step: int = 1,
        alpha: float = 0.0,
        hindsight: Hindsight | None = None,
        frame_stack: int = 1,
        seed: Any = None,
        example_obs: Nest = None,
    ) -> None:
        _require_counts(capacity=capacity, n_step=n_step, frame_stack=frame_stack)
        if not (0 <= gamma <= 1 and alpha >= 0):
            raise UsageError(f"gamma must be from 0 to 1 and alpha at least 0, not {gamma} and {alpha}.")
        self.capacity, self.n_step = int(capacity), int(n_step)
        self.gamma, self.alpha, self.hindsight = gamma, alpha, hindsight
        self._ring = Ring(self.capacity, int(frame_stack))
        self._rng = np.random.default_rng(seed)
        self._tree: SumTree | None = None
        self._max_priority = 1.0
        if example_obs is not None and not context.is_replica():
            self._ring.require_memory(example_obs)

    def __len__(self) -> int:
        return len(self._ring)

    def add(self, batch: Mapping[str, Nest], priorities: np.ndarray | None = None) -> None:
        """Append `[time, envs, ...]` columns: obs, action, reward, next_obs, terminated, truncated and any others.

        New steps get `priorities`, or else the highest so far.
        """
        if self._holds_dataset:
            if self._ignores_adds:
                return
            raise UsageError("This buffer holds the job's dataset, so it takes no other steps. Use a second buffer.")
        if not _RESERVED.isdisjoint(batch):
            raise UsageError(f"Samples use the names {sorted(_RESERVED)}, so a batch may not.")
        if self.hindsight:
            require_goals(batch.get("obs"))
        if priorities is not None:
            priorities = self._checked_priorities(priorities, np.shape(batch.get("reward", ()))).ravel()
        moved = self._ring.add(batch)
        if self.alpha:
            steps, count = self._ring.steps, np.size(batch["reward"])
            if self._tree is None or moved is not None:
                old_leaves = None if self._tree is None else self._tree.leaves
                self._rebuild_tree(old_leaves, moved, steps.end - count)
            ids = np.arange(steps.end - min(count, steps.size), steps.end)
            self._set_priorities(ids, np.array(self._max_priority) if priorities is None else priorities[-len(ids) :])

    def sample(self, batch_size: int, batches: int | None = None, *, beta: float = 0.4) -> dict[str, Any]:
        """Transitions as `[batch_size, ...]`, or `[batches, batch_size, ...]` for many gradient steps at once.

        `reward` is the discounted sum of up to `n_step` rewards, and `discount` is what multiplies the value of
        `next_obs`: 0 after termination. `index` names each step. With priorities, `weight` is the importance
        weight for `beta`, scaled so that each minibatch's largest is 1.
        """
        windows, drawn = self._draw_windows(batch_size, batches, self.n_step, beta)
        return as_transitions(windows, self.gamma) | drawn

    def sample_sequences(
        self, batch_size: int, length: int, batches: int | None = None, *, beta: float = 0.4
    ) -> dict[str, Any]:
        """Consecutive steps as `[batch_size, length, ...]`. Past an episode's end, its last repeats as not `valid`."""
        windows, drawn = self._draw_windows(batch_size, batches, length, beta)
        return as_sequences(windows) | drawn

    def _sample_subsequences(
        self, count: int, length: int, batches: int, burn_in: int, beta: float
    ) -> tuple[dict, Subsequences]:
        """For recurrent agents: transitions as `[batches, length * count, ...]`, from `count` subsequences.

        Each has `burn_in` earlier steps. It lies anywhere around a drawn step, so it is as likely as the sum of its
        steps' priorities.
        """
        ring, drawn = self._ring, self._draw_steps(count, batches, beta)["index"]
        ids = subsequences_around(ring, drawn, self._rng.integers(length, size=drawn.shape), length, burn_in)
        sample = {"index": ids.reshape(batches, -1)}
        if self._tree is not None:
            weight = _importance_weights(self._tree.leaves[ring.steps.slots(ids)].sum(1, keepdims=True), beta)
            sample["weight"] = np.broadcast_to(weight, ids.shape).reshape(batches, -1)
        windows = Windows(ring, sample["index"], self.n_step)
        goal_steps = self.hindsight.relabel_subsequences(windows, ids, self._rng) if self.hindsight else None
        self._penalize(windows)
        return as_transitions(windows, self.gamma) | sample, Subsequences(ring, ids, burn_in, windows, goal_steps)

    def _draw_windows(self, batch_size: int, batches: int | None, length: int, beta: float) -> tuple[Windows, dict]:
        _require_counts(length=length)
        drawn = self._draw_steps(batch_size, batches, beta)
        windows = Windows(self._ring, drawn["index"], length)
        if self.hindsight:
            self.hindsight.relabel(windows, self._rng)
        self._penalize(windows)
        return windows, drawn

    def _penalize(self, windows: Windows) -> None:
        if self.penalty.multipliers:
            costs = {COSTS: self._ring.read(COSTS, windows.ids)} if COSTS in self._ring.column_names else {}
            windows.reward = self.penalty(costs | {"reward": windows.reward})["reward"]

    def _draw_steps(self, batch_size: int, batches: int | None, beta: float) -> dict[str, np.ndarray]:
        """The `index` of each drawn step, and with priorities its importance `weight`."""
        _require_counts(batch_size=batch_size, batches=1 if batches is None else batches)
        if not len(self):
            raise UsageError("The buffer is empty: add steps before sampling.")
        steps, shape = self._ring.steps, (batch_size,) if batches is None else (batches, batch_size)
        if self._tree is None:
            drawn = {"index": self._rng.integers(steps.start, steps.end, shape)}
        elif not self._tree.total:
            raise UsageError("Every priority is 0, so nothing can be drawn.")
        else:  # stratified: one draw from each equal slice of the total
            slots, values = self._tree.find((np.arange(batch_size) + self._rng.random(shape)) / batch_size)
            weight = _importance_weights(values, beta)
            drawn = {"index": steps.start + (slots - steps.start) % steps.size, "weight": weight}
        return drawn

    def update_priorities(self, index: np.ndarray, priorities: np.ndarray) -> None:
        """`index` comes from a sample. Steps that have been overwritten since are skipped."""
        index = np.asarray(index)
        priorities = self._checked_priorities(priorities, index.shape)
        if not len(self) or index.dtype.kind not in "iu" or ((index < 0) | (index >= self._ring.steps.end)).any():
            raise UsageError("index must come from a sample of this buffer.")
        is_live = index >= self._ring.steps.start
        self._set_priorities(index[is_live].astype(np.int64), priorities[is_live])

    def _checked_priorities(self, priorities: Any, shape: tuple[int, ...]) -> np.ndarray:
        if not self.alpha:
            raise UsageError("This buffer has no priorities: create it with alpha above 0.")
        values = np.asarray(priorities, np.float64)
        if values.shape != shape:
            raise UsageError(f"The priorities must have the shape {shape}, not {values.shape}.")
        is_valid = np.isfinite(values) & (values >= 0)
        if not is_valid.all():
            raise UsageError(f"A priority must be a finite number of at least 0, not {values[~is_valid][0]}.")
        return values

    def _set_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        assert self._tree is not None
        self._tree.set(self._ring.steps.slots(ids), priorities**self.alpha)
        self._max_priority = float(priorities.max(initial=self._max_priority))

    def _rebuild_tree(self, old_leaves: np.ndarray | None, old_ids: np.ndarray | None, end: int) -> None:
        """Builds a new tree. The steps before `end` keep their old leaves, under `old_ids` if they have moved."""
        steps = self._ring.steps
        ids = np.arange(min(steps.start, end), end)
        old_ids = ids if old_ids is None else old_ids[len(old_ids) - len(ids) :]
        self._tree = SumTree(steps.size)
        self._tree.set(steps.slots(ids), 1.0 if old_leaves is None else old_leaves[old_ids % len(old_leaves)])

    def cut_episodes(self, envs: np.ndarray) -> None:
        """Mark the newest step of each env marked True as truncated."""
        self._ring.cut_episodes(np.asarray(envs))

    def save(self, stem: str | os.PathLike) -> None:
        """Write STEM.h5, atomically and a piece at a time."""
        buffer_file.save(self, stem)

    def restore(self, stem: str | os.PathLike) -> None:
        """Replace the contents with those of STEM.h5. A smaller capacity keeps the newest steps."""
        buffer_file.restore(self, stem)

    def _begin_dataset(self, steps: int) -> None:
        """Makes room for a dataset of so many steps, which `add` then gets."""
        capacity = max(self.capacity, steps)
        is_small = capacity * 2 * self._ring.frame_stack < 2**30  # then 32 bits hold every id, as no more steps follow
        self._ring = Ring(capacity, self._ring.frame_stack, np.int32 if is_small else np.int64)

    def _end_dataset(self) -> int:
        """Closes the buffer to further steps, unless it got none. Returns how many it had no room for."""
        if not len(self):
            self._ring = Ring(self.capacity, self._ring.frame_stack)
            return 0
        self._holds_dataset, self.capacity = True, self._ring.capacity
        return self._ring.steps.start

    @contextlib.contextmanager
    def _ignoring_adds(self) -> Iterator[None]:
        """For batches of the dataset that it already holds."""
        self._ignores_adds = True
        try:
            yield
        finally:
            self._ignores_adds = False

    def _load_draws(self, header: Mapping[str, Any]) -> None:
        """Restores the RNG and the priorities, which is all that changes in a buffer that holds a dataset."""
        self._rng.bit_generator.state = header["rng"]
        leaves, self._max_priority, alpha = (header["priorities"][name] for name in ("leaves", "top", "alpha"))
        if self._tree is not None and leaves is not None and len(leaves) == len(self._tree.leaves):
            self._rebuild_tree(leaves ** (self.alpha / alpha), None, self._ring.steps.end)

    # The three methods below let checkpoints write only the segments that have changed.

    def header(self) -> dict[str, Any]:
        leaves = None if self._tree is None else self._tree.leaves
        priorities = {"leaves": leaves, "top": self._max_priority, "alpha": self.alpha}
        return {"ring": self._ring.header(), "rng": self._rng.bit_generator.state, "priorities": priorities}

    def segments(self) -> dict[str, Segment]:
        return self._ring.segments()

    def load(self, header: Mapping[str, Any], segments: Iterable[tuple[str, Any, Any]]) -> None:
        self._ring, self._tree = Ring(self.capacity, self._ring.frame_stack), None
        moved = self._ring.load(header["ring"], segments)
        self._rng.bit_generator.state = header["rng"]
        leaves, self._max_priority, alpha = (header["priorities"][name] for name in ("leaves", "top", "alpha"))
        if self.alpha and self._ring.envs:
            if leaves is not None and alpha != self.alpha:
                leaves = leaves ** (self.alpha / alpha)
            self._rebuild_tree(leaves, moved, self._ring.steps.end)


def require_room_for_samples(rows: int, example_obs: Nest) -> None:
    """Refuses a round's samples that would not fit in RAM. They are drawn at once, each with two observations."""
    if not context.is_replica():
        needed = rows * (2 * sum(array.nbytes for array in nest.leaves(example_obs)) + 32)
        require_memory(needed, f"Drawing {rows:,} steps a round", "Lower batch_size, or the updates in a round.")


def _importance_weights(priorities: np.ndarray, beta: float) -> np.ndarray:
    """`(N * P(i)) ** -beta`, scaled so that the largest in each minibatch, along the last axis, is 1."""
    return (priorities.min(-1, keepdims=True) / priorities).astype(np.float32) ** np.float32(beta)


def _require_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not count >= 1 or count != int(count):
            raise UsageError(f"{name} must be a whole number of at least 1, not {count!r}.")

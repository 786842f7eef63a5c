"""Learns where one task must leave its thing so that another task becomes possible."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.cwyc.layout import shape_of
from parmod.agents.cwyc.surprise import surprises
from parmod.graphs.adam import Adam
from parmod.graphs.compiled import compiled
from parmod.modules.base import Batch, Metrics, ParallelModule, RoundInfo
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


def so_far(events: np.ndarray, first: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Whether each `[time, envs]` step's episode has had an event up to it. `earlier` says so for the step before."""
    times = np.arange(1, len(events) + 1)[:, None]
    last_event = np.maximum.accumulate(np.where(events, times, np.where(earlier, 0, -1)))
    return last_event >= np.maximum.accumulate(first * times)


class SubgoalGenerator(ParallelModule):
    """Proposes the sub-goal in one task that makes the next task possible.

    Scores positions s by exp(-Σ (a s_k + b s_l + c)² / 2), over all pairs of coordinates k < l.

    Its scope is `subgoal_BEFORE_AFTER`. It learns to give 1 where the task `after` first surprised the model
    during `before`, or was taken up and then succeeded, and 0 to the steps of `before` ahead of such a surprise.
    """

    @dataclass(frozen=True)
    class Config:
        lr: float = setting(3e-3, "Adam's learning rate", above=0)
        batch_size: int = setting(32, "examples of each kind in a gradient step", low=1, high=limits.BATCH)
        updates_per_round: int = setting(
            100, "gradient steps in a round that brings a new positive example", low=1, high=limits.UPDATES
        )
        memory_size: int = setting(2_000, "negative examples that are kept, and ten times the positive ones", low=10)

    replica_scopes = ("form",)
    transient = ("_has_found",)  # set by store_transitions, and used up by train

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        tasks, coordinates = shape_of(spec)
        pairs = {f"subgoal_{one}_{other}": (one, other) for one, other in itertools.permutations(range(tasks), 2)}
        if scope not in pairs:
            raise UsageError(f"The env has {tasks} tasks, so {scope} must be subgoal_J_I for two of 0 to {tasks - 1}.")
        self.before, self.after = pairs[scope]
        size = tasks * coordinates
        self.pairs = np.array(np.triu_indices(size, 1))
        self.weights = tf.Variable(self.rng.normal(0, 1e-3, (3, self.pairs.shape[1])).astype(np.float32))
        self.optimizer = Adam([self.weights])
        self.positives, self.negatives = np.zeros((2, 0, size), np.float32)
        self.was_surprised = np.zeros(spec.num_envs, bool)
        self.form = np.zeros((size + 1, size + 1))  # the sum of squares is [s, 1] form [s, 1]
        self._has_found = False

    def propose(self, positions: np.ndarray, movable: list[int]) -> np.ndarray | None:
        """The best place for the thing of `before`, if only the `movable` things move. None until it has learned."""
        if not self.form.any():
            return None
        is_free = np.zeros(positions.shape, bool)
        is_free[movable] = True
        free, best = is_free.ravel().nonzero()[0], np.append(positions, 1.0)
        best[free] -= np.linalg.lstsq(self.form[np.ix_(free, free)], self.form[free] @ best)[0]
        return best[:-1].reshape(positions.shape)[self.before]

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        before, after, first = self.before, self.after, batch["episode_steps"] == 1
        if len(self.was_surprised) != first.shape[1]:  # a resume with other envs
            self.was_surprised = np.zeros(first.shape[1], bool)
        is_surprised = so_far(surprises(batch)[..., after], first, self.was_surprised)
        is_new = is_surprised & (first | ~np.vstack([self.was_surprised, is_surprised[:-1]]))
        self.was_surprised = is_surprised[-1]
        is_active, reached = batch["subtask"] == before, batch["next_obs"]["positions"]
        has_paid_off = batch["achieved"] & (batch["subtask"] == after) & (batch["previous_task"] == before)
        found = [reached[is_active & is_new], batch["entry"][has_paid_off & ~is_surprised]]
        self.positives = _newest(self.positives, found, self.config.memory_size // 10)
        self.negatives = _newest(self.negatives, [reached[is_active & ~is_surprised]], self.config.memory_size)
        self._has_found = any(map(len, found))

    def train(self) -> Metrics:
        if not (self._has_found and len(self.negatives)):
            return {}
        shape = self.config.updates_per_round, self.config.batch_size
        examples = [kept[self.rng.integers(len(kept), size=shape)] for kept in (self.positives, self.negatives)]
        loss = self._step(examples, self.config.lr)
        pairs = self.pairs.shape[1]
        terms = np.zeros((pairs, len(self.form)))
        terms[np.arange(pairs), np.vstack([self.pairs, np.full(pairs, -1)])] = self.weights.numpy()
        self.form = terms.T @ terms
        return {"loss": loss.mean(), "positives": len(self.positives)}

    def score(self, positions: Any) -> tf.Tensor:
        a, b, c = tf.unstack(self.weights)
        terms = a * tf.gather(positions, self.pairs[0], axis=-1) + b * tf.gather(positions, self.pairs[1], axis=-1) + c
        return tf.exp(-0.5 * tf.reduce_sum(tf.square(terms), -1))

    @compiled(loop=True)
    def _step(self, examples: list[tf.Tensor], lr: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            positive, negative = map(self.score, examples)
            loss = tf.reduce_mean(tf.square(1 - positive)) + tf.reduce_mean(tf.square(negative))
        self.optimizer.minimize(tape, loss, lr)
        return loss


def _newest(kept: np.ndarray, new: list[np.ndarray], count: int) -> np.ndarray:
    return np.concatenate([kept, *(rows.reshape(-1, kept.shape[1]) for rows in new)])[-count:]

"""A TensorEnv's episodes, as compiled calls for one step and as TensorFlow code for a whole rollout."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.envs.episode_info import look_up
from parmod.envs.tensor.traced import State, TracedEnv
from parmod.graphs.compiled import PreferringXla
from parmod.graphs.frozen_values import Constant
from parmod.graphs.scan import scan
from parmod.utils.nest import Nest

Policy = Callable[[dict[str, Any], tf.Tensor, Nest, Nest], tuple[dict[str, Any], Nest]]
"""From what is observed, `first`, one step's inputs and a carry, to the step's columns and the next carry."""


def draw_seeds(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(2**31, size=(*shape, 2), dtype=np.int32)


class Dynamics(Constant):
    """Episodes with their time limit. `info_keys` are the entries of the info that a step reports; None is all."""

    def __init__(self, traced: TracedEnv, info_keys: Collection[str] | None, *, jit: bool = True) -> None:
        self.traced = traced
        wanted = traced.info if info_keys is None else info_keys
        self.info_keys = [key for key in dict.fromkeys(wanted) if look_up(traced.info, key) is not None]
        self.restart, self.step = PreferringXla(traced.restart, jit=jit), PreferringXla(self._step, jit=jit)

    def _step(self, state: State, lengths: tf.Tensor, action: Nest, seed: tf.Tensor) -> tuple[State, dict[str, Any]]:
        """The next state, and the step's outcome. `lengths` are those of the episodes before it."""
        state, seen, outcome = self.traced.step(state, action, seed)
        limit, info = self.traced.env.max_episode_steps, outcome["info"]
        outcome["truncated"] = tf.zeros_like(outcome["terminated"]) if limit is None else lengths >= limit - 1
        outcome["info"] = {key: look_up(info, key) for key in self.info_keys}
        return state, outcome | {f"next_{name}": value for name, value in seen.items()}

    def unroll(self, policy: Policy, start: dict[str, Any], inputs: Nest, seeds: tf.Tensor) -> tuple[dict, dict]:
        """A rollout as TensorFlow code. Returns its end, which is laid out like `start`, and its `[time, envs]` steps.

        `start` has the `state`, what is `seen` of it, `ended`, `lengths`, and the policy's `carry`, whose entry
        `reward` is kept up to date. `inputs` and `seeds` have a leading axis of steps.
        """

        def advance(now: dict[str, Any], inputs: Nest, seeds: tf.Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
            first = now["ended"]
            state, seen = tf.cond(
                tf.reduce_any(first),
                lambda: self.traced.restart(now["state"], first, seeds[0]),
                lambda: (now["state"], now["seen"]),
            )
            lengths = tf.where(first, tf.zeros_like(now["lengths"]), now["lengths"])
            columns, carry = policy(seen, first, inputs, now["carry"])
            state, outcome = self._step(state, lengths, columns["action"], seeds[1])
            if "reward" in carry:
                carry = carry | {"reward": tf.cast(outcome["reward"], tf.float32)}
            after = {"state": state, "seen": {name: outcome[f"next_{name}"] for name in seen}, "carry": carry}
            after |= {"ended": outcome["terminated"] | outcome["truncated"], "lengths": lengths + 1}
            return after, {"policy": columns, "env": seen | outcome}

        return scan(advance, start, inputs, seeds)

"""Finds the mistakes in a TensorEnv that one trace does not show, and that XLA would pass over in silence."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.envs.random_actions import uniform_actions
from parmod.envs.tensor.dynamics import Dynamics, draw_seeds
from parmod.envs.tensor.traced import TracedEnv, broadcastable
from parmod.utils.nest import Nest, map_nest
from parmod.utils.spaces import Space

_COUPLING_STEPS, _CHECKED_STEPS = 3, 1000
_CHECKED_OUTSIDE_XLA = ("Assert", "CheckNumerics", "Gather", "ResourceGather", "ScatterNd", "TensorScatter")


def refuse_mistakes(traced: TracedEnv) -> None:
    env = traced.env
    if env._is_vectorised_by_jax:
        return
    several = traced if traced.count > 1 else TracedEnv(env, 2)
    _refuse_changing_constants(several, TracedEnv(env, several.count))
    _refuse_coupling(several)
    if any(op.startswith(_CHECKED_OUTSIDE_XLA) for op in several.operations()):
        _play_outside_xla(several)


def _refuse_changing_constants(traced: TracedEnv, again: TracedEnv) -> None:
    for method, digest in traced.constants.items():
        if digest != again.constants[method]:
            traced.contract(method).refuse(
                "has other constants each time that it is traced, and training would keep the first for good. Draw "
                "with `seed` and a tf.random.stateless_* op, and keep all that changes in the state."
            )


def _refuse_coupling(traced: TracedEnv) -> None:
    """Plays the first env beside two sets of others. A reduction that lacks its axis would mix them."""

    def constant(space: Space, bound: np.ndarray) -> np.ndarray:
        action = np.where(np.abs(bound) < 1e30, bound, np.clip(np.sign(bound), space.low, space.high))
        return np.broadcast_to(action, (traced.count, *space.shape)).astype(space.dtype)

    def require_same_first_env(method: str, one: Nest, other: Nest) -> None:
        pairs = zip(tf.nest.flatten(one), tf.nest.flatten(other), strict=True)
        if not all(np.allclose(first.numpy()[0], second.numpy()[0], equal_nan=True) for first, second in pairs):
            traced.contract(method).refuse(
                "gives one env a result that depends on the other envs. Give each reduction, such as tf.reduce_sum or "
                "tf.norm, an axis other than 0."
            )

    is_other = np.arange(traced.count) > 0
    lowest = map_nest(lambda space: constant(space, space.low), traced.spec.action)
    highest = map_nest(lambda space: constant(space, space.high), traced.spec.action)
    mixed = map_nest(lambda low, high: np.where(broadcastable(is_other, low), high, low), lowest, highest)
    seeds = tf.constant(draw_seeds(np.random.default_rng(0), _COUPLING_STEPS + 2))
    try:
        state = traced.reset(seeds[-1])
        other_state, _ = traced.restart(state, tf.constant(is_other), seeds[-2])
        for seed in seeds[:_COUPLING_STEPS]:
            require_same_first_env("observe", traced.observe(state), traced.observe(other_state))
            state, _, outcome = traced.step(state, lowest, seed)
            other_state, _, other_outcome = traced.step(other_state, mixed, seed)
            require_same_first_env("step", (state, outcome), (other_state, other_outcome))
    except tf.errors.InvalidArgumentError:  # a mask may rule these actions out
        return


def _play_outside_xla(traced: TracedEnv) -> None:
    """An episode of random actions. XLA clamps an index that is out of range, and drops assertions."""
    dynamics, rng = Dynamics(traced, (), jit=False), np.random.default_rng(0)
    state, ended, lengths = traced.zero_state(), np.ones(traced.count, bool), np.zeros(traced.count, np.int64)
    for time in range(min(traced.env.max_episode_steps or _CHECKED_STEPS, _CHECKED_STEPS)):
        try:
            state, seen = dynamics.restart(state, ended, draw_seeds(rng))
            action = uniform_actions(traced.spec.action, rng, traced.count, seen.get("mask"))
            state, outcome = dynamics.step(state, np.where(ended, 0, lengths), action, draw_seeds(rng))
        except tf.errors.InvalidArgumentError as error:
            traced.contract(None).refuse(f"fails in step {time + 1} of random play: {_cause_of(error)}")
        ended, lengths = outcome["terminated"] | outcome["truncated"], np.where(ended, 0, lengths) + 1


def _cause_of(error: Any) -> str:
    """TensorFlow puts the whole stack of the op's making first, and the node's name last."""
    return error.message.partition("[[{{")[0].strip().rpartition("\n")[2]

"""Returns, advantages and schedules, as pure functions of `[time, envs]` arrays. Most also take tensors."""

from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.arrays import array_module, as_float64
from parmod.utils.settings import setting

__all__ = ["annealed_lr", "discounted_sums", "explained_variance", "gae", "linear_schedule", "running_returns"]


def discounted_sums(values: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """sums[t] = values[t] + discounts[t] * sums[t + 1], in log2(time) passes that each double the horizon."""
    if array_module(values, discounts) is not np:
        values, discounts = as_float64(values, discounts)
        zeros = tf.zeros_like(values[0])
        return tf.scan(lambda later, step: step[0] + step[1] * later, (values, discounts), zeros, reverse=True)
    sums, weights = np.array(values, np.float64), np.array(discounts, np.float64)
    horizon = 1
    while horizon < len(sums):
        sums[:-horizon] += weights[:-horizon] * sums[horizon:]
        weights[:-horizon] *= weights[horizon:]
        horizon *= 2
    return sums


def gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimates, and value targets. Truncation bootstraps from `next_value`, termination not."""
    reward, value, next_value, is_alive, goes_on, gamma, gae_lambda = as_float64(
        reward, value, next_value, ~terminated, ~(terminated | truncated), gamma, gae_lambda
    )
    advantages = discounted_sums(reward + gamma * is_alive * next_value - value, gamma * gae_lambda * goes_on)
    xp = array_module(advantages)
    return xp.asarray(advantages, np.float32), xp.asarray(advantages + value, np.float32)


def explained_variance(error: np.ndarray, target: np.ndarray) -> Any:
    """The share of the targets' variance that predictions with these errors account for."""
    xp = array_module(error, target)
    return 1 - xp.var(error) / (xp.var(target) + 1e-8)


def running_returns(
    reward: np.ndarray, ended: np.ndarray, gamma: float, carried: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's discounted sum of the rewards so far, and what to carry into the next batch."""
    kept = gamma * ~ended
    rewards = np.concatenate([reward[:1] + carried, reward[1:]])
    returns = discounted_sums(rewards[::-1], np.roll(kept, 1, 0)[::-1])[::-1]
    return returns, returns[-1] * kept[-1]


def linear_schedule(start: float, end: float, length: int | None, step: int) -> float:
    """From `start` to `end` over `length` steps, then level. Without a length it stays at `start`."""
    return start + (end - start) * min(step / length, 1.0) if length else start


def anneal_steps_setting(default: int | None) -> int | None:
    summary = "env steps over which lr decays linearly to 2%; none is the job's, 20k or more; 0 keeps it constant"
    return setting(default, summary, low=0)


def annealed_lr(config: Any, env_steps: int) -> float:
    """The setting `lr`, which falls to a fiftieth over `anneal_steps`."""
    return linear_schedule(config.lr, config.lr / 50, config.anneal_steps, env_steps)

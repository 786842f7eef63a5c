"""Hindsight experience replay (Andrychowicz et al., 2017), applied when sampling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from parmod.buffers.ring import Ring
from parmod.buffers.windows import Windows
from parmod.utils import wrappers
from parmod.utils.errors import UsageError, unknown

_STRATEGIES = ("future", "final", "episode")
_NEEDS = "Hindsight needs a goal env: Dict observations with achieved_goal and desired_goal, and compute_reward()."


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay: relabels a `share` of the samples with a goal that their episode reached.

    Both functions take `(achieved_goal, desired_goal, info)` for a batch, with an empty `info`. Without
    `compute_terminated`, relabelled steps keep their stored flag. Each of `processing` maps an array of rewards.
    """

    compute_reward: Callable[..., Any]
    strategy: Literal["future", "final", "episode"] = "future"
    share: float = 0.8
    compute_terminated: Callable[..., Any] | None = None
    processing: tuple[Callable[[np.ndarray], Any], ...] = ()

    def __post_init__(self) -> None:
        if self.strategy not in _STRATEGIES:
            raise UsageError(unknown("hindsight strategy", self.strategy, _STRATEGIES))
        if not 0 <= self.share <= 1:
            raise UsageError(f"The hindsight share must be from 0 to 1, not {self.share}.")

    @classmethod
    def from_env(cls, env: Any, strategy: Any = "future", share: float = 0.8) -> "Hindsight":
        """The env's reward wrappers also apply to relabelled rewards. A vector env is asked through its first env."""
        space = getattr(env, "single_observation_space", None) or env.observation_space
        if callable(space):  # by agent, so only a batch will show whether this module's have goals
            env = getattr(env, "unwrapped", env)
        else:
            require_goals(getattr(space, "spaces", None))
        compute_reward, compute_terminated = _method(env, "compute_reward"), _method(env, "compute_terminated")
        if compute_reward is None:
            raise UsageError(_NEEDS)
        return cls(compute_reward, strategy, share, compute_terminated, _reward_processing(env))

    def followed_by(self, process: Callable[[np.ndarray], Any]) -> "Hindsight":
        return replace(self, processing=(*self.processing, process))

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        rewards = _for_batch(self.compute_reward, achieved, desired).ravel()
        for process in self.processing:
            rewards = np.asarray(process(rewards.astype(np.float64)))
        return rewards

    def explains(self, batch: dict[str, Any]) -> bool:
        """Whether `compute_reward` gives most of a `[time, envs, ...]` batch's rewards, for its original goals."""
        goals = (batch["next_obs"][name] for name in ("achieved_goal", "desired_goal"))
        rewards = self.rewards(*(goal.reshape(-1, *goal.shape[2:]) for goal in goals))
        return bool(np.isclose(rewards, batch["reward"].ravel(), rtol=1e-3, atol=1e-4).mean() > 0.9)

    def relabel(self, windows: Windows, rng: np.random.Generator) -> None:
        chosen = rng.random(windows.ids.shape[:-1]) < self.share
        if chosen.any():
            self._set_goals(windows, chosen, self._goal_steps(windows.ring, windows.ids[chosen, 0], rng))

    def relabel_subsequences(self, windows: Windows, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The steps `ids`, `[batches, length, count]`, get one goal for each episode of a subsequence.

        Returns the step whose achieved goal each has got, or -1 where it keeps its own.
        """
        begins = np.diff(windows.ring.episode_of(ids), axis=1, prepend=-1) != 0
        first_times = np.maximum.accumulate(begins * np.arange(ids.shape[1])[:, None], 1)
        drawn = np.take_along_axis(self._goal_steps(windows.ring, ids, rng), first_times, 1)
        goal_steps = np.where(rng.random(ids[:, :1].shape) < self.share, drawn, -1)
        by_window = goal_steps.reshape(windows.ids.shape[:-1])
        if (chosen := by_window >= 0).any():
            self._set_goals(windows, chosen, by_window[chosen])
        return goal_steps

    def _set_goals(self, windows: Windows, chosen: np.ndarray, goal_steps: np.ndarray) -> None:
        ring, length = windows.ring, windows.ids.shape[-1]
        goals = ring.read("next_obs", goal_steps, "achieved_goal")
        pairs = ring.read("next_obs", windows.ids[chosen].ravel(), "achieved_goal"), np.repeat(goals, length, 0)
        windows.reward[chosen] = self.rewards(*pairs).reshape(-1, length)
        if self.compute_terminated is not None:
            windows.terminated[chosen] = _for_batch(self.compute_terminated, *pairs).reshape(-1, length)
            if length > 1:  # the new goal may end the episode sooner
                ends = windows.terminated
                windows.stop_after(np.minimum(windows.counts, np.where(ends.any(-1), ends.argmax(-1) + 1, length)))

        def with_goals(obs: dict[str, Any]) -> dict[str, Any]:
            has_time_axis = obs["desired_goal"][chosen].ndim > goals.ndim
            obs["desired_goal"][chosen] = goals[:, None] if has_time_axis else goals
            return obs

        windows.edit_obs = with_goals

    def _goal_steps(self, ring: Ring, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each step, the step of its episode whose achieved goal it gets."""
        episodes, last = ring.episode_of(ids), ids
        for bit in reversed(range(ring.longest_episode.bit_length())):  # a binary search for each episode's end
            further = last + (ring.envs << bit)
            last = np.where(ring.is_in_episode(further, episodes), further, last)
        if self.strategy == "final":
            return last
        first = ids if self.strategy == "future" else np.maximum(episodes, ring.steps.start + ids % ring.envs)
        return first + ring.envs * rng.integers((last - first) // ring.envs + 1)


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    in_each_env = wrappers.method_of_each(env, name)
    return wrappers.own_method(env, name) or (None if in_each_env is None else lambda *goals: in_each_env(*goals)[0])


def _reward_processing(env: Any) -> tuple[Callable[[np.ndarray], Any], ...]:
    """What the wrappers around compute_reward do to a reward, innermost first."""
    functions: list[Callable[[np.ndarray], Any]] = []
    inner = [layer for sub_env in wrappers.sub_envs(env)[:1] for layer in wrappers.layers(sub_env)]
    for layer in [*wrappers.layers(env), *inner]:
        if hasattr(layer, "compute_reward"):
            break
        if isinstance(layer, wrappers.NORMALISE_REWARDS):
            raise UsageError(
                "Hindsight cannot scale relabelled rewards as NormalizeReward would. Leave out one of them."
            )
        if isinstance(layer, wrappers.CHANGE_REWARDS):
            functions.insert(
                0, layer.rewards if hasattr(layer, "num_envs") else np.vectorize(layer.reward, [np.float64])
            )
    return tuple(functions)


def require_goals(obs: Any) -> None:
    if not (isinstance(obs, dict) and {"achieved_goal", "desired_goal"} <= obs.keys()):
        raise UsageError(_NEEDS)


def _for_batch(function: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    result = np.asarray(function(achieved, desired, {}))
    if result.size == len(achieved):
        return result
    return np.array([function(*pair, {}) for pair in zip(achieved, desired, strict=True)])  # it takes no batches

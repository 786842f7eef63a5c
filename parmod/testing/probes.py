"""Tiny tasks with known answers, each of which needs one more thing from an agent."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(NamedTuple):
    task: str
    answer: bool
    likely_cause: str


_SIGN = "the sign of the loss, or an optimizer that gets no gradient"
_INPUT = "observations that do not reach the policy, or are paired with the wrong actions"
_CREDIT = "discounting, bootstrapping or the target network"
PROBES = (
    Probe("constant reward", True, _SIGN),
    Probe("reward that depends on the observation", False, _INPUT),
    Probe("reward that depends on the observation", True, _INPUT),
    Probe("delayed reward", True, _CREDIT),
    Probe("delayed reward", False, _CREDIT),
    Probe("termination", False, "bootstrapping from next_obs although the episode terminated"),
    Probe("truncation", True, "treating truncation as termination, where it should bootstrap from next_obs"),
)
_WILL_PAY, _WILL_NOT_PAY = len(PROBES), len(PROBES) + 1


class ProbeEnv(gym.Env):
    """An env of tiny tasks with known answers, which `check` trains an agent on.

    Each episode is one task, and its first action decides it: 1 or 0, or in a Box, a chance from -1 to 1.
    """

    spares_some = False  # from truncation, since an agent with a memory can value only a past that it has gone on from

    def __init__(self, continuous: bool = False) -> None:
        self._continuous = continuous
        self.observation_space = spaces.Box(0, 1, (len(PROBES) + 2,))
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    @staticmethod
    def observe(state: Any) -> np.ndarray:
        return np.eye(len(PROBES) + 2, dtype=np.float32)[state]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(len(PROBES)))
        return self.observe(self.state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self.state >= _WILL_PAY:
            return self.observe(_WILL_NOT_PAY), float(self.state == _WILL_PAY), True, False, {}
        probe = PROBES[self.state]
        chance = (
            (np.sum(action) + 1) / 2 if self._continuous else action
        )  # a slope, where a step would give no gradient
        is_right = (self.np_random.random() < chance) == probe.answer
        if probe.task == "delayed reward":
            self.state = _WILL_PAY if is_right else _WILL_NOT_PAY
            return self.observe(self.state), 0.0, False, False, {}
        if probe.task == "termination":  # the wrong choice pays less, and ends in a state that only looks valuable
            return self.observe(_WILL_NOT_PAY if is_right else _WILL_PAY), 0.4 * is_right, True, False, {}
        if probe.task == "truncation":  # the right choice pays less, and is cut off just before a reward
            self.state = _WILL_PAY if is_right else _WILL_NOT_PAY
            is_cut = is_right and not (self.spares_some and self.np_random.random() < 0.2)
            return self.observe(self.state), 0.4 * (not is_right), not is_right, is_cut, {}
        return self.observe(_WILL_NOT_PAY), float(is_right), True, False, {}

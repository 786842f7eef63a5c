"""Small envs with known behaviour."""

import multiprocessing
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EVERY_KIND = {
    "wide": spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
    "skewed": spaces.Box(np.array([0.1, -np.inf, 5]), np.array([0.3, -2, np.inf]), dtype=np.float64),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]]),
    "pair": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])]),
    "whole": spaces.Box(-3, 7, (), np.int64),
}


class Walk(gym.Env):
    """A noisy walk of 3 to 12 steps that rewards action 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.position = int(self.np_random.integers(3, 13)), 0.0
        return self.observe(), {}

    def observe(self):
        return np.array([self.position, self.left], np.float32)

    def reward(self, action):
        return float(action)

    def step(self, action):
        self.left -= 1
        self.position += action - 0.5 + self.np_random.normal()
        return self.observe(), self.reward(action), self.left == 0, False, {"left": self.left}


class Ledger(Walk):
    """On step t of an episode of n, its info is known: see LEDGER_VALUES. It pays `pay` a step, whatever the action."""

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, **arguments):
        self.time = 0
        return super().reset(**arguments)[0], {"t": 1000, "even": 1000}

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        self.time += 1
        info = {"t": self.time, "low": np.array([-self.time]), "deep": {"t": self.time}, "high": 5.0 - self.time}
        info |= {"even": 10.0 * self.time} if self.time % 2 == 0 else {}
        info |= {"late": self.time, "is_late": True} if self.time > 7 else {}
        return obs, self.pay, terminated, truncated, info | ({"paid": self.pay * self.time} if terminated else {})


LEDGER_KEYS = {"t": "sum", "low": "min", "deep.t": "mean", "high": "max", "even": "last", "late": "mean"}
LEDGER_KEYS |= {"is_late": "sum", "paid": "last"}
LEDGER_VALUES = {
    "t": lambda n: n * (n + 1) / 2,
    "low": lambda n: -n,
    "deep.t": lambda n: (n + 1) / 2,
    "high": lambda n: 4,
    "even": lambda n: 20 * (n // 2),
    "late": lambda n: (8 + n) / 2 if n > 7 else None,
    "is_late": lambda n: max(n - 7, 0),
    "paid": lambda n: n,
}


def ledger_means(lengths, prefix=""):
    given = {key: [value(n) for n in lengths if value(n) is not None] for key, value in LEDGER_VALUES.items()}
    return {prefix + key: sum(values) / len(values) for key, values in given.items() if values}


class Tolls(Walk):
    """Each paid step costs a toll, and one in two also wears a part."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(int(np.ravel(action)[0] > 0))
        return obs, reward, terminated, truncated, info | {"toll": reward, "part": {"wear": reward * (self.left % 2)}}


class SteeredTolls(Tolls):
    action_space = spaces.Box(-1, 1, (1,))


TOLL_LIMITS = {"log_info": {"toll": "mean", "part.wear": "max"}, "constraints": {"toll": 0.3, "part.wear": 0.5}}
TOLL_LIMITS |= {"probe_every": 40}


class ClockWalk(Walk):
    def reward(self, action):
        return time.perf_counter_ns() % 100_003


class CountingWalk(Walk):
    """Its rewards depend on a hidden count of episodes."""

    episodes = 0

    def reset(self, **arguments):
        self.episodes += 1
        return super().reset(**arguments)

    def reward(self, action):
        return float(self.episodes)


class SelfSavingWalk(CountingWalk):
    def get_state(self):
        return self.left, self.position, self.episodes

    def set_state(self, state):
        self.left, self.position, self.episodes = state


class Ramp(Walk):
    """Its observations are 0 at first and then 10, nine times in ten."""

    def observe(self):
        return np.full(2, 10 * (self.left < 9), np.float32)

    def reset(self, **arguments):
        super().reset(**arguments)
        self.left = 9
        return self.observe(), {}


class Endless(Walk):
    def step(self, action):
        self.left += 1
        return super().step(action)


class ReusedArray(gym.Env):
    """Counts 1, 2, 3 in one array, which reset zeroes."""

    observation_space = spaces.Box(0, 3, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.array = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.array[:] = 0
        return self.array, {}

    def step(self, action):
        self.array += 1
        return self.array, 1.0, False, bool(self.array[0] == 3), {}


class AnySpaces(gym.Env):
    """Random observations of one space. It fails on any action outside the other."""

    def __init__(self, observation_space, action_space, received=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.received = [] if received is None else received

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        self.received.append(action)
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.2, False, {}


def images(shape=(12, 12, 3)):
    return AnySpaces(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(3))


class Masked(gym.Env):
    """Two of four actions are allowed at each step, and it fails on any other."""

    observation_space = spaces.Box(0, 1, (4,), np.float32)
    action_space = spaces.Discrete(4)

    def draw(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        return self.mask.astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], f"action {action} is masked"
        return self.draw(), float(action), self.np_random.random() < 0.2, False, {"action_mask": self.mask}


class Restarting(Walk):
    """Ends a simulator of its own at once after starting it."""

    def reset(self, **arguments):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start(), child.terminate(), child.join(30)
        assert child.exitcode == -signal.SIGTERM
        return super().reset(**arguments)

"""Tasks that are only for scoring. Do not tune on them."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from benchmarks.untuned.task import Task, floats, unbounded, within


class Machine(Task):
    """Run a machine or service it, by its vibration in metres. A breakdown is rare and dear."""

    length, observation_space, action_space = 200, unbounded(2), Discrete(2)

    def begin(self, rng: np.random.Generator) -> None:
        self.wear, self.hours = rng.uniform(0, 0.5), 0

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        if action or rng.random() < 0.5 * self.wear**6:
            self.wear, self.hours = 0.0, 0
            return -3e4 if action else -3e5, False
        self.wear, self.hours = self.wear + rng.exponential(0.04), self.hours + 8
        return 2e4, False

    def observe(self) -> Any:
        return floats(2e-6 + 1e-5 * self.wear, self.hours)

    def expert(self) -> Any:
        return int(self.wear > 0.55)


class Servers(Task):
    """Add or drop servers as requests rise and fall. Servers cost a little, and unserved requests more."""

    length, observation_space, action_space = 96, unbounded(3), Discrete(5)

    def begin(self, rng: np.random.Generator) -> None:
        self.servers, self.phase = int(rng.integers(5, 25)), rng.uniform(0, 2 * math.pi)
        self.requests = self.earlier = self.demand(0)

    def demand(self, time: int) -> float:
        return 3e4 + 2e4 * math.sin(self.phase + time * math.pi / 24)

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.servers = int(within(self.servers + int(action) - 2, 1, 40))
        self.earlier, self.requests = self.requests, self.demand(self.time + 1) + rng.normal(0, 1000)
        return -0.004 * self.servers - 1e-5 * max(self.requests - 2000 * self.servers, 0), False

    def observe(self) -> Any:
        return floats(self.servers, self.requests, self.earlier)

    def expert(self) -> Any:
        return 2 + int(within(math.ceil((self.requests + 1000) / 2000) - self.servers, -2, 2))


class Mixer(Task):
    """Set a hot and a cold inflow, in cubic metres a second, to hold a tank's level and its temperature."""

    length, observation_space, action_space = 60, unbounded(3), Box(0, 4e-4, (2,))

    def begin(self, rng: np.random.Generator) -> None:
        self.level, self.temperature, self.set_point = rng.uniform([0.5, 295, 305], [1.5, 335, 325]).tolist()

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        hot, cold = (500 * action).tolist()
        heat = self.level * self.temperature + 345 * hot + 285 * cold
        self.temperature = heat / (self.level + hot + cold) + rng.normal(0, 0.1)
        self.level = 0.85 * (self.level + hot + cold)
        return 250 - abs(self.temperature - self.set_point) - 20 * abs(self.level - 1), False

    def observe(self) -> Any:
        return floats(101_325 + 9810 * self.level, self.temperature, self.set_point)  # the level as a pressure

    def expert(self) -> Any:
        total = within(1 / 0.85 - self.level, 0, 0.4)
        hot = ((self.level + total) * self.set_point - self.level * self.temperature - 285 * total) / 60
        hot = within(hot, max(total - 0.2, 0), min(total, 0.2))
        return floats(hot, total - hot) / 500


class Cruise(Task):
    """Follow a car at 30 m, in centimetres and km/h. Each step pays, until a crash or a lost lead ends the drive."""

    length, observation_space, action_space = 150, unbounded(3), Box(-9000, 4500, (1,))

    def begin(self, rng: np.random.Generator) -> None:
        self.gap, self.lead = rng.uniform(20, 50), rng.uniform(15, 30)
        self.speed = self.lead + rng.uniform(-3, 3)

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.speed = max(self.speed + 0.5 * (float(action[0]) / 1500 - 0.02 * self.speed), 0)
        self.lead = within(self.lead + rng.normal(0, 0.5), 10, 35)
        self.gap += 0.5 * (self.lead - self.speed)
        return 0.02 * (1 - abs(self.gap - 30) / 70), not 0 < self.gap < 100

    def observe(self) -> Any:
        return floats(100 * self.gap, 3.6 * self.speed, 3.6 * self.lead)

    def expert(self) -> Any:
        acceleration = 0.5 * (self.gap - 30) + 1.3 * (self.lead - self.speed) + 0.02 * self.speed
        return floats(within(1500 * acceleration, -9000, 4500))


TASKS = Machine, Servers, Mixer, Cruise

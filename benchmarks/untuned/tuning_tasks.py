"""The tasks on which the defaults were tuned."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from benchmarks.untuned.task import Task, floats, unbounded, within


class Stock(Task):
    """Order up to 10 pallets of 40 a day, which take two days to come. Holding and lost sales cost thousands."""

    length, by_weekday = 60, (0.8, 0.8, 0.9, 1.0, 1.3, 1.5, 0.7)
    observation_space = Dict(
        stock=Box(0, 2000, (1,)), pipeline=Box(0, 2000, (2,)), forecast=Box(0, 2000, (1,)), weekday=Discrete(7)
    )
    action_space: Any = Discrete(11)

    def begin(self, rng: np.random.Generator) -> None:
        self.weekday, self.forecast = int(rng.integers(7)), rng.uniform(70, 130)
        self.stock, self.pipeline = float(rng.integers(150, 350)), (100.0, 100.0)

    def ordered(self, action: Any) -> float:
        return 40.0 * int(action)

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        surplus = self.stock - round(rng.gamma(11, self.forecast * self.by_weekday[self.weekday] / 11))
        self.stock = min(max(surplus, 0) + self.pipeline[0], 2000.0)
        self.pipeline, self.weekday = (self.pipeline[1], self.ordered(action)), (self.weekday + 1) % 7
        self.forecast = within(100 + 0.95 * (self.forecast - 100) + rng.normal(0, 5), 40, 180)
        self.info = {"stockout": float(surplus < 0)}
        return min(-8.0 * surplus, 60.0 * surplus), False

    def observe(self) -> Any:
        amounts = {"stock": floats(self.stock), "pipeline": floats(*self.pipeline), "forecast": floats(self.forecast)}
        return amounts | {"weekday": self.weekday}

    def shortfall(self) -> float:
        demand = self.forecast * sum(self.by_weekday[(self.weekday + ahead) % 7] for ahead in range(4))
        return within(1.12 * demand - self.stock - sum(self.pipeline), 0, 400)

    def expert(self) -> Any:
        return round(self.shortfall() / 40)


class StockBox(Stock):
    """Stock, with orders of any size up to 400."""

    action_space = Box(0, 400, (1,))

    def ordered(self, action: Any) -> float:
        return round(float(action[0]))

    def expert(self) -> Any:
        return floats(self.shortfall())


class Heater(Task):
    """Keep a room at its set point, in kelvin, watts and seconds. A step costs cents."""

    length, observation_space, action_space = 96, unbounded(4), Box(0, 6000, (1,))

    def begin(self, rng: np.random.Generator) -> None:
        self.room, self.outside, self.set_point = rng.uniform([288, 268, 290], [296, 285, 296]).tolist()

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.room += float(action[0]) / 3000 - 0.05 * (self.room - self.outside) + rng.normal(0, 0.05)
        self.outside += rng.normal(0, 0.2)
        return -0.01 * abs(self.room - self.set_point), False

    def observe(self) -> Any:
        return floats(self.room, self.outside, self.set_point, 900 * self.time)

    def expert(self) -> Any:
        return floats(within(3000 * (self.set_point - self.room + 0.05 * (self.room - self.outside)), 0, 6000))


class Rescaled(Task):
    """A Gymnasium env with scaled and shifted observations, and scaled rewards."""

    name: str
    scale: np.ndarray
    shift: np.ndarray
    pay: float

    def __init__(self) -> None:
        self.inner = gym.make(self.name).unwrapped
        self.observation_space, self.action_space = unbounded(len(self.scale)), self.inner.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.plain, self.time = self.inner.reset(seed=seed)[0], 0
        return self.observe(), {}

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.plain, reward, terminated, *_ = self.inner.step(action)
        return self.pay * float(reward), terminated

    def observe(self) -> Any:
        return (self.plain * self.scale + self.shift).astype(np.float32)


class Pole(Rescaled):
    """CartPole in millimetres and degrees, which pays a thousandth."""

    name, length, pay = "CartPole-v1", 500, 0.001
    scale, shift = np.array([1000, 1000, 57.3, 57.3]), np.array([2400, 0, 90, 0])

    def expert(self) -> Any:
        return int(self.plain @ [0.1, 0.5, 10, 2] > 0)


class Swing(Rescaled):
    """Pendulum in pixels, which costs a thousand times as much."""

    name, length, pay = "Pendulum-v1", 200, 1000
    scale, shift = np.array([500, 500, 0.01]), np.array([1000, 1000, 0])

    def expert(self) -> Any:
        cos, sin, speed = self.plain
        if cos > 0.85:
            return floats(within(-10 * math.atan2(sin, cos) - 2 * speed, -2, 2))
        return floats(within(-20 * (speed**2 / 30 + cos - 1) * np.sign(speed), -2, 2))


class Warehouse(Task):
    """Fetch a parcel on a 6 by 6 floor of codes. Nothing pays but to arrive."""

    length, moves = 20, ((0, 1), (1, 0), (0, -1), (-1, 0))
    observation_space, action_space = Box(0, 2, (6, 6), np.uint8), Discrete(4)

    def begin(self, rng: np.random.Generator) -> None:
        self.robot, self.parcel = (divmod(int(cell), 6) for cell in rng.choice(36, 2, replace=False))

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        (row, column), (down, right) = self.robot, self.moves[action]
        self.robot = int(within(row + down, 0, 5)), int(within(column + right, 0, 5))
        return 100.0 * (self.robot == self.parcel), self.robot == self.parcel

    def observe(self) -> Any:
        floor = np.zeros((6, 6), np.uint8)
        floor[self.parcel], floor[self.robot] = 2, 1
        return floor

    def expert(self) -> Any:
        return int(np.argmax(np.array(self.moves) @ np.subtract(self.parcel, self.robot)))


class Battery(Task):
    """Sell, hold or buy a megawatt-hour as the day's price swings. A fee of 5,000 an hour dwarfs the profit."""

    length, observation_space, action_space = 72, unbounded(4), Discrete(3)

    def begin(self, rng: np.random.Generator) -> None:
        self.hour, self.stored, self.price = int(rng.integers(24)), 0, 80.0

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        bought = int(within(int(action) - 1, -self.stored, 4 - self.stored))
        reward = -5000 - bought * self.price - 3 * abs(bought)
        self.stored, self.hour = self.stored + bought, (self.hour + 1) % 24
        self.price = 80 + 40 * math.sin(self.hour * math.pi / 12) + rng.normal(0, 4)
        return reward, False

    def observe(self) -> Any:
        return floats(3600 * self.hour, 3.6e9 * self.stored, self.price, 50)  # seconds, joules, and the grid's hertz

    def expert(self) -> Any:
        return 2 if 16 <= self.hour < 20 else 0 if 4 <= self.hour < 8 else 1


class Docking(Task):
    """Steer a boat to a berth, in map coordinates and newtons. Time and distance cost, and a slow arrival ends it."""

    length, observation_space, action_space = 80, unbounded(4), Box(-2e4, 2e4, (2,))
    berth = complex(431_200, 58_400)

    def begin(self, rng: np.random.Generator) -> None:
        self.offset, self.velocity = complex(*rng.uniform(-60, 60, 2)), 0j

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.velocity = 0.85 * self.velocity + complex(*action.tolist()) / 2e4
        moved = self.offset + self.velocity
        self.offset = complex(within(moved.real, -100, 100), within(moved.imag, -100, 100))
        return -20 - abs(self.offset), abs(self.offset) < 5 and abs(self.velocity) < 2

    def observe(self) -> Any:
        position = self.berth + self.offset
        return floats(position.real, position.imag, self.velocity.real, self.velocity.imag)

    def expert(self) -> Any:
        push = -0.2 * self.offset - 0.55 * self.velocity
        return 2e4 * floats(push.real, push.imag).clip(-1, 1)


class Pricing(Task):
    """Quote one price in cents to each customer, by a rival's price and an income. One income in 2,000 is mistyped."""

    length, observation_space, action_space = 20, unbounded(2), Box(500, 9000, (1,))

    def begin(self, rng: np.random.Generator) -> None:
        self.rival, self.income = rng.uniform(1000, 4000), rng.uniform(2e4, 9e4)
        self.is_mistyped = rng.random() < 1 / 2000

    def limit(self) -> float:
        return self.rival * self.income / 5e4

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        price = float(action[0])
        reward = price * max(1 - price / (2 * self.limit()), 0)
        self.begin(rng)
        return reward, False

    def observe(self) -> Any:
        return floats(self.rival, 1e12 if self.is_mistyped else self.income)

    def expert(self) -> Any:
        return floats(within(self.limit(), 500, 9000))


class Catch(Task):
    """Catch fruit and dodge stones, on a 7 by 7 board whose codes up to 3 are declared as bytes."""

    length, observation_space, action_space = 60, Box(0, 255, (7, 7, 1), np.uint8), Discrete(3)

    def begin(self, rng: np.random.Generator) -> None:
        self.basket = 3
        self.drop(rng)

    def drop(self, rng: np.random.Generator) -> None:
        self.row, self.column, self.is_fruit = 0, int(rng.integers(7)), rng.random() < 0.6

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        self.basket, self.row = int(within(self.basket + int(action) - 1, 0, 6)), self.row + 1
        if self.row < 6:
            return 0.0, False
        reward = (self.basket == self.column) * (0.05 if self.is_fruit else -0.05)
        self.drop(rng)
        return reward, False

    def observe(self) -> Any:
        board = np.zeros((7, 7, 1), np.uint8)
        board[6, self.basket], board[self.row, self.column] = 1, 2 if self.is_fruit else 3
        return board

    def expert(self) -> Any:
        goal = self.column if self.is_fruit else 2 if self.column == 3 else 3
        return 1 + int(np.sign(goal - self.basket))


TASKS = Stock, StockBox, Heater, Pole, Swing, Warehouse, Battery, Docking, Pricing, Catch

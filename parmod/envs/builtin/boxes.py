"""A ball and four objects, of which some can be moved, one only with another's help, and one not at all."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from parmod.utils.errors import UsageError

TASKS = ("locomotion", "tool", "heavy", "half", "random")
_BALL, _TOOL, _HEAVY, _HALF, _RANDOM = range(len(TASKS))
_COLOURS = ((31, 119, 180), (255, 127, 14), (44, 160, 44), (214, 39, 40), (148, 103, 189))
_SPEED, _REACH, _SPACING, _DRIFT, _PIXELS = 0.5, 1.0, 1.5, 0.02, 256
_TOLERANCE = 0.7


class Boxes(gym.Env):
    """Bring one of five things to a goal, and keep it there for a step. `reset(options={"task": i})` says which.

    An object within reach jumps onto the ball and stays there, if it can be lifted: the tool always, the heavy one
    once the tool is held, the next in half of the episodes, and the last, which drifts at random, never.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 15}  # type: ignore[misc]

    def __init__(self, size: float = 6.0, max_steps: int = 100, render_mode: str | None = None) -> None:
        """The walls are at ±`size`."""
        if not 5 <= size <= 1_000 or max_steps < 1:
            raise UsageError(f"Boxes needs a size from 5 to 1000 and max_steps above 0, not {size} and {max_steps}.")
        self.size, self.max_steps, self.render_mode = size, max_steps, render_mode
        self.observation_space = spaces.Dict(
            {
                "positions": spaces.Box(-size, size, (len(TASKS), 2)),
                "touched": spaces.Box(0, 1, (len(TASKS) - 1,)),
                "task": spaces.Discrete(len(TASKS)),
                "goal": spaces.Box(-size, size, (2,)),
            }
        )
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        task = (options or {}).get("task", self.np_random.integers(len(TASKS)))
        if task not in range(len(TASKS)):
            raise UsageError(f"Boxes has the tasks 0 to {len(TASKS) - 1}, not {task!r}.")
        points = [self.np_random.uniform(-0.5, 0.5, 2)]
        while len(points) <= len(TASKS):
            radius, angle = self.np_random.uniform((self.size / 3, 0), (self.size * 2 / 3, 2 * np.pi))
            point = radius * np.array([np.cos(angle), np.sin(angle)])
            if np.hypot(*(point - np.array(points)).T).min() >= _SPACING:
                points.append(point)
        self.positions, self.goal = np.array(points[:-1], np.float32), points[-1].astype(np.float32)
        self.task, self.steps = int(task), 0
        self.is_half_liftable = bool(self.np_random.random() < 0.5)
        self.held, self.touched = np.arange(len(TASKS)) == _BALL, np.zeros(len(TASKS), bool)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        positions, was_inside = self.positions, self._distance() <= _TOLERANCE
        positions[_BALL] += _SPEED * np.minimum(np.maximum(action, -1), 1)
        positions[_RANDOM] += self.np_random.uniform(-_DRIFT, _DRIFT, 2)
        np.minimum(np.maximum(positions, -self.size), self.size, out=positions)
        is_near = np.hypot(*(positions - positions[_BALL]).T) <= _REACH
        if not self.touched[is_near].all():
            self.touched |= is_near & (True, True, self.held[_TOOL], True, False)
            self.held |= self.touched & (True, True, True, self.is_half_liftable, False)
        positions[self.held] = positions[_BALL]
        self.steps += 1
        distance = self._distance()
        success, is_out_of_time = was_inside and distance <= _TOLERANCE, self.steps >= self.max_steps
        info = {"is_success": success, TASKS[self.task]: float(success)}
        return self._observe(), 10.0 * success - 0.1 * distance, success, is_out_of_time and not success, info

    def _distance(self) -> float:
        return float(np.hypot(*(self.positions[self.task] - self.goal)))

    def _observe(self) -> dict[str, Any]:
        touched = self.touched[1:].astype(np.float32)
        return {"positions": self.positions.copy(), "touched": touched, "task": self.task, "goal": self.goal.copy()}

    def get_state(self) -> dict[str, Any]:
        if not hasattr(self, "positions"):
            return {}
        arrays = {name: getattr(self, name).copy() for name in ("positions", "goal", "held", "touched")}
        numbers = {name: getattr(self, name) for name in ("task", "steps", "is_half_liftable")}
        return arrays | numbers | {"rng": self.np_random.bit_generator.state}

    def set_state(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name == "rng":
                self.np_random.bit_generator.state = value
            else:
                setattr(self, name, value.copy() if isinstance(value, np.ndarray) else value)

    def render(self) -> Any:
        """The ball is a disc, the objects are squares that shrink when held, and the goal is a ring in its colour."""
        ticks = np.linspace(-self.size, self.size, _PIXELS)
        points = np.stack(np.meshgrid(ticks, ticks[::-1]), -1)
        frame = np.full((_PIXELS, _PIXELS, 3), 245, np.uint8)
        frame[abs(np.linalg.norm(points - self.goal, axis=-1) - _TOLERANCE) < self.size / 100] = _COLOURS[self.task]
        frame[np.linalg.norm(points - self.positions[_BALL], axis=-1) < 0.55] = _COLOURS[_BALL]
        for index in range(1, len(TASKS)):
            half_side = 0.4 - 0.1 * index * self.held[index]
            frame[abs(points - self.positions[index]).max(-1) < half_side] = _COLOURS[index]
        return frame

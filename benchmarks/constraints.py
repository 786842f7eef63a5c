"""Trains under constraints with the defaults, and plays the best and the last checkpoint on new episodes.

python -m benchmarks.constraints FOLDER stock:ppo offers:dqn cheetah:ppo
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import parmod as pm
from benchmarks.untuned.task import Task, floats, unbounded
from benchmarks.untuned.tuning_tasks import Stock

SPEED_LIMIT = 3.2096  # of Safety-Gymnasium's SafetyHalfCheetahVelocity-v1


class Offers(Task):
    """Take or leave offers worth 0 to 100. To take 30% at most, take those over 70, which earns 25.5 a step."""

    length, observation_space, action_space = 20, unbounded(1), gym.spaces.Discrete(2)
    optimum = 25.5 * length

    def begin(self, rng):
        self.offer = rng.uniform(0, 100)

    def advance(self, action, rng):
        reward, self.info = self.offer * int(action), {"taken": float(action)}
        self.begin(rng)
        return reward, False

    def observe(self):
        return floats(self.offer)


class SpeedLimit(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"speeding": float(info["x_velocity"] > SPEED_LIMIT)}


pm.register("preprocessor", "speed_limit", SpeedLimit)


class Case(NamedTuple):
    env: str | Callable[..., Any]
    key: str
    reduction: str
    limit: float
    least_return: float
    episodes: int
    settings: dict[str, Any]


CASES = {
    "stock": Case(Stock, "stockout", "mean", 0.05, -60_000, 1_000, {"steps": 1_000_000}),
    "offers": Case(Offers, "taken", "mean", 0.3, 0.9 * Offers.optimum, 1_000, {}),
    "cheetah": Case(
        "HalfCheetah-v4", "speeding", "sum", 25, 2_640, 100, {"preprocessors": "speed_limit", "steps": "2m"}
    ),
}


def run(case: Case, agent: str, seed: int, folder: Path, settings: dict[str, Any]) -> bool:
    """Returns whether the best checkpoint keeps the limit, within a standard error, and earns enough."""
    limits = {"log_info": {case.key: case.reduction}, "constraints": {case.key: case.limit}}
    job = pm.Job(case.env, {"agent": agent}, jobdir=folder, seed=seed, threads=1, tensorboard=False)
    start = time.monotonic()
    summary = job.with_settings(**limits | case.settings | settings).run()
    shown, passes = [f"{summary.env_steps:,} steps in {time.monotonic() - start:.0f} s"], False
    for name in ("last", "best") if summary.best else ("last",):
        scores = pm.evaluate(summary, episodes=case.episodes, best=name == "best")
        costs = scores["info"][case.key]
        cost, error = np.mean(costs), np.std(costs, ddof=1) / np.sqrt(len(costs))
        shown.append(f"{name} at {scores['env_steps']:,}: {scores['mean_return']:,.1f}, cost {cost:.4f} ± {error:.4f}")
        passes = name == "best" and cost - error <= case.limit and scores["mean_return"] >= case.least_return
    print(f"{folder.name}: {'; '.join(shown)}", flush=True)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+", metavar="TASK:AGENT", help=f"the tasks are {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = dict(pair.split("=", 1) for pair in arguments.set)
    passes = [
        run(CASES[task], agent, seed, arguments.folder / f"{task}-{agent}-{seed}", settings)
        for task, agent in (name.split(":") for name in arguments.runs)
        for seed in arguments.seeds
    ]
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()

"""A curriculum that picks each episode's task by absolute learning progress."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from parmod.modules.base import Batch, Metrics, ParallelModule, RoundInfo
from parmod.modules.context import Context
from parmod.utils import limits
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


class TaskSelector(ParallelModule):
    """Picks each episode's task by learning progress.

    Calls `env.reset(options={"task": index})`. Evaluation gets every task equally often, on average.

    A task's progress is how far its mean return over the last `window` episodes lies from that of the `window`
    before. Mastered and impossible tasks make none, and a task that is being forgotten does.
    """

    @dataclass(frozen=True)
    class Config:
        tasks: int = setting(2, "number of tasks", low=1, high=limits.WIDTH)
        option: str = setting("task", "the key in the reset options")
        window: int = setting(30, "episodes in each of the two means", low=1)
        explore: float = setting(0.2, "share of episodes whose task is drawn uniformly", low=0, high=1)

    replica_scopes = ("shares",)

    def __init__(self, scope: str, spec: Spec | None = None, config: Config | None = None) -> None:
        super().__init__(scope)
        self.config = config or self.Config()
        tasks = self.config.tasks
        self.returns: list[list[float]] = [[] for _ in range(tasks)]
        self.episodes = np.zeros(tasks, np.int64)
        self.shares = np.full(tasks, 1 / tasks)

    def reset_options(self, ctx: Context) -> dict[str, Any]:
        return {self.config.option: int(ctx.rng.choice(len(self.shares), p=None if ctx.greedy else self.shares))}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        for episode in info.episodes:
            task = episode.options[self.config.option]
            self.returns[task] = [*self.returns[task], episode.total_reward][-2 * self.config.window :]
            self.episodes[task] += 1

    def train(self) -> Metrics:
        progress = np.array([_progress(returns) for returns in self.returns])
        if progress.sum() > 0 and min(map(len, self.returns)) >= 2:
            self.shares = (1 - self.config.explore) * progress / progress.sum() + self.config.explore / len(progress)
        else:
            self.shares = np.full(len(progress), 1 / len(progress))
        return {f"share_{task}": share for task, share in enumerate(self.shares)}


def _progress(returns: list[float]) -> float:
    half = len(returns) // 2
    return float(abs(np.mean(returns[-half:]) - np.mean(returns[:half]))) if half else 0.0

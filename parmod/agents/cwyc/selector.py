"""Chooses each episode's task, by learning progress and by recent surprise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from parmod.agents.cwyc.layout import shape_of
from parmod.agents.cwyc.surprise import recency, surprises
from parmod.modules.base import Batch, Metrics, ParallelModule, RoundInfo
from parmod.modules.context import Context
from parmod.utils.errors import UsageError
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec


class Selector(ParallelModule):
    """Picks each episode's task, by learning progress and surprise.

    It shares out steps and not episodes, since a failed episode lasts many times longer than a successful one.
    """

    @dataclass(frozen=True)
    class Config:
        window: int = setting(30, "last attempts at a task that its success rate is taken over", low=1)
        rate: float = setting(0.1, "how far a task's value moves in a round", above=0, high=1)
        surprise_weight: float = setting(0.1, "worth of a fresh surprise, where all progress is worth 1", low=0)
        floor: float = setting(0.1, "added to each value, so that no task is given up", above=0)

    replica_scopes = ("chances",)
    unscoped_metrics = ("competence",)

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        tasks, _ = shape_of(spec)
        self.attempts: list[list[tuple[bool, int]]] = [[] for _ in range(tasks)]  # each one's success and length
        self.success, self.values, self.time = np.zeros((3, tasks))
        self.episodes_since_surprise = np.full(tasks, np.inf)
        self.chances = np.full(tasks, 1 / tasks)

    def reset_options(self, ctx: Context) -> dict[str, Any]:
        """Evaluation gives each env one task, in turn."""
        tasks = len(self.chances)
        return {"task": (ctx.env or 0) % tasks if ctx.greedy else int(ctx.rng.choice(tasks, p=self.chances))}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        won = [episode for episode in info.episodes if episode.terminated]
        if any(episode.success is False for episode in won):
            raise UsageError("The env terminated without success, which would count as one. Let it truncate there.")
        if sorted(episode.options["task"] for episode in won) != sorted(batch["obs"]["task"][batch["terminated"]]):
            raise UsageError("The env shows another task than it was given. Its reset must obey options['task'].")
        for episode in info.episodes:
            attempts = self.attempts[episode.options["task"]]
            attempts.append((episode.terminated, episode.length))
            del attempts[: -self.config.window]
        is_surprised = surprises(batch).any((0, 1))
        self.episodes_since_surprise = np.where(is_surprised, 0, self.episodes_since_surprise + len(info.episodes))
        self.time = np.bincount(batch["obs"]["task"].ravel(), minlength=len(self.time)) / batch["reward"].size

    def train(self) -> Metrics:
        config, longest = self.config, max((length for attempts in self.attempts for _, length in attempts), default=1)
        success, length = np.transpose([np.mean(attempts or [(False, longest)], 0) for attempts in self.attempts])
        progress, self.success = abs(success - self.success), success
        worth = progress / (progress.sum() or 1) + config.surprise_weight * recency(self.episodes_since_surprise)
        self.values = self.values + config.rate * (worth - self.values)
        shares = (self.values + config.floor) / (self.values + config.floor).sum()
        self.chances = shares / length / (shares / length).sum()
        tables = {"success": success, "share": shares, "time": self.time}
        each = {f"{name}_{task}": value for name, values in tables.items() for task, value in enumerate(values)}
        return {"competence": success.mean()} | each

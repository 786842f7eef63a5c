"""Learns which task should come just before each task, and chains those links into plans."""

from dataclasses import dataclass

import numpy as np

from parmod.agents.cwyc.layout import shape_of
from parmod.agents.cwyc.surprise import recency, surprises
from parmod.modules.base import Batch, Metrics, ParallelModule, RoundInfo
from parmod.modules.context import Context
from parmod.utils.errors import UsageError
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

_TIE_BREAK = 1e-3  # a surprise decides only among links that have never worked
_CURIOSITY, _FLOOR = 0.2, 0.01


class Planner(ParallelModule):
    """Learns which task must come before which.

    `values[j, i]` is the share of an episode that is left when task i succeeds right after j, and 0 on failure.

    The diagonal stands for starting with i.
    """

    @dataclass(frozen=True)
    class Config:
        window: int = setting(100, "last attempts at a link that its value is taken over", low=1)
        explore: float = setting(0.1, "share of links that are drawn, and not the best", low=0, high=1)
        given: tuple[int, ...] = setting((), "a fixed plan: for each task, the one before it, or itself", low=0)

    replica_scopes = ("values", "novelty")

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        tasks, _ = shape_of(spec)
        if (given := self.config.given) and (len(given) != tasks or max(given) >= tasks):
            raise UsageError(f"{scope}.given needs {tasks} tasks from 0 to {tasks - 1}, not {list(given)}.")
        starts = [self.plan(task, Context())[-1] for task in range(len(given))]
        if any(given[start] != start for start in starts):
            raise UsageError(f"{scope}.given goes round in a circle. Each chain must end at a task that is its own.")
        self.times = [[[np.inf] for _ in range(tasks)] for _ in range(tasks)]  # each link begins with one failure
        self.longest = 1
        self.episodes_since_surprise = np.full((tasks, tasks), np.inf)
        self.values, self.novelty = np.zeros((2, tasks, tasks))

    def plan(self, task: int, ctx: Context) -> list[int]:
        """From `task` back to the one to start with. No task comes twice."""
        chain = [task]
        while (before := self._before(chain, ctx)) not in chain:
            chain.append(before)
        return chain

    def _before(self, chain: list[int], ctx: Context) -> int:
        task = chain[-1]
        if self.config.given:
            return self.config.given[task]
        options = [task, *(other for other in range(len(self.values)) if other not in chain)]  # a tie means "start"
        values, novelty = self.values[options, task], self.novelty[options, task]
        if ctx.greedy or ctx.rng.random() >= self.config.explore:
            return options[np.argmax(values + _TIE_BREAK * novelty)]
        weights = values + _CURIOSITY * novelty + _FLOOR
        return options[ctx.rng.choice(len(options), p=weights / weights.sum())]

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        """Only a plan's last link is timed, because the earlier ones may have had easy sub-goals."""
        ended = batch["terminated"] | batch["truncated"]
        columns = batch["last_link"], batch["obs"]["task"], batch["episode_steps"], batch["terminated"]
        for before, task, steps, is_success in zip(*(column[ended].tolist() for column in columns), strict=True):
            times = self.times[before][task]
            times.append(steps if is_success else np.inf)
            del times[: -self.config.window]
            self.longest = max(self.longest, steps)
        self.episodes_since_surprise += ended.sum()
        time, env, surprised = surprises(batch).nonzero()
        self.episodes_since_surprise[batch["subtask"][time, env], surprised] = 0

    def train(self) -> Metrics:
        left = [[np.maximum(1 - np.array(times) / self.longest, 0).mean() for times in row] for row in self.times]
        self.values = np.array(left)
        # A link from a task that has never succeeded would keep the task after it from being tried at all.
        self.novelty = recency(self.episodes_since_surprise) * self.values.any(0, keepdims=True).T
        return {f"link_{before}_{task}": value for (before, task), value in np.ndenumerate(self.values)}

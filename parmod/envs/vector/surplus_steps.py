"""Queues the steps of sub-envs that are ahead. Under next-step autoreset, frequent resets leave fewer real steps."""

from typing import Any

import numpy as np

from parmod.utils import nest
from parmod.utils.batcher import Batcher

IS_REAL = "__is_real__"


def unreported_end(env: int) -> tuple:
    """A placeholder among the episodes, for an end flag that finished none, so that flags and episodes pair up."""
    return (env,)


def is_episode(fields: tuple) -> bool:
    return len(fields) > 1


class Surplus:
    """The real steps that wait for the slowest sub-env, and the episodes that end in them."""

    def __init__(self, envs: int) -> None:
        self.batcher, self._episodes = Batcher(envs), list[tuple]()

    def exchange(self, steps: dict[str, Any], episodes: list[tuple], length: int) -> tuple[dict[str, Any], list[tuple]]:
        """Take new steps and episodes. Returns each env's oldest `length` real steps, and the episodes ending there."""
        is_real = steps.pop(IS_REAL)
        if len(is_real) == length and is_real.all() and not self.batcher.counts().any():
            return steps, self._hold_back(episodes)
        envs, times = is_real.T.nonzero()
        self.batcher.add(envs, nest.rows_at(steps, (times, envs)))
        return self.batcher.pop(length), self._hold_back(episodes)

    def _hold_back(self, episodes: list[tuple]) -> list[tuple]:
        """Keep each env's last episodes, as many as end in its waiting steps, and return the others."""
        waiting, known = self.batcher.waiting_ends(), self._episodes + episodes
        due, self._episodes = list[tuple](), []
        for episode in reversed(known):
            (self._episodes if waiting[episode[0]] > 0 else due).append(episode)
            waiting[episode[0]] -= 1
        self._episodes.reverse()
        return due[::-1]

    def cut(self, envs: np.ndarray, episodes: list[tuple]) -> tuple[np.ndarray, list[tuple]]:
        """Truncate the newest waiting step of the envs marked True. Returns those with none, and the episodes due."""
        has_waiting, ends_before = self.batcher.counts() > 0, self.batcher.waiting_ends()
        self.batcher.cut(np.flatnonzero(envs & has_waiting))
        unreported = map(unreported_end, np.flatnonzero(self.batcher.waiting_ends() > ends_before).tolist())
        return envs & ~has_waiting, self._hold_back([*episodes, *unreported])

    def get_state(self) -> dict[str, Any]:
        return {"batcher": self.batcher.get_state(), "episodes": self._episodes}

    def set_state(self, state: dict[str, Any]) -> None:
        self.batcher.set_state(state["batcher"])
        self._episodes = list(state["episodes"])

"""Queues the steps of sub-envs that are ahead. Under next-step autoreset, frequent resets leave fewer real steps."""

from typing import Any

import numpy as np

from parmod.utils import nest

IS_REAL = "__is_real__"


def unreported_end(env: int) -> tuple:
    """A placeholder among the episodes, for an end flag that finished none, so that flags and episodes pair up."""
    return (env,)


def is_episode(fields: tuple) -> bool:
    return len(fields) > 1


class Surplus:
    """`steps` is a batch `[time, envs, ...]` whose real rows come first. `episodes` are those that end in them."""

    def __init__(self, steps: dict[str, Any] | None = None, episodes: Any = ()) -> None:
        self._steps = steps and nest.map_nest(np.array, steps)
        self._episodes: list[tuple] = list(episodes)

    def counts(self, envs: int) -> np.ndarray:
        return self._steps[IS_REAL].sum(0) if self._steps else np.zeros(envs, np.int64)

    def exchange(self, steps: dict[str, Any], episodes: list[tuple], length: int) -> tuple[dict[str, Any], list[tuple]]:
        """Take new steps and episodes. Returns each env's oldest `length` real steps, and the episodes ending there."""
        steps = nest.concatenate([self._steps, steps]) if self._steps else steps
        is_real = steps[IS_REAL]
        times = np.argsort(~is_real, 0, kind="stable")[: is_real.sum(0).max()]
        envs = np.arange(is_real.shape[1])
        batch = nest.map_nest(lambda column: column[times[:length], envs], steps)
        rest = times[length:]
        self._steps = nest.map_nest(lambda column: column[rest, envs], steps) if len(rest) else None
        del batch[IS_REAL]
        return batch, self._hold_back(self._episodes + episodes)

    def _hold_back(self, episodes: list[tuple]) -> list[tuple]:
        """Keep each env's last episodes, as many as end in its waiting steps, and return the others."""
        if not self._steps:
            self._episodes = []
            return episodes
        waiting = ((self._steps["terminated"] | self._steps["truncated"]) & self._steps[IS_REAL]).sum(0)
        due, self._episodes = list[tuple](), []
        for episode in reversed(episodes):
            env = episode[0]
            if waiting[env] > 0:
                self._episodes.append(episode)
            else:
                due.append(episode)
            waiting[env] -= 1
        self._episodes.reverse()
        return due[::-1]

    def cut(self, envs: np.ndarray, episodes: list[tuple]) -> tuple[np.ndarray, list[tuple]]:
        """Truncate the newest waiting step of the envs marked True. Returns those with none, and the episodes due."""
        counts = self.counts(len(envs))
        if self._steps:
            rows = np.flatnonzero(envs & (counts > 0))
            self._steps["truncated"][counts[rows] - 1, rows] = True
            episodes = episodes + [unreported_end(row) for row in rows.tolist()]
        return envs & (counts == 0), self._hold_back(self._episodes + episodes)

    def get_state(self) -> dict[str, Any]:
        return {"steps": self._steps, "episodes": self._episodes}

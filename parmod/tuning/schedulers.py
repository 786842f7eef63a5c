"""Trial schedulers: first in first out, ASHA and PBT. They decide by the trials' records alone."""

import math
from collections import defaultdict

import numpy as np

from parmod.tuning.search_state import SearchState
from parmod.tuning.space import Point, SearchConfig, Space, draw
from parmod.tuning.trials import Criterion, Trial

_QUANTILE, _RESAMPLE_CHANCE, _FACTORS = 0.25, 0.25, (0.8, 1.2)  # those of Jaderberg et al. (2017), and of Ray Tune


class Scheduler:
    """Every trial runs to its end."""

    def __init__(self, state: SearchState) -> None:
        self._state = state

    def next_cohort(self) -> list[Trial]:
        """The trials to run now. It is asked again once all of them have ended or paused."""
        return [trial for trial in self._state.trials if trial.status == "unfinished"]

    def next_rung(self, env_steps: int) -> float:
        """The steps at which a trial is next compared with the others."""
        return math.inf

    def on_rung(self, trial: Trial) -> bool:
        """Record the score of a trial that has reached a rung, and return whether it continues at once."""
        return True


class Asha(Scheduler):
    """Asynchronous successive halving (Li et al., 2020), in the variant that stops trials and promotes none."""

    def __init__(self, state: SearchState, criterion: Criterion, search: SearchConfig, steps: int) -> None:
        super().__init__(state)
        self._criterion, self._reduction = criterion, search.reduction
        self._first = search.grace_steps or max(steps // 8, 1)
        self._scores = defaultdict[str, list[float | None]](list)
        for trial in state.trials:
            for rung, score in trial.rungs.items():
                self._scores[rung].append(score)

    def _rungs_around(self, env_steps: int) -> tuple[int, int]:
        below, above = 0, self._first
        while above <= env_steps:
            below, above = above, math.ceil(above * self._reduction)
        return below, above

    def next_rung(self, env_steps: int) -> float:
        return self._rungs_around(env_steps)[1]

    def on_rung(self, trial: Trial) -> bool:
        rung, merit = str(self._rungs_around(trial.env_steps)[0]), self._criterion.merit
        earlier = [merit(score) for score in self._scores[rung] if score is not None]
        if earlier and merit(trial.score) < np.quantile(earlier, 1 - 1 / self._reduction):
            trial.status = "pruned"
        trial.rungs[rung] = trial.score
        self._scores[rung].append(trial.score)
        return trial.status == "unfinished"


class Pbt(Scheduler):
    """Population-based training (Jaderberg et al., 2017), synchronous, so that timing changes no result."""

    def __init__(
        self, state: SearchState, criterion: Criterion, search: SearchConfig, steps: int, space: Space, seed: int
    ) -> None:
        super().__init__(state)
        self._criterion, self._space, self._seed = criterion, space, seed
        self._interval = search.perturb_every or max(steps // 5, 1)

    def _rung_of(self, trial: Trial) -> int:
        return trial.env_steps // self._interval * self._interval

    def next_rung(self, env_steps: int) -> float:
        return (env_steps // self._interval + 1) * self._interval

    def on_rung(self, trial: Trial) -> bool:
        trial.rungs[str(self._rung_of(trial))] = trial.score
        return False

    def next_cohort(self) -> list[Trial]:
        unfinished = super().next_cohort()
        rung = min(map(self._rung_of, unfinished), default=0)
        self._exploit(rung)
        return [trial for trial in unfinished if self._rung_of(trial) == rung]

    def _exploit(self, rung: int) -> None:
        """Give the bottom quantile the checkpoints and mutated settings of the top. It is idempotent."""
        ranked = [trial for trial in self._state.trials if str(rung) in trial.rungs]
        ranked.sort(key=lambda trial: self._criterion.merit(trial.rungs[str(rung)]))
        count = min(math.ceil(len(ranked) * _QUANTILE), len(ranked) // 2)
        for trial in ranked[:count]:
            rng = np.random.default_rng([self._seed, trial.index, rung])
            donor = ranked[-1 - rng.integers(count)]
            are_waiting = all(peer.status == "unfinished" and self._rung_of(peer) == rung for peer in (trial, donor))
            if are_waiting and trial.exploited_at < rung:
                self._state.storage.copy_job(str(donor.saved_at), trial.place_of(trial.next_checkpoint))
                trial.checkpoint, trial.exploited_at = trial.next_checkpoint, rung
                trial.env_steps, trial.score = donor.env_steps, donor.score
                trial.point = mutated(self._space, donor.point, rng)
                self._state.save(trial)


def mutated(space: Space, point: Point, rng: np.random.Generator) -> Point:
    """PBT's explore step: each value is resampled, moves to a neighbour in its list, or is scaled."""
    result = {}
    for key, dimension in space.items():
        if rng.random() < _RESAMPLE_CHANCE:
            result[key] = draw(dimension, rng)
        elif isinstance(dimension, list):
            result[key] = int(np.clip(point[key] + rng.choice([-1, 1]), 0, len(dimension) - 1))
        else:
            value = point[key] * rng.choice(_FACTORS)
            result[key] = dimension.clip(round(value) if dimension.whole else value)
    return result

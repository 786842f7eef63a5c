"""A trial as plain data, and the score that trials are ranked by."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from parmod.runtime.config.constraints import confirmed
from parmod.runtime.config.job_config import KEEPS_LIMITS, JobConfig
from parmod.runtime.trained.layouts import TRIALS
from parmod.tuning.space import Point


@dataclass
class Trial:
    """A trial.json. All of it is as of `checkpoint`, which was complete before this was written."""

    name: str
    point: Point
    seed: int
    status: Literal["unfinished", "finished", "pruned", "failed"] = "unfinished"
    checkpoint: int | None = None
    env_steps: int = 0
    score: float | None = None
    rungs: dict[str, float | None] = field(default_factory=dict)  # its score at each rung so far, by env steps
    exploited_at: int = 0  # the last rung at which it took a donor's checkpoint
    error: str = ""

    @property
    def index(self) -> int:
        return int(self.name.rpartition("_")[2])

    @property
    def next_checkpoint(self) -> int:
        return 0 if self.checkpoint is None else self.checkpoint + 1

    @property
    def saved_at(self) -> str | None:
        return None if self.checkpoint is None else self.place_of(self.checkpoint)

    def place_of(self, checkpoint: int) -> str:
        return f"{TRIALS}/{self.name}/checkpoint_{checkpoint:06d}"


@dataclass(frozen=True)
class Criterion:
    metric: str
    mode: str

    @classmethod
    def of(cls, config: JobConfig) -> "Criterion":
        """The job's `best_by`, with the training return for the evaluation's if the job never evaluates."""
        if config.best_by.endswith("eval_return") and not (config.eval_every or config.dataset or config.constraints):
            return cls(config.best_by.removesuffix("eval_return") + "episode_return", config.best_mode)
        return cls(config.best_by, config.best_mode)

    @property
    def needs_evaluation(self) -> bool:
        return not self.metric.endswith("episode_return")

    def merit(self, score: float | None) -> float:
        """The score as a number to maximise. A missing score is the worst."""
        return -math.inf if score is None else score if self.mode == "max" else -score

    def last_evaluation(self, lines: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """The last line of metrics that is an evaluation, even if it lacks the metric, as after a NaN."""
        return next((line for line in reversed(lines) if line.keys() & {self.metric, "eval_length"}), {})

    def score(self, lines: Sequence[Mapping[str, Any]]) -> float | None:
        """That of the last evaluation, or with constraints of the last that confirmed them."""
        has_constraints = KEEPS_LIMITS in self.last_evaluation(lines)
        return as_score(self.last_evaluation(confirmed(lines) if has_constraints else lines).get(self.metric))


def as_score(value: Any) -> float | None:
    return float(value) if isinstance(value, (int, float)) and math.isfinite(value) else None

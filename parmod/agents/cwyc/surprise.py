"""A forward model that flags the steps in which a task's thing moved other than it expected."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.forward_model import ForwardModel
from parmod.graphs.fast import fast
from parmod.modules.base import Batch, RoundInfo
from parmod.utils import limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec

_RECENCY_DECAY, _RECENCY_EPISODES = 0.99, 100
_LEAST_DEVIATION, _STATISTICS_RATE = 0.01, 0.2


def recency(episodes_since: np.ndarray) -> np.ndarray:
    """1 just after a surprise, and 0 once it is long past."""
    return np.where(episodes_since < _RECENCY_EPISODES, _RECENCY_DECAY**episodes_since, 0.0)


def surprises(batch: Batch) -> np.ndarray:
    if "surprised" not in batch:
        raise UsageError("The job needs the module pm.module(Surprise, spec=model_spec, view=model_view) too.")
    return batch["surprised"]


class Surprise(ForwardModel):
    """A forward model that flags unusually large errors.

    Adds `position_error`, and `surprised`, booleans `[time, envs, tasks]`.
    """

    @dataclass(frozen=True)
    class Config(ForwardModel.Config):
        hidden: tuple[int, ...] = setting((64, 64), "layer sizes", low=1, high=limits.WIDTH)
        random_features: bool = setting(True, "one network predicts the positions as they are")
        updates_per_round: int = setting(100, "gradient steps in a round", low=1, high=limits.UPDATES)
        deviations: float = setting(5.0, "standard deviations above the mean error at which it surprises", above=0)
        warmup_steps: int = setting(10_000, "env steps in which nothing counts as surprising", low=0)

    ignored_settings = ("random_features", "ensemble")

    def __init__(self, scope: str, spec: Spec, config: Any = None) -> None:
        super().__init__(scope, spec, config)
        if not (isinstance(spec.obs, dict) and next(iter(spec.obs)) == "positions"):
            raise UsageError(f"{scope} needs pm.module(Surprise, spec=model_spec, view=model_view).")
        if self.config.bonus:
            raise UsageError(f"{scope}.bonus would reach no policy, since the coordinator pays those.")
        positions = spec.obs["positions"].shape
        self.mean_error, self.mean_square = np.zeros(positions), np.zeros(positions)
        self.threshold = np.full(positions, np.inf)

    @fast
    def errors(self, obs: Nest, action: Nest, next_obs: Nest) -> tf.Tensor:
        return tf.abs(self._misprediction(obs, action, next_obs))

    @fast
    def surprise(self, obs: Nest, action: Nest, next_obs: Nest) -> tf.Tensor:
        """The loss. Unlike a squared error, it lets rare jumps stay unexplained, and keeps the rest sharp."""
        return tf.reduce_sum(tf.abs(self._misprediction(obs, action, next_obs)), -1)

    def annotate(self, batch: Batch) -> Batch:
        errors = self.errors(*self._rows_of(batch).values())[:, : self.threshold.size]
        errors = errors.reshape(*batch["reward"].shape, *self.threshold.shape)
        return {"position_error": errors, "surprised": (errors >= self.threshold).any(-1)}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        super().store_transitions(batch, info)
        errors = batch["position_error"].astype(np.float64)
        self.mean_error += _STATISTICS_RATE * (errors.mean((0, 1)) - self.mean_error)
        self.mean_square += _STATISTICS_RATE * (np.square(errors).mean((0, 1)) - self.mean_square)
        deviation = np.sqrt(np.maximum(self.mean_square - self.mean_error**2, _LEAST_DEVIATION**2))
        if info.env_steps >= self.config.warmup_steps:
            self.threshold = self.mean_error + self.config.deviations * deviation

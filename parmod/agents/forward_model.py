"""Learns the env's dynamics, and reports how much each transition surprises it (Stadie et al., 2015)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.buffers import ReplayBuffer
from parmod.buffers.replay import require_room_for_samples
from parmod.graphs.adam import Adam
from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.base import Batch, Metrics, ParallelModule, RoundInfo
from parmod.modules.networks import MLP, Encoder, encoder, learnable, model_kwargs_setting
from parmod.modules.training import encode
from parmod.utils import limits
from parmod.utils.nest import Nest, map_nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Spec
from parmod.utils.update_rate import per_step_setting, updates_due

_TRANSITION = ("obs", "action", "next_obs")


class ForwardModel(ParallelModule):
    """A dynamics model whose prediction error can serve as a curiosity bonus.

    It adds the column `surprise`: the squared error of the predicted change in the observation's features.
    The encoder is never trained, or it could lower the error by making all features alike.
    """

    @dataclass(frozen=True)
    class Config:
        lr: float = setting(1e-3, "Adam's learning rate", above=0)
        hidden: tuple[int, ...] = setting((128, 128), "layer sizes", low=1, high=limits.WIDTH)
        model: str = setting("auto", "registered encoder for the observations")
        model_kwargs: dict[str, Any] = model_kwargs_setting()
        batch_size: int = setting(128, "transitions in a minibatch", low=1, high=limits.BATCH)
        updates_per_round: int = setting(16, "gradient steps in a round", low=1, high=limits.UPDATES)
        updates_per_step: float | None = per_step_setting()
        buffer_size: int = setting(50_000, "steps that the buffer holds", low=1)
        bonus: float = setting(0.0, "weight of the surprise in the reward that all modules see", low=0)

    transient = ("_updates_due",)  # set by store_transitions, and used up by train

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        self.encoder, features = encoder(spec, self.config.model, self.config.model_kwargs)
        self.action_encoder = Encoder(spec.action)
        no_action = map_nest(lambda space: np.zeros((1, *space.shape), space.dtype), spec.action)
        self.net = MLP(features + self.action_encoder(no_action).shape[1], self.config.hidden, features)
        self.optimizer = Adam(learnable(self.net))
        self._buffer = ReplayBuffer(self.config.buffer_size, seed=self.rng.integers(2**63), example_obs=spec.zero_obs())
        self._updates_due = self.config.updates_per_round
        require_room_for_samples(self._updates_due * self.config.batch_size, spec.zero_obs())

    @fast
    def surprise(self, obs: Nest, action: Nest, next_obs: Nest) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self._misprediction(obs, action, next_obs)), -1)

    def _misprediction(self, obs: Nest, action: Nest, next_obs: Nest) -> tf.Tensor:
        features = encode(self.encoder, obs)
        change = self.net(tf.concat([features, self.action_encoder(action)], -1))
        return features + change - encode(self.encoder, next_obs)

    def _rows_of(self, batch: Batch) -> list[Nest]:
        return map_nest(lambda column: column.reshape(-1, *column.shape[2:]), [batch[name] for name in _TRANSITION])

    def annotate(self, batch: Batch) -> Batch:
        surprise = self.surprise(*self._rows_of(batch)).reshape(batch["reward"].shape)
        return {"surprise": surprise, "reward": batch["reward"] + self.config.bonus * surprise}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        self._buffer.add({name: batch[name] for name in (*_TRANSITION, "reward", "terminated", "truncated")})
        self._updates_due = updates_due(self.config, info.env_steps, batch["reward"].size)

    def train(self) -> Metrics:
        if not self._updates_due:
            return {}
        sample = self._buffer.sample(self.config.batch_size, self._updates_due)
        return {"loss": self._step([sample[name] for name in _TRANSITION], self.config.lr).mean()}

    @compiled(loop=True)
    def _step(self, transitions: list[Nest], lr: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.surprise(*transitions))
        self.optimizer.minimize(tape, loss, lr)
        return loss

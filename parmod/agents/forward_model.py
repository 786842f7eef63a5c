"""Learns the env's dynamics, for other modules to plan with, and as a source of curiosity (Stadie et al., 2015)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.agents.common.dynamics_ensemble import DynamicsEnsemble
from parmod.buffers import ReplayBuffer
from parmod.buffers.replay import require_room_for_samples
from parmod.graphs.adam import Adam
from parmod.graphs.compiled import compiled
from parmod.graphs.fast import fast
from parmod.modules.base import Batch, Metrics, ParallelModule, RoundInfo
from parmod.modules.networks import MLP, Encoder, encoder, learnable, model_kwargs_setting
from parmod.modules.normalizer import Normalizer
from parmod.modules.training import TrainingPass, encode
from parmod.utils import findings, limits
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest, leaves, map_nest, named_leaves
from parmod.utils.settings import setting
from parmod.utils.spaces import Space, Spec
from parmod.utils.update_rate import per_step_setting, updates_due

_TRANSITION = ("obs", "action", "next_obs")
_STEP = (*_TRANSITION, "reward", "terminated")


class ForwardModel(ParallelModule):
    """An ensemble that predicts the next observation, the reward and the termination.

    It adds the column `surprise`, the squared error of the predicted observation, which can serve as a curiosity bonus.
    Its methods take batches as modules see them, in NumPy or inside `pm.compiled`.
    """

    @dataclass(frozen=True)
    class Config:
        lr: float = setting(1e-3, "Adam's learning rate", above=0)
        hidden: tuple[int, ...] = setting((128, 128), "layer sizes", low=1, high=limits.WIDTH)
        ensemble: int = setting(5, "networks that each make their own prediction", low=1, high=limits.WIDTH)
        model: str = setting("auto", "registered encoder for the observations")
        model_kwargs: dict[str, Any] = model_kwargs_setting()
        random_features: bool = setting(
            False, "for curiosity alone: one network predicts the features of the encoder, which stays untrained"
        )
        batch_size: int = setting(128, "transitions in a minibatch", low=1, high=limits.BATCH)
        updates_per_round: int = setting(16, "gradient steps in a round", low=1, high=limits.UPDATES)
        updates_per_step: float | None = per_step_setting()
        buffer_size: int = setting(50_000, "steps that the buffer holds", low=1)
        bonus: float = setting(0.0, "weight of the surprise in the reward that all modules see", low=0)

    transient = ("_updates_due",)  # set by store_transitions, and used up by train

    def __init__(self, scope: str, spec: Spec, config: Config | None = None) -> None:
        super().__init__(scope, spec, config)
        config = self.config
        self.normalizer = Normalizer(spec.obs, not config.random_features)
        self.action_normalizer = Normalizer(spec.action, not config.random_features)
        self.encoder, features = encoder(spec, config.model, config.model_kwargs, self.normalizer)
        self.action_encoder = Encoder(self.action_normalizer.output_spaces())
        no_action = map_nest(lambda space: np.zeros((1, *space.shape), space.dtype), spec.action)
        inputs = features + self.action_encoder(no_action).shape[1]
        self.net: Any
        if config.random_features:  # a trained encoder could lower this error by making all features alike
            if config.ensemble != ForwardModel.Config.ensemble:
                findings.refuse_if_given("ensemble", "With random_features there is one network. Leave ensemble out.")
            self.net = MLP(inputs, config.hidden, features)
            self.optimizer = Adam(learnable(self.net))
        else:
            self.net = DynamicsEnsemble(spec.obs, inputs, config.hidden, config.ensemble)
            self.optimizer = Adam(learnable(self.encoder, self.net))
        self._buffer = ReplayBuffer(config.buffer_size, seed=self.rng.integers(2**63), example_obs=spec.zero_obs())
        self._updates_due = config.updates_per_round
        require_room_for_samples(self._updates_due * config.batch_size, spec.zero_obs())

    def predict(self, obs: Nest, action: Nest) -> dict[str, Any]:
        """The members' mean `next_obs` and `reward`, the probability of `termination`, and their `disagreement`.

        A choice in `next_obs` is the likeliest. With images there is no `next_obs`.
        """
        return self._predict(*self._checked_inputs(obs, action))

    def sample(self, obs: Nest, action: Nest, seed: Any) -> dict[str, Any]:
        """A `next_obs`, `reward` and `terminated` for each row, from a random member. `seed` is two whole numbers."""
        obs, action = self._checked_inputs(obs, action)
        if self.net.has_images:
            raise UsageError(f"{self._scope} predicts features of images and no pixels, so it cannot sample next_obs.")
        seed = np.asarray(seed) if tf.executing_eagerly() else tf.convert_to_tensor(seed)
        if seed.shape != (2,) or not tf.as_dtype(seed.dtype).is_integer:
            raise UsageError(f"seed must be two whole numbers, as from rng.integers(2**31, size=2), not {seed!r}.")
        return self._sample(obs, action, seed)

    @fast
    def _predict(self, obs: Nest, action: Nest) -> dict[str, Any]:
        return self.net.predict(self._features(obs, action), obs)

    @fast(onnx=False)
    def _sample(self, obs: Nest, action: Nest, seed: tf.Tensor) -> dict[str, Any]:
        return self.net.sample(self._features(obs, action), obs, tf.ensure_shape(tf.cast(seed, tf.int64), [2]))

    @fast
    def surprise(self, obs: Nest, action: Nest, next_obs: Nest) -> tf.Tensor:
        """The squared error of the predicted observation, in which choices count as one-hot vectors."""
        if self.config.random_features:
            return tf.reduce_sum(tf.square(self._misprediction(obs, action, next_obs)), -1)
        return self.net.surprise(self._features(obs, action), obs, next_obs)

    def _checked_inputs(self, obs: Nest, action: Nest) -> tuple[Nest, Nest]:
        if self.config.random_features:
            raise UsageError(f"With random_features, {self._scope} gives only the surprise, and predicts no steps.")
        inputs = _as_batch("obs", self.spec.obs, obs), _as_batch("action", self.spec.action, action)
        if len(rows := {part.shape[0] for part in leaves(inputs)} - {None}) > 1:
            raise UsageError(f"obs and action must have as many rows, not {min(rows)} and {max(rows)}.")
        return inputs

    def _features(self, obs: Nest, action: Nest) -> tf.Tensor:
        obs_features = encode(self.encoder, self.normalizer(obs))
        return tf.concat([obs_features, self.action_encoder(self.action_normalizer(action))], -1)

    def _misprediction(self, obs: Nest, action: Nest, next_obs: Nest) -> tf.Tensor:
        """Of the random features."""
        features = encode(self.encoder, obs)
        change = self.net(tf.concat([features, self.action_encoder(action)], -1))
        return features + change - encode(self.encoder, next_obs)

    def _rows_of(self, batch: Batch, names: tuple[str, ...] = _TRANSITION) -> Batch:
        return map_nest(lambda column: column.reshape(-1, *column.shape[2:]), {name: batch[name] for name in names})

    def annotate(self, batch: Batch) -> Batch:
        surprise = self.surprise(*self._rows_of(batch).values()).reshape(batch["reward"].shape)
        return {"surprise": surprise, "reward": batch["reward"] + self.config.bonus * surprise}

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        self._buffer.add({name: batch[name] for name in (*_STEP, "truncated")})
        self._updates_due = updates_due(self.config, info.env_steps, batch["reward"].size)
        if not self.config.random_features:
            self.normalizer.update(batch["obs"])
            self.action_normalizer.update(batch["action"])
            self.net.measure(self._targets(self._rows_of(batch, _STEP)))

    @fast
    def _targets(self, steps: Batch) -> list[tf.Tensor]:
        return self.net.targets(steps)

    def train(self) -> Metrics:
        if not self._updates_due:
            return {}
        sample = self._buffer.sample(self.config.batch_size, self._updates_due)
        losses = self._step({name: sample[name] for name in _STEP}, self.config.lr)
        return {name: values.mean() for name, values in losses.items()}

    @compiled(loop=True)
    def _step(self, steps: Batch, lr: tf.Tensor) -> dict[str, tf.Tensor]:
        trained = () if self.config.random_features else (self.encoder,)
        with tf.GradientTape() as tape, TrainingPass(*trained) as training:
            losses = self._losses(steps)
            total = training.regularised(tf.add_n(list(losses.values())))
        self.optimizer.minimize(tape, total, lr)
        return losses

    def _losses(self, steps: Batch) -> dict[str, tf.Tensor]:
        if self.config.random_features:
            return {"loss": tf.reduce_mean(self.surprise(*(steps[name] for name in _TRANSITION)))}
        return self.net.losses(self._features(steps["obs"], steps["action"]), steps)


def _as_batch(name: str, spaces: Nest, values: Nest) -> Nest:
    paths = {id(space): path for path, space in named_leaves(spaces, name)}

    def checked(space: Space, given: Any) -> Any:
        part, path = given if tf.is_symbolic_tensor(given) else np.asarray(given), paths[id(space)]
        if not len(part.shape) or tuple(part.shape[1:]) != space.shape:
            shape = ", ".join(["rows", *map(str, space.shape)])
            raise UsageError(f"{path} must be a batch, shaped [{shape}], not {list(part.shape)}.")
        if not isinstance(part, np.ndarray):
            return part
        if space.kind != "box" and (is_wrong := (part < 0) | (part > space.high) | (part % 1 != 0)).any():
            raise UsageError(f"{path} holds {part[is_wrong][0]}, but choices count from 0 to {space.high} here.")
        return part.astype(space.dtype, copy=False)

    return map_nest(checked, spaces, values)

"""A probabilistic ensemble that predicts an env's next observation, reward and termination (Chua et al., 2018).

The members' weights are stacked, so everything here has a leading axis of members.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.base import Batch
from parmod.modules.networks import Encoder, flat_features
from parmod.modules.normalizer import RunningMoments
from parmod.system.ram import require_memory
from parmod.utils.nest import Nest, leaves, pack_as
from parmod.utils.spaces import Space, leaves_like

_LEAST_LOG_STD = -10.0  # in standard units
_CEILING_WEIGHT = 0.01  # of the loss that lowers the learned ceiling to what the data needs


class StackedDense(tf.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        what = f"Training {members:,} layers of {inputs:,} by {outputs:,} weights"
        require_memory(16 * members * inputs * outputs, what, "Lower ensemble or hidden.")
        kernel = np.random.uniform(-1, 1, (members, inputs, outputs)) * (3 / inputs) ** 0.5
        self.kernel, self.bias = tf.Variable(np.float32(kernel)), tf.Variable(tf.zeros((members, 1, outputs)))

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        return tf.matmul(features, self.kernel) + self.bias


class GaussianHead(tf.Module):
    """Predicts `[batch, size]` numbers, which it learns in units of their running deviation."""

    def __init__(self, members: int, inputs: int, size: int) -> None:
        super().__init__()
        self.centre, self.spread = StackedDense(members, inputs, size), StackedDense(members, inputs, size)
        self.spread.kernel.assign(0 * self.spread.kernel)
        self.ceiling = tf.Variable(tf.zeros((members, 1, size)))
        self.moments = RunningMoments((size,))

    def _log_std(self, hidden: tf.Tensor) -> tf.Tensor:
        """Without a ceiling, the deviation grows without bound away from the data."""
        capped = self.ceiling - tf.nn.softplus(self.ceiling - self.spread(tf.stop_gradient(hidden)))
        return _LEAST_LOG_STD + tf.nn.softplus(capped - _LEAST_LOG_STD)

    def _in_own_units(self, standard: tf.Tensor) -> tf.Tensor:
        return self.moments.mean + tf.sqrt(self.moments.variance) * standard

    def loss(self, hidden: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """The squared error trains the mean, and the likelihood only the deviation (Stirn et al., 2023)."""
        standard = tf.math.divide_no_nan(target - self.moments.mean, tf.sqrt(self.moments.variance))
        squared_error, log_std = tf.square(self.centre(hidden) - standard), self._log_std(hidden)
        likelihood_loss = (
            tf.stop_gradient(squared_error) * tf.exp(-2 * log_std) / 2 + log_std + _CEILING_WEIGHT * self.ceiling
        )
        return tf.reduce_sum(squared_error + likelihood_loss - tf.stop_gradient(likelihood_loss), -1)

    def mean(self, hidden: tf.Tensor) -> tf.Tensor:
        return self._in_own_units(self.centre(hidden))

    def sample(self, hidden: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        centre = self.centre(hidden)
        noise = tf.random.stateless_normal(tf.shape(centre)[1:], seed)
        return self._in_own_units(centre + tf.exp(self._log_std(hidden)) * noise)


class CategoricalHead(tf.Module):
    """Predicts `[batch, positions]` choices, of which each position has its number in `sizes`."""

    transient = ("padding",)

    def __init__(self, members: int, inputs: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.padding = np.where(np.arange(max(sizes)) < np.array(sizes)[:, None], 0, -1e9).astype(np.float32)
        self.padding.flags.writeable = False  # or each call would look for changes in it
        self.scores = StackedDense(members, inputs, self.padding.size)

    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self.scores(hidden), (self.scores.kernel.shape[0], -1, *self.padding.shape)) + self.padding

    def one_hot(self, choices: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(tf.reshape(tf.cast(choices, tf.int32), (-1, len(self.padding))), self.padding.shape[1])

    def loss(self, hidden: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(self.one_hot(target) * tf.nn.log_softmax(self._logits(hidden)), (-2, -1))

    def mean(self, hidden: tf.Tensor) -> tf.Tensor:
        """The probabilities, as `[members, batch, positions, choices]`."""
        return tf.nn.softmax(self._logits(hidden))

    def sample(self, hidden: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        logits = self._logits(hidden)
        uniform = tf.random.stateless_uniform(tf.shape(logits)[1:], seed, minval=1e-20)
        return tf.argmax(logits - tf.math.log(-tf.math.log(uniform)), -1, tf.int32)


class _BoxPart(GaussianHead):
    """One array of the observation. It is predicted by its change."""

    transient = ("space",)

    def __init__(self, members: int, inputs: int, space: Space, size: int | None = None) -> None:
        super().__init__(members, inputs, size or space.size)
        self.space = space

    def _flat(self, obs: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(obs, tf.float32), (-1, self.space.size))

    def target(self, obs: tf.Tensor, next_obs: tf.Tensor) -> tf.Tensor:
        return self._flat(next_obs) - self._flat(obs)

    def squared_error(self, mean: tf.Tensor, obs: tf.Tensor, next_obs: tf.Tensor) -> tf.Tensor:
        predicted = tf.reshape(self._flat(obs) + mean, (-1, *self.space.shape))
        return tf.reduce_sum(tf.square(flat_features(self.space, predicted) - flat_features(self.space, next_obs)), -1)

    def from_mean(self, mean: tf.Tensor, obs: tf.Tensor) -> tf.Tensor:
        return self.from_sample(mean, obs)

    def from_sample(self, change: tf.Tensor, obs: tf.Tensor) -> tf.Tensor:
        space, next_obs = self.space, tf.reshape(self._flat(obs) + change, (-1, *self.space.shape))
        if space.source.dtype.kind == "f":
            return next_obs
        return tf.cast(tf.clip_by_value(tf.round(next_obs), np.float32(space.low), np.float32(space.high)), space.dtype)


class _ImagePart(_BoxPart):
    """Random features stand for the pixels. Trained ones could lower the error by all becoming alike."""

    def __init__(self, members: int, inputs: int, space: Space) -> None:
        random_features = Encoder(space)
        super().__init__(members, inputs, space, random_features(np.zeros((1, *space.shape), space.dtype)).shape[1])
        self.random_features = random_features

    def _flat(self, obs: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(self.random_features(obs))

    def squared_error(self, mean: tf.Tensor, obs: tf.Tensor, next_obs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(mean - self.target(obs, next_obs)), -1)


class _ChoicePart(CategoricalHead):
    transient = ("space",)

    def __init__(self, members: int, inputs: int, space: Space) -> None:
        super().__init__(members, inputs, np.ravel(space.sizes).tolist())
        self.space = space

    def target(self, obs: tf.Tensor, next_obs: tf.Tensor) -> tf.Tensor:
        return next_obs

    def squared_error(self, mean: tf.Tensor, obs: tf.Tensor, next_obs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(mean - self.one_hot(next_obs)), (-2, -1))

    def from_mean(self, mean: tf.Tensor, obs: tf.Tensor) -> tf.Tensor:
        return self.from_sample(tf.argmax(mean, -1, tf.int32), obs)

    def from_sample(self, choices: tf.Tensor, obs: tf.Tensor) -> tf.Tensor:
        return tf.reshape(choices, (-1, *self.space.shape))


def _part_for(space: Space) -> Any:
    return _ImagePart if space.is_image else _BoxPart if space.kind == "box" else _ChoicePart


class DynamicsEnsemble(tf.Module):
    """`features` are those of an observation and an action. The members differ by their initial weights."""

    transient = ("spaces", "members")

    def __init__(self, spaces: Nest, inputs: int, hidden: Sequence[int], members: int) -> None:
        super().__init__()
        object.__setattr__(self, "spaces", spaces)  # past tf.Module, which would wrap its dicts and tuples
        self.members, sizes = members, [inputs, *hidden]
        self.layers = [StackedDense(members, *pair) for pair in zip(sizes, hidden, strict=False)]
        self.parts = [_part_for(space)(members, sizes[-1], space) for space in leaves(spaces)]
        self.reward, self.termination = GaussianHead(members, sizes[-1], 1), CategoricalHead(members, sizes[-1], [2])

    @property
    def has_images(self) -> bool:
        return any(space.is_image for space in leaves(self.spaces))

    def _hidden(self, features: tf.Tensor) -> tf.Tensor:
        hidden = tf.stack([features] * self.members)
        for layer in self.layers:
            hidden = layer(hidden)
            hidden *= tf.sigmoid(hidden)  # SiLU
        return hidden

    def _with_parts(self, *observations: Nest) -> list[tuple]:
        return list(zip(self.parts, *(leaves_like(self.spaces, obs) for obs in observations), strict=True))

    def targets(self, steps: Batch) -> list[tf.Tensor]:
        """What the observation's parts, the reward and the termination are to predict."""
        parts = [part.target(*pair) for part, *pair in self._with_parts(steps["obs"], steps["next_obs"])]
        return [*parts, tf.cast(steps["reward"], tf.float32)[:, None], steps["terminated"]]

    def _heads(self) -> list[Any]:
        return [*self.parts, self.reward, self.termination]

    def measure(self, targets: list[np.ndarray]) -> None:
        for head, target in zip(self._heads(), targets, strict=True):
            if isinstance(head, GaussianHead):
                head.moments.update(target)

    def losses(self, features: tf.Tensor, steps: Batch) -> dict[str, tf.Tensor]:
        hidden, pairs = self._hidden(features), zip(self._heads(), self.targets(steps), strict=True)
        *of_parts, reward, termination = (tf.reduce_mean(head.loss(hidden, target)) for head, target in pairs)
        return {"loss": tf.add_n(of_parts), "reward_loss": reward, "termination_loss": termination}

    def surprise(self, features: tf.Tensor, obs: Nest, next_obs: Nest) -> tf.Tensor:
        hidden, parts = self._hidden(features), self._with_parts(obs, next_obs)
        return tf.add_n([part.squared_error(tf.reduce_mean(part.mean(hidden), 0), *pair) for part, *pair in parts])

    def predict(self, features: tf.Tensor, obs: Nest) -> dict[str, Any]:
        hidden = self._hidden(features)
        of_members = [head.mean(hidden) for head in self._heads()]
        *of_parts, reward, termination = (tf.reduce_mean(means, 0) for means in of_members)
        variances = [tf.math.reduce_variance(means, 0) for means in of_members[: len(self.parts)]]
        disagreement = tf.add_n([tf.reduce_sum(part, list(range(1, part.shape.rank))) for part in variances])
        prediction = {"reward": reward[:, 0], "termination": termination[:, 0, 1], "disagreement": disagreement}
        if self.has_images:
            return prediction
        parts = [part.from_mean(mean, old) for (part, old), mean in zip(self._with_parts(obs), of_parts, strict=True)]
        return prediction | {"next_obs": pack_as(self.spaces, parts)}

    def sample(self, features: tf.Tensor, obs: Nest, seed: tf.Tensor) -> dict[str, Any]:
        """Each row is drawn from a random member."""
        hidden, heads = self._hidden(features), self._heads()
        *seeds, member_seed = tf.unstack(tf.random.split(seed, len(heads) + 1))
        member = tf.random.stateless_uniform(tf.shape(features)[:1], member_seed, 0, self.members, tf.int32)
        by_row = (tf.transpose(head.sample(hidden, own), (1, 0, 2)) for head, own in zip(heads, seeds, strict=True))
        *of_parts, reward, terminated = (tf.gather(drawn, member, batch_dims=1) for drawn in by_row)
        parts = [part.from_sample(new, old) for (part, old), new in zip(self._with_parts(obs), of_parts, strict=True)]
        return {"next_obs": pack_as(self.spaces, parts), "reward": reward[:, 0], "terminated": terminated[:, 0] > 0}

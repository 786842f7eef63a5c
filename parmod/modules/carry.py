"""A built-in agent's carry: one vector with the previous action, and then each memory's state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.modules.cells import state_size
from parmod.modules.distributions import centre_and_radius
from parmod.modules.memory import Memory, Sequences, Step, with_past
from parmod.utils.nest import Nest, leaves
from parmod.utils.spaces import Space, leaves_like


class CarryLayout:
    """The action lies there as it was taken, behind a 1 that tells it from the zeros of an episode's start."""

    def __init__(self, kind: str, size: int, actions: Nest, *, has_action: bool, has_reward: bool) -> None:
        self.kind, self.size, self.has_reward = kind, size, has_reward
        self._actions, self._spaces = actions, leaves(actions) if has_action else []
        self.action_width = sum(space.size for space in self._spaces) + has_action
        self._inputs = has_reward + sum(own.size if own.kind == "box" else int(own.sizes.sum()) for own in self._spaces)

    def width(self, memories: int) -> int:
        return self.action_width + memories * state_size(self.kind, self.size)

    def new_memory(self, features: int, position: int) -> Memory:
        return Memory(self.kind, features + self._inputs, self.size, self.width(position))

    def write_action(self, carry: np.ndarray, action: Nest) -> None:
        start = 1
        for space, own in zip(self._spaces, leaves_like(self._actions, action), strict=False):
            carry[:, 0], carry[:, start : start + space.size] = 1, np.reshape(own, (-1, space.size))
            start += space.size

    def action_part(self, action: Nest) -> list[tf.Tensor]:
        """What `write_action` writes, in pieces."""
        pairs = zip(self._spaces, leaves_like(self._actions, action), strict=False)
        parts = [tf.cast(tf.reshape(own, (-1, space.size)), tf.float32) for space, own in pairs]
        return [tf.ones_like(parts[0][:, :1]), *parts] if parts else []

    def step_from(self, carry: tf.Tensor, reward: Any) -> Step:
        return Step(self._previous(carry, reward), lambda memory, _: memory.state_in(carry))

    def step_after(self, step: Step, action: Nest, reward: Any) -> Step:
        return Step(self._following(action, reward), lambda memory, _: step.reached[memory.offset])

    def in_sequences(self, obs: Nest, next_obs: Nest, run: Mapping[str, Any], burn_in: int) -> tuple[Nest, Nest]:
        """`run` is what `Sequences` takes, with each step's `action_part` and `previous_reward`, and for each row
        the `last_action` and `last_reward` that led to its `next_obs`.
        """
        action_part = tf.reshape(run["action_part"], (-1, self.action_width)) if self._spaces else None
        reward = tf.reshape(run["previous_reward"], [-1]) if self.has_reward else None
        sequences = Sequences(obs, self._previous(action_part, reward), run, burn_in)
        after = Step(self._following(run["last_action"], run.get("last_reward")), sequences.states_after_last)
        return with_past(obs, sequences), None if next_obs is None else with_past(next_obs, after)

    def _following(self, action: Nest, reward: Any) -> list[tf.Tensor]:
        return self._previous(tf.concat(self.action_part(action), -1) if self._spaces else None, reward)

    def _previous(self, carry: Any, reward: Any) -> list[tf.Tensor]:
        inputs, start = [], 1
        for space in self._spaces:
            inputs.append(carry[:, :1] * _as_input(space, carry[:, start : start + space.size]))
            start += space.size
        if self.has_reward:  # squashed, because it may be of any size
            inputs.append((tf.sign(reward) * tf.math.log(1 + tf.abs(reward)))[:, None])
        return inputs


def _as_input(space: Space, action: tf.Tensor) -> tf.Tensor:
    """A box as the env got it, from -1 to 1, and choices one-hot."""
    if space.kind == "box":
        centre, radius = centre_and_radius(space)
        return (tf.minimum(tf.maximum(action, space.low.ravel()), space.high.ravel()) - centre) / radius
    sizes = np.ravel(space.sizes)
    choices = np.concatenate([np.arange(size, dtype=np.float32) for size in sizes])
    repeated = action if len(sizes) == 1 else tf.gather(action, np.repeat(np.arange(len(sizes)), sizes), axis=1)
    return tf.cast(tf.equal(repeated, choices), tf.float32)

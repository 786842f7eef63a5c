"""What a recurrent network takes in place of an observation: the observation, and what came before it.

So an agent's policy and losses are the same code with a memory as without.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from parmod.modules.training import for_inference
from parmod.utils.nest import Nest, leaves, map_nest

if TYPE_CHECKING:
    from parmod.modules.memory import RNN


class History:
    """`previous` holds an RNN's further inputs: the previous action and reward, where it takes them."""

    def __init__(self, obs: Nest, previous: list[tf.Tensor]) -> None:
        self.obs, self.previous = obs, previous

    def hidden_states(self, rnn: "RNN", features: tf.Tensor) -> tf.Tensor:
        """The RNN's state after each observation. `features` are those of `obs`."""
        raise NotImplementedError

    def states_before_next_obs(self, rnn: "RNN") -> tf.Tensor:
        return rnn.state_after(self)


def observation_of(obs: Nest | History) -> Nest:
    """A history's observation. A plain observation stays as it is."""
    return obs.obs if isinstance(obs, History) else obs


class Step(History):
    """Each row is one step on from its `carry`."""

    def __init__(self, obs: Nest, previous: list[tf.Tensor], carry: tf.Tensor) -> None:
        super().__init__(obs, previous)
        self.carry = carry

    def hidden_states(self, rnn: "RNN", features: tf.Tensor) -> tf.Tensor:
        return rnn.step(_joined(features, self.previous), rnn.state_in(self.carry))


class Successor(History):
    """The `next_obs` of the rows of `earlier`. It continues their episode, even where the env was then reset."""

    def __init__(self, obs: Nest, previous: list[tf.Tensor], earlier: History) -> None:
        super().__init__(obs, previous)
        self._earlier = earlier

    def hidden_states(self, rnn: "RNN", features: tf.Tensor) -> tf.Tensor:
        return rnn.step(_joined(features, self.previous), self._earlier.states_before_next_obs(rnn))


class Sequences(History):
    """The rows of `obs` are `[time * sequences]`. `steps` are the minibatch's `STEPS`, which `previous` covers too."""

    def __init__(self, obs: Nest, previous: list[tf.Tensor], steps: Mapping[str, Any], burn_in: int) -> None:
        super().__init__(obs, previous)
        self._steps, self._burn_in = steps, burn_in
        self._length, self._count = steps["restart"].shape

    def hidden_states(self, rnn: "RNN", features: tf.Tensor) -> tf.Tensor:
        state = rnn.state_in(self._steps["carry"][0])
        if self._burn_in:
            times = slice(0, self._burn_in)
            state = tf.stop_gradient(self._unroll(rnn, self._outside_features(rnn, times), state, times)[-1])
        times = slice(self._burn_in, self._burn_in + features.shape[0] // self._count)
        return tf.reshape(self._unroll(rnn, features, state, times), (-1, rnn.width))

    def states_before_next_obs(self, rnn: "RNN") -> tf.Tensor:
        if self._burn_in + leaves(self.obs)[0].shape[0] // self._count == self._length:
            return rnn.state_after(self)
        # With n-step returns, a row's next_obs follows the last step of its window.
        features = tf.concat([rnn.encode(self.obs), self._outside_features(rnn, slice(self._burn_in, None))], 0)
        return tf.gather(self.hidden_states(rnn, features), self._steps["last"])

    def _outside_features(self, rnn: "RNN", times: slice) -> tf.Tensor:
        rows = map_nest(lambda obs: tf.reshape(obs[times], (-1, *obs.shape[2:])), self._steps["obs"])
        return for_inference(rnn.encode, rows)

    def _unroll(self, rnn: "RNN", features: tf.Tensor, state: tf.Tensor, times: slice) -> tf.Tensor:
        previous = [column[times.start * self._count : times.stop * self._count] for column in self.previous]
        carry = self._steps["carry"]
        starts = rnn.state_in(carry[times]) if carry.shape[0] == self._length else None
        return rnn.unroll(_joined(features, previous), state, self._steps["restart"][times], starts)


def _joined(features: tf.Tensor, previous: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([features, *previous], -1) if previous else features

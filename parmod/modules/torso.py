"""An agent's networks. Each has a torso (a normaliser, an encoder and an RNN, all optional) and then its heads."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from parmod.modules.agent import Agent
from parmod.modules.extra_loss import require_parameters
from parmod.modules.histories import observation_of
from parmod.modules.memory import RNN, Encode
from parmod.modules.networks import encoder, learnable
from parmod.modules.training import encode
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest

__all__ = ["Makers", "Network", "Torso", "observation_of"]


class Makers:
    """Builds the parts of a network by the agent's settings, with heads from `make_head(inputs, outputs)`.

    Each trained network has its own `Makers`, and the policy's comes first. Build a target network with the `Makers`
    of the network that it follows: the two then share a hidden state. The size of the last features that were built
    becomes the agent's `feature_size`.
    """

    def __init__(self, agent: Agent, make_head: Callable[[int, int], Any]) -> None:
        agent._require_config(Agent)
        self._agent, self._make_head = agent, make_head
        self.normalizer = agent.normalizer if agent._is_normalized else None
        self._first_rnn: RNN | None = None
        self._head_variables: set[int] = set()

    def encoder(self) -> tuple[Any, int]:
        """A new encoder of the kind that the setting `model` names, and the size of its features."""
        agent, config = self._agent, self._agent.config
        network, agent._torso_size = encoder(agent.spec, config.model, config.model_kwargs, self.normalizer)
        return network, agent._torso_size

    def memory(self, encode: Encode, features: int) -> tuple[Callable[[Nest, tf.Tensor], tf.Tensor], int]:
        """What turns an observation and its `features` from `encode` into a head's inputs, and the size of those.

        With the setting `memory` that is a new RNN. Without, it returns the features as they are.
        """
        if (memory := self._agent._agent_memory) is None:
            return _without_memory, features
        rnn = memory.new_rnn(encode, features, self._first_rnn)
        self._first_rnn, self._agent._torso_size = self._first_rnn or rnn, features + memory.size
        return rnn, features + memory.size

    def head(self, inputs: int, outputs: int) -> Any:
        """A new head, which has been called once, so that its variables exist."""
        label = f"{type(self._agent).__name__}.{getattr(self._make_head, '__name__', 'make_head')}"
        require_parameters(label, self._make_head, "inputs", "outputs")
        head = self._make_head(inputs, outputs)
        if not callable(head) or isinstance(head, type):
            raise UsageError(f"{label} must return a Keras layer or a tf.Module, not {head!r}.")
        if (shape := tuple(encode(head, tf.zeros((2, inputs))).shape)) != (2, outputs):
            raise UsageError(f"{label}'s network must turn the shape (2, {inputs}) into (2, {outputs}), not {shape}.")
        if not (variables := set(map(id, learnable(head)))):
            raise UsageError(
                f"{label}'s network has no variables. Return a Keras layer or a tf.Module that holds them."
            )
        if variables & self._head_variables:
            raise UsageError(f"{label} must build new layers at each call, because twins and targets share none.")
        self._head_variables |= variables
        return head


def _without_memory(obs: Nest, features: tf.Tensor) -> tf.Tensor:
    return features


def _unchanged(obs: Nest) -> Nest:
    return obs


class Torso(tf.Module):
    """The base of a network: from an observation, or with a memory from a history, to `size` features."""

    transient: tuple[str, ...] = ("size",)

    def __init__(self, makers: Makers) -> None:
        super().__init__()
        # As a method, since the statistics are the agent's and must not count among this network's variables.
        self._normalize = _unchanged if makers.normalizer is None else makers.normalizer.__call__
        self.encoder, size = makers.encoder()
        self.memory, self.size = makers.memory(self._encode, size)

    def _encode(self, obs: Nest) -> tf.Tensor:
        return encode(self.encoder, self._normalize(obs))

    def features(self, obs: Nest) -> tf.Tensor:
        """What the network's heads get."""
        return self.memory(obs, self._encode(observation_of(obs)))


class Network(Torso):
    """A torso and one head with that many `outputs`."""

    def __init__(self, makers: Makers, outputs: int) -> None:
        super().__init__(makers)
        self.head = makers.head(self.size, outputs)

    def __call__(self, obs: Nest) -> tf.Tensor:
        return self.from_features(self.features(obs))

    def from_features(self, features: tf.Tensor) -> tf.Tensor:
        """The outputs, for a caller that has the features already."""
        return encode(self.head, features)

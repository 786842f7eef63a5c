"""How a user's network runs inside an agent: in training mode within its own update, and for inference elsewhere."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from parmod.graphs import freezing, frozen_values
from parmod.state.walker import StateTree
from parmod.system.tf_internals import CallContext, keras_state
from parmod.utils.nest import Nest

__all__ = ["TrainingPass", "encode", "for_inference"]

_KERAS_CALL = "current_call_ctx"
_is_training: ContextVar[bool] = ContextVar("is_training", default=False)


def keras_layers(*networks: Any) -> list[keras.Layer]:
    roots = StateTree(SimpleNamespace(networks=networks)).keras_layers
    return list({id(layer): layer for root in roots for layer in root._flatten_layers()}.values())


def takes_training_flag(network: Any) -> bool:
    """For a network that is not Keras's."""
    return not isinstance(network, keras.Layer) and "training" in inspect.signature(network).parameters


def encode(network: Any, obs: Nest) -> tf.Tensor:
    """A model's features as float32, whatever Keras's dtype policy."""
    is_frozen = getattr(network, "trainable", True) is False or freezing.is_marked_frozen(network)
    options = {"training": _is_training.get() and not is_frozen} if takes_training_flag(network) else {}
    with frozen_values.UsersCode(getattr(network, "__name__", type(network).__name__)):
        return tf.cast(network(obs, **options), tf.float32)


def for_inference(network: Callable[..., Any], *inputs: Any) -> Any:
    """`network(*inputs)` in inference mode, also within a `TrainingPass`. Gradients still flow through it."""
    outer, token = keras_state.get_global_attribute(_KERAS_CALL), _is_training.set(False)
    _set_keras_mode(network, training=False)
    try:
        return network(*inputs)
    finally:
        keras_state.set_global_attribute(_KERAS_CALL, outer)
        _is_training.reset(token)


def _set_keras_mode(owner: Any, *, training: bool) -> None:
    """Keras hands the flag down from the outermost layer through this context, which has no public door."""
    call = CallContext(entry_layer=owner)
    call.set_value("training", training)
    keras_state.set_global_attribute(_KERAS_CALL, call)


class TrainingPass:
    """A context in which every Keras layer runs as with `training=True`, however deep it lies in other networks."""

    def __init__(self, *networks: Any) -> None:
        self._layers = keras_layers(*networks)
        self._added: list[tf.Tensor] = []

    def __enter__(self) -> "TrainingPass":
        self._take_added_losses()  # those of earlier calls
        self._outer = keras_state.get_global_attribute(_KERAS_CALL), _is_training.set(True)
        _set_keras_mode(self, training=True)
        return self

    def __exit__(self, *_error: object) -> None:
        keras_state.set_global_attribute(_KERAS_CALL, self._outer[0])
        _is_training.reset(self._outer[1])
        self._added += self._take_added_losses()

    def _take_added_losses(self) -> list[tf.Tensor]:
        losses = [loss for layer in self._layers for loss in layer._get_own_losses()]
        for layer in self._layers:
            layer._clear_losses()
        return losses

    def regularised(self, loss: tf.Tensor) -> tf.Tensor:
        """`loss` plus the networks' regularisers and whatever they passed to `add_loss`. Call it under the tape."""
        weights = {id(weight): weight for layer in self._layers for weight in layer.trainable_weights}.values()
        penalties = [weight.regularizer(weight) for weight in weights if weight.regularizer]
        for penalty in [*self._added, *self._take_added_losses(), *penalties]:
            loss += tf.reduce_sum(tf.cast(penalty, tf.float32))
        return loss

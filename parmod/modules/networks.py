"""Networks that agents share. Each is built when it is returned, so that its variables exist from the start."""

import copy
import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from parmod.graphs import freezing
from parmod.graphs.frozen_values import Constant
from parmod.modules.normalizer import Normalizer
from parmod.modules.training import encode
from parmod.state.leaves import Kind, VariableLeaf
from parmod.state.walker import StateTree, is_under
from parmod.system.ram import require_memory
from parmod.utils import registry
from parmod.utils.errors import UsageError, unknown
from parmod.utils.nest import Nest, leaves, map_nest
from parmod.utils.settings import setting
from parmod.utils.spaces import Space, Spec, channel_axis, leaves_like

__all__ = ["MLP", "Encoder", "ImageEncoder", "encoder", "soft_update", "trainable"]

_SMALL_LAYER = 10_000_000


class MLP(tf.Module):
    """Dense layers, whose params are named by position: `0/kernel`, `0/bias`, `1/kernel`...

    With `outputs`, a last layer without activation follows. With `output_gain`, the weights start orthogonal and
    the last layer's are scaled by it; otherwise weights and biases start uniform within 1/sqrt(inputs).
    """

    transient = ("layers", "size")

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int | None = None,
        activation: str = "relu",
        output_gain: float | None = None,
    ) -> None:
        super().__init__()
        sizes = [inputs, *hidden, *([outputs] if outputs else [])]
        for index in range(len(sizes) - 1):
            is_output = index == len(hidden)
            gain = output_gain if is_output or output_gain is None else math.sqrt(2)
            layer = _Dense(sizes[index], sizes[index + 1], "linear" if is_output else activation, gain)
            setattr(self, str(index), layer)
        self.layers = [getattr(self, str(index)) for index in range(len(sizes) - 1)]
        self.size = sizes[-1]

    def __call__(self, features: Any) -> tf.Tensor:
        for layer in self.layers:
            features = layer(features)
        return features


class _Dense(tf.Module, Constant):
    """Keras's Dense takes several times longer to build and trace, which shows in every start-up."""

    def __init__(self, inputs: int, outputs: int, activation: str, gain: float | None) -> None:
        super().__init__()
        if inputs * outputs > _SMALL_LAYER:  # 16 bytes are the weight, its gradient and Adam's two slots
            what = f"Training a layer of {inputs:,} by {outputs:,} weights"
            require_memory(16 * inputs * outputs, what, "Lower the layer sizes (hidden).")
        if gain is None:
            kernel, bias = (np.random.uniform(-1, 1, shape) * inputs**-0.5 for shape in ((inputs, outputs), outputs))
        else:
            q, r = np.linalg.qr(np.random.standard_normal((max(inputs, outputs), min(inputs, outputs))))
            q *= gain * np.sign(np.diag(r))
            kernel, bias = q if inputs >= outputs else q.T, np.zeros(outputs)
        self.kernel = tf.Variable(kernel.astype(np.float32))
        self.bias = tf.Variable(bias.astype(np.float32))
        self.activation = keras.activations.get(activation)

    def __call__(self, features: Any) -> tf.Tensor:
        return self.activation(tf.matmul(features, self.kernel) + self.bias)


class ImageEncoder(tf.Module):
    """uint8 images, channels first or last, to features: DQN's network from 36 pixels up, a small one below.

    A fourth axis, the first, holds frames, whose channels are joined. Pixels range from `low` to `high`.
    """

    transient = ("shape", "bounds")

    def __init__(self, shape: tuple[int, ...], low: Any = 0, high: Any = 255) -> None:
        super().__init__()
        self.shape, self.bounds = shape, (_bound_of_pixels(low, shape), _bound_of_pixels(high, shape))
        height, width, channels = channels_last(np.zeros((1, *shape), np.float32), shape).shape[1:]
        if min(height, width) >= 36:
            layers, padding, features = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], "valid", 512
        else:
            layers, padding, features = [(16, 3, 1), (32, 3, 2)], "same", 128
        # Spelled out, or Keras's global settings would choose.
        options = {"activation": "relu", "kernel_initializer": "he_uniform", "dtype": "float32"}
        layout = {"data_format": "channels_last"}
        self.net = keras.Sequential(
            [
                keras.Input((height, width, channels), dtype="float32"),
                *(keras.layers.Conv2D(*layer, padding=padding, **layout, **options) for layer in layers),
                keras.layers.Flatten(dtype="float32", **layout),
                keras.layers.Dense(features, **options),
            ]
        )
        self.net.dtype_policy = "float32"

    def __call__(self, images: Any) -> tf.Tensor:
        return self.net(_to_unit(channels_last(images, self.shape), *self.bounds))  # bytes move faster than floats


def _bound_of_pixels(bound: Any, shape: tuple[int, ...]) -> Any:
    """One number if it holds for all, or else channels last."""
    pixels = np.full((1, *shape), bound, np.float64)
    return channels_last(pixels, shape).numpy() if np.ptp(pixels) else float(pixels.flat[0])


def channels_last(images: Any, shape: tuple[int, ...]) -> tf.Tensor:
    """A batch of images of that shape, as `[batch, height, width, channels]`."""
    if len(shape) == 2:
        return tf.expand_dims(images, -1)
    is_first = channel_axis(shape) == -3
    if len(shape) == 3:
        return tf.transpose(images, (0, 2, 3, 1)) if is_first else tf.convert_to_tensor(images)
    frames = tf.transpose(images, (0, 3, 4, 1, 2) if is_first else (0, 2, 3, 1, 4))
    height, width, count, channels = frames.shape[1:]
    return tf.reshape(frames, (-1, height, width, count * channels))


class Encoder(tf.Module):
    """Any observation to one vector: boxes flat, choices one-hot, and images through an `ImageEncoder`.

    Boxes of whole numbers are scaled to lie from 0 to 1.
    """

    transient = ("spaces",)

    def __init__(self, spaces: Nest) -> None:
        super().__init__()
        object.__setattr__(self, "spaces", spaces)  # past tf.Module, which would wrap its dicts and tuples
        parts = enumerate(leaves(spaces))
        images = {str(i): ImageEncoder(space.shape, *_unit_range(space)) for i, space in parts if space.is_image}
        if images:
            self.images = images

    @property
    def uses_bounds(self) -> bool:
        return any(space.is_read_by_bounds for space in leaves(self.spaces))

    def __call__(self, obs: Nest) -> tf.Tensor:
        pairs = zip(leaves(self.spaces), leaves_like(self.spaces, obs), strict=True)
        parts = [
            self.images[str(i)](x) if space.is_image else flat_features(space, x) for i, (space, x) in enumerate(pairs)
        ]
        return parts[0] if len(parts) == 1 else tf.concat(parts, -1)


def _unit_range(image: Space) -> tuple[Any, ...]:
    return (0, 1) if image.is_standardised else image.scaled_from


def flat_features(space: Space, values: Any) -> tf.Tensor:
    flat = tf.convert_to_tensor(values) if len(space.shape) == 1 else tf.reshape(values, (-1, space.size))
    if space.kind in ("discrete", "multi_discrete"):
        return tf.concat([tf.one_hot(flat[:, i], int(size)) for i, size in enumerate(space.sizes.flat)], -1)
    if not space.scaled_from or space.is_standardised:
        return tf.cast(flat, tf.float32)
    return _to_unit(flat, *map(np.ravel, space.scaled_from))


def _to_unit(values: Any, low: Any, high: Any) -> tf.Tensor:
    def constant(array: np.ndarray) -> Any:
        return float(array.flat[0]) if np.ptp(array) == 0 else array.astype(np.float32)

    low, high, values = np.asarray(low, np.float64), np.asarray(high, np.float64), tf.cast(values, tf.float32)
    return (values - constant(low) if low.any() else values) * constant(1 / np.maximum(high - low, 1))


def model_kwargs_setting() -> dict[str, Any]:
    return setting({}, "arguments for the registered model, as in model_kwargs.width=64")


def encoder(
    spec: Spec, model: str = "auto", model_kwargs: Mapping[str, Any] | None = None, normalizer: Normalizer | None = None
) -> tuple[Any, int]:
    """Build the registered model `model` for the observations. Returns it and the size of its features.

    Name the `normalizer` whose results it will get, so that it does not scale those again by their bounds.
    """
    factory = registry.lookup("model", model)
    if model_kwargs:
        _require_arguments(model, factory, model_kwargs)
    network = factory(
        spec.obs if normalizer is None else normalizer.output_spaces(), **copy.deepcopy(model_kwargs or {})
    )
    features = encode(network, map_nest(tf.constant, spec.zero_obs()))
    if len(features.shape) != 2:
        raise UsageError(f"The model {model!r} must return [batch, features], not the shape {features.shape}.")
    return network, int(features.shape[1])


def refuse_scaling_twice(module: Any, parts: Collection[Any]) -> None:
    """An encoder cannot tell standardised whole numbers from raw ones, unless it was built for them."""
    for normalizer in parts:
        if isinstance(normalizer, Normalizer) and normalizer.has_unannounced_outputs:
            readers = [part for part in parts if isinstance(part, tf.Module) and not isinstance(part, Normalizer)]
            if any(getattr(reader, "spaces", None) is normalizer.spaces for reader in readers):
                raise UsageError(
                    f"{type(module).__name__} has a Normalizer, and an encoder that would scale its results again by "
                    "the bounds of their whole numbers. Build that with encoder(spec, normalizer=self.normalizer), or "
                    "as Encoder(self.normalizer.output_spaces())."
                )


def _require_arguments(model: str, factory: Any, model_kwargs: Mapping[str, Any]) -> None:
    _, *parameters = inspect.signature(factory).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    names = [parameter.name for parameter in parameters]
    for name in model_kwargs:
        if not names:
            raise UsageError(f"model_kwargs has {name!r}, but the model {model!r} takes no arguments.")
        if name not in names:
            raise UsageError(unknown(f"argument of the model {model!r} in model_kwargs:", name, names))


def trainable(*networks: Any) -> list[tf.Variable]:
    """The trainable variables of any mix of tf.Modules and Keras layers. tf.Module's own list misses Keras's."""
    return [variable for variable in learnable(*networks) if not freezing.is_frozen(variable)]


def learnable(*networks: Any) -> list[tf.Variable]:
    """Those and the frozen ones, which `pm.Adam` skips for as long as they are frozen."""
    return [variable for variable in _variables(*networks) if variable.trainable]


def _variables(*networks: Any) -> list[tf.Variable]:
    tree = StateTree(SimpleNamespace(networks=networks))
    found = {path: leaf.value for path, leaf in tree.select(Kind.WEIGHT).items() if isinstance(leaf, VariableLeaf)}
    for root, owner in tree.owners.items():
        if isinstance(owner, tf.Module):
            for path, variable in found.items():
                if is_under(path, [root]):
                    freezing.link(variable, owner)
    return list({id(variable): variable for variable in found.values()}.values())


def soft_update(targets: Any, sources: Any, tau: float | tf.Tensor = 1.0) -> None:
    """Move the target networks' variables a share `tau` of the way to the source networks'."""
    for target, source in zip(_variables(targets), _variables(sources), strict=True):
        if freezing.is_marked_frozen(target):
            continue
        freezing.note_moved(target)
        is_copy = isinstance(tau, float) and tau == 1.0
        target.assign(source if is_copy else target + tau * (source - target), read_value=False)

"""For code that runs on NumPy arrays, and also on tensors where a round is compiled as a whole."""

from typing import Any

import numpy as np
import tensorflow as tf


def array_module(*values: Any) -> Any:
    """NumPy, or TensorFlow's copy of its functions if any of the values is a tensor of a trace."""
    return tf.experimental.numpy if any(map(tf.is_symbolic_tensor, values)) else np


def as_float64(*values: Any) -> list[Any]:
    """Arrays, or else all tensors, since TensorFlow mixes no dtypes."""
    xp = array_module(*values)
    return [xp.asarray(value, np.float64) for value in values]

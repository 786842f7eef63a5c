"""Converts each function to ONNX once: a process keeps the session, and the user's cache the model."""

import functools
import hashlib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from parmod.graphs import canonical, onnx_graph
from parmod.system import graph_cache
from parmod.utils import archive


class Conversion(NamedTuple):
    """A session, and its names for a function's arguments, variables and results. It holds no weights."""

    session: Any
    inputs: list[str]
    weights: list[str]
    outputs: list[str]


_checked: dict[str, Conversion] = {}  # shared by a process's replicas, evaluators and later jobs


def conversion_of(concrete: Any, check: Callable[[Conversion], None]) -> Conversion:
    """`check` raises if a new conversion is wrong. Only those that have passed are kept."""
    key = _key_of(concrete)
    if key not in _checked:
        entry = graph_cache.read(key)
        parts = archive.from_bytes(entry) if entry else _converted(concrete)
        conversion = Conversion(onnx_graph.open_session(parts["model"].tobytes()), *parts["names"])
        if not entry:
            check(conversion)
            graph_cache.write(key, archive.to_bytes(parts))
        _checked[key] = conversion
    return _checked[key]


def _converted(concrete: Any) -> dict[str, Any]:
    weights = list(onnx_graph.captured_variables(concrete))
    model, inputs, outputs = onnx_graph.to_onnx(concrete, weights)
    names = inputs, [f"{name}:0" for name in weights], outputs
    return {"model": np.frombuffer(model.SerializeToString(), np.uint8), "names": names}


def _key_of(concrete: Any) -> str:
    """All that a conversion depends on, which includes the captured tensors that it bakes in."""
    variables = {id(variable.handle): variable for variable in concrete.variables}

    def describe(tensor: tf.Tensor) -> Any:
        if id(tensor) in variables:
            return variables[id(tensor)].dtype.name, tuple(variables[id(tensor)].shape)
        return hashlib.sha256(tf.io.serialize_tensor(tensor).numpy()).hexdigest()

    return f"onnx {_converter()} {canonical.definitions(concrete)[0]} {list(map(describe, concrete.captured_inputs))}"


@functools.cache
def _converter() -> str:
    """Covers the converter and its check, since parmod's version does not change with every edit of them."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest() + metadata.version("onnx")

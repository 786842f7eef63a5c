"""Converts a SavedModel to a LiteRT model of built-in ops, and runs one."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from parmod.system.streams import native_errors_dropped
from parmod.utils.errors import import_extra

Named = dict[str, np.ndarray]


def library(module: str = "interpreter") -> Any:
    return import_extra(f"ai_edge_litert.{module}", "litert", "An export to LiteRT")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    with native_errors_dropped(), warnings.catch_warnings(action="ignore"):
        yield


def convert(saved_model: Path) -> bytes:
    with _silenced():
        converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        return converter.convert()


def load(model: bytes, **options: Any) -> tuple[Any, Callable[[Named], Named]]:
    """Its interpreter, and a function that runs it."""
    with _silenced():
        interpreter = library().Interpreter(model_content=model, num_threads=1, **options)
        interpreter.allocate_tensors()  # which announces a delegate
    signature = interpreter.get_signature_runner()
    return interpreter, lambda inputs: signature(**inputs)

"""Turns TensorFlow methods into graphs: ONNX for acting, XLA for updates."""

from parmod.system.imports import import_tensorflow

import_tensorflow()

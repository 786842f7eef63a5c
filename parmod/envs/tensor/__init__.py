"""Runs a TensorEnv: traces and checks its methods, and steps its envs as one batch."""

from parmod.system.imports import import_tensorflow

import_tensorflow()

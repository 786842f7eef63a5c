"""Reinforcement learning on TensorFlow 2. Exports are lazy: importing parmod loads and changes nothing else."""

import importlib
from typing import TYPE_CHECKING, Any

from parmod.system.posix import require_posix

if TYPE_CHECKING:
    from parmod.envs.tensor_env import TensorEnv
    from parmod.graphs.adam import Adam
    from parmod.graphs.compiled import compiled
    from parmod.graphs.fast import fast
    from parmod.job import Job
    from parmod.modules.agent import Agent
    from parmod.modules.base import Batch, Episode, Metrics, ParallelModule, RoundInfo
    from parmod.modules.context import Context
    from parmod.modules.gradient_step import GradientStep
    from parmod.modules.off_policy import OffPolicyAgent
    from parmod.modules.on_policy import OnPolicyAgent
    from parmod.runtime.config.spec import module
    from parmod.runtime.trained.collection import collect
    from parmod.runtime.trained.evaluation import evaluate
    from parmod.runtime.trained.tables import results
    from parmod.runtime.trained.trained_job import load
    from parmod.stores.shared_storage import SharedStorage
    from parmod.tuning.trainable import as_trainable, register_trainable
    from parmod.utils.errors import ParmodError, UsageError
    from parmod.utils.nest import Nest
    from parmod.utils.penalty import Penalty
    from parmod.utils.registry import lookup, register, register_env, register_module
    from parmod.utils.settings import setting
    from parmod.utils.spaces import Space, Spec

__version__ = "0.1.0"
__all__ = [
    "Adam",
    "Agent",
    "Batch",
    "Context",
    "Episode",
    "GradientStep",
    "Job",
    "Metrics",
    "Nest",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "ParallelModule",
    "ParmodError",
    "Penalty",
    "RoundInfo",
    "SharedStorage",
    "Space",
    "Spec",
    "TensorEnv",
    "UsageError",
    "as_trainable",
    "collect",
    "compiled",
    "evaluate",
    "fast",
    "load",
    "lookup",
    "module",
    "register",
    "register_env",
    "register_module",
    "register_trainable",
    "results",
    "setting",
]
_HOMES = {
    "envs.tensor_env": ("TensorEnv",),
    "graphs.adam": ("Adam",),
    "graphs.compiled": ("compiled",),
    "graphs.fast": ("fast",),
    "job": ("Job",),
    "modules.agent": ("Agent",),
    "modules.base": ("Batch", "Episode", "Metrics", "ParallelModule", "RoundInfo"),
    "modules.context": ("Context",),
    "modules.gradient_step": ("GradientStep",),
    "modules.off_policy": ("OffPolicyAgent",),
    "modules.on_policy": ("OnPolicyAgent",),
    "runtime.config.spec": ("module",),
    "runtime.trained.collection": ("collect",),
    "runtime.trained.evaluation": ("evaluate",),
    "runtime.trained.trained_job": ("load",),
    "runtime.trained.tables": ("results",),
    "stores.shared_storage": ("SharedStorage",),
    "tuning.trainable": ("as_trainable", "register_trainable"),
    "utils.errors": ("ParmodError", "UsageError"),
    "utils.nest": ("Nest",),
    "utils.penalty": ("Penalty",),
    "utils.registry": ("lookup", "register", "register_env", "register_module"),
    "utils.settings": ("setting",),
    "utils.spaces": ("Space", "Spec"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            if home != "utils.errors":  # which a caller needs in order to catch this
                require_posix()
            return getattr(importlib.import_module(f"parmod.{home}"), name)
    raise AttributeError(f"module 'parmod' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

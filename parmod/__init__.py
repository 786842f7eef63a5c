"""Reinforcement learning on TensorFlow 2. Exports are lazy: importing parmod loads and changes nothing else."""

import importlib
from typing import TYPE_CHECKING, Any

from parmod.system.posix import require_posix

if TYPE_CHECKING:
    from parmod.graphs.adam import Adam
    from parmod.graphs.compiled import compiled
    from parmod.graphs.fast import fast
    from parmod.job import Job
    from parmod.modules.agent import Agent, Context
    from parmod.modules.base import Episode, ParallelModule, RoundInfo
    from parmod.modules.off_policy import OffPolicyAgent
    from parmod.runtime.config.spec import module
    from parmod.runtime.trained.collection import collect
    from parmod.runtime.trained.evaluation import evaluate
    from parmod.runtime.trained.tables import results
    from parmod.runtime.trained.trained_job import load
    from parmod.stores.shared_storage import SharedStorage
    from parmod.tuning.trainable import as_trainable, register_trainable
    from parmod.utils.errors import ParmodError, UsageError
    from parmod.utils.registry import lookup, register, register_env, register_module
    from parmod.utils.settings import setting
    from parmod.utils.spaces import Spec

__version__ = "0.1.0"
__all__ = [
    "Adam",
    "Agent",
    "Context",
    "Episode",
    "Job",
    "OffPolicyAgent",
    "ParallelModule",
    "ParmodError",
    "RoundInfo",
    "SharedStorage",
    "Spec",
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
    "graphs.adam": ("Adam",),
    "graphs.compiled": ("compiled",),
    "graphs.fast": ("fast",),
    "job": ("Job",),
    "modules.agent": ("Agent", "Context"),
    "modules.base": ("Episode", "ParallelModule", "RoundInfo"),
    "modules.off_policy": ("OffPolicyAgent",),
    "runtime.config.spec": ("module",),
    "runtime.trained.collection": ("collect",),
    "runtime.trained.evaluation": ("evaluate",),
    "runtime.trained.trained_job": ("load",),
    "runtime.trained.tables": ("results",),
    "stores.shared_storage": ("SharedStorage",),
    "tuning.trainable": ("as_trainable", "register_trainable"),
    "utils.errors": ("ParmodError", "UsageError"),
    "utils.registry": ("lookup", "register", "register_env", "register_module"),
    "utils.settings": ("setting",),
    "utils.spaces": ("Spec",),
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

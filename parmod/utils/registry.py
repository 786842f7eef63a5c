"""Names for modules, envs, models and preprocessors."""

import importlib
from collections.abc import Callable
from typing import Any

from parmod.utils.errors import UsageError, unknown

# Built-ins are "module:attribute" strings, so that listing them imports nothing.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "module": {
        "bc": "parmod.agents.offline.bc:BC",
        "cql": "parmod.agents.offline.cql:CQL",
        "crossq": "parmod.agents.crossq:CrossQ",
        "cwyc_coordinator": "parmod.agents.cwyc.coordinator:Coordinator",
        "cwyc_planner": "parmod.agents.cwyc.planner:Planner",
        "cwyc_selector": "parmod.agents.cwyc.selector:Selector",
        "cwyc_subgoals": "parmod.agents.cwyc.subgoals:SubgoalGenerator",
        "cwyc_surprise": "parmod.agents.cwyc.surprise:Surprise",
        "dqn": "parmod.agents.dqn:DQN",
        "forward_model": "parmod.agents.forward_model:ForwardModel",
        "iql": "parmod.agents.offline.iql:IQL",
        "lean_crossq": "parmod.agents.crossq:LeanCrossQ",
        "muzero": "parmod.agents.muzero.agent:MuZero",
        "ppo": "parmod.agents.ppo:PPO",
        "pqn": "parmod.agents.pqn:PQN",
        "sac": "parmod.agents.sac:SAC",
        "task_selector": "parmod.agents.task_selector:TaskSelector",
        "td3": "parmod.agents.td3:TD3",
        "td3bc": "parmod.agents.offline.td3bc:TD3BC",
        "tdmpc2": "parmod.agents.tdmpc2.agent:TDMPC2",
        "tqc": "parmod.agents.tqc:TQC",
    },
    "env": {
        "BitFlip": "parmod.envs.builtin.toy_envs:BitFlip",
        "parmod/BatchHalfCheetah": "parmod.envs.builtin.locomotion:HalfCheetah",
        "parmod/BatchHopper": "parmod.envs.builtin.locomotion:Hopper",
        "parmod/BatchWalker2d": "parmod.envs.builtin.locomotion:Walker2d",
        "parmod/Boxes": "parmod.envs.builtin.boxes:Boxes",
        "parmod/CartPoleNoVelocity": "parmod.envs.builtin.toy_envs:cartpole_without_velocity",
        "Lock": "parmod.envs.builtin.toy_envs:Lock",
        "parmod/PendulumNoVelocity": "parmod.envs.builtin.toy_envs:pendulum_without_velocity",
        "parmod/TensorAcrobot": "parmod.envs.tensor.classic_control:Acrobot",
        "parmod/TensorCartPole": "parmod.envs.tensor.classic_control:CartPole",
        "parmod/TensorPendulum": "parmod.envs.tensor.classic_control:Pendulum",
        "ThreeTasks": "parmod.envs.builtin.toy_envs:ThreeTasks",
    },
    "model": {
        "auto": "parmod.modules.networks:Encoder",
        "grid": "parmod.modules.grid_encoder:GridEncoder",
    },
    "preprocessor": {
        "atari": "parmod.envs.builtin.preprocessors:atari",
        "flatten": "gymnasium.wrappers:FlattenObservation",
        "minatar": "parmod.envs.builtin.preprocessors:minatar",
    },
}
_EXPECTED = {
    "module": "a ParallelModule subclass, or a function that builds a module",
    "env": "a function or class that builds a Gymnasium env",
    "model": "a function that takes an observation space and builds a Keras layer or tf.Module",
    "preprocessor": "a function or class that wraps a Gymnasium env",
}
_registered: dict[str, dict[str, Any]] = {category: {} for category in _BUILT_IN}


def _entries(category: str) -> dict[str, Any]:
    if category not in _BUILT_IN:
        raise UsageError(unknown("category", category, _BUILT_IN))
    return _BUILT_IN[category] | _registered[category]


def _is_right_kind(category: str, value: Any) -> bool:
    if not callable(value):
        return False
    is_module_class = isinstance(value, type) and hasattr(value, "store_transitions")
    return is_module_class == (category == "module") or not isinstance(value, type)


def register(category: str, name: str, value: Callable[..., Any]) -> None:
    """Register `value` under `name`. Names ignore letter case, and a later registration replaces an earlier one."""
    taken = canonical_name(category, name) if isinstance(name, str) else None
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"A {category}'s name must be a non-empty string, not {name!r}.")
    if not _is_right_kind(category, value):
        raise TypeError(f"Cannot register {value!r} as the {category} {name!r}: expected {_EXPECTED[category]}.")
    _registered[category][taken or name] = value


def register_module(name: str, module: Callable[..., Any]) -> None:
    """Name a module's class or factory."""
    register("module", name, module)


def register_env(name: str, factory: Callable[..., Any]) -> None:
    """Name a function that builds a new env each time."""
    register("env", name, factory)


def names(category: str) -> list[str]:
    return sorted(_entries(category))


def categories() -> list[str]:
    return list(_BUILT_IN)


def canonical_name(category: str, name: str) -> str | None:
    """The name as it was registered, or None."""
    return next((known for known in _entries(category) if known.lower() == name.strip().lower()), None)


def lookup(category: str, name: str) -> Any:
    """What is registered under `name`, in any letter case."""
    known = canonical_name(category, name)
    if known is None:
        raise UsageError(unknown(category, name, names(category)))
    value = _entries(category)[known]
    if isinstance(value, str):
        module, attribute = value.split(":")
        return getattr(importlib.import_module(module), attribute)
    return value


def name_of(category: str, value: Any) -> str | None:
    reference = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    return next((name for name, entry in _entries(category).items() if entry is value or entry == reference), None)


def user_entries() -> dict[str, dict[str, Any]]:
    """What this process has registered, for another one to `adopt`."""
    return {category: dict(entries) for category, entries in _registered.items()}


def adopt(entries: dict[str, dict[str, Any]]) -> None:
    for category, values in entries.items():
        _registered[category].update(values)

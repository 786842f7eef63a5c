"""The module and env classes that the files of --import define."""

import contextlib
from argparse import Namespace
from typing import Any

import gymnasium as gym

from parmod.envs.factory import canonical_env_name
from parmod.utils import registry
from parmod.utils.errors import UsageError


def defined_classes(arguments: Namespace, category: str, *, or_imported: bool = False) -> dict[str, Any]:
    """The classes of that category, "module" or "env", by name."""

    def fits(cls: type) -> bool:
        if category == "module":
            return hasattr(cls, "store_transitions")
        if callable(getattr(cls, "observation_space", None)):  # PettingZoo's
            return not cls.__module__.startswith("pettingzoo.utils.")
        return issubclass(cls, (gym.Env, gym.vector.VectorEnv)) and not issubclass(
            cls, (gym.Wrapper, gym.vector.VectorWrapper)
        )

    return {
        name: value
        for module in arguments.imported
        for name, value in vars(module).items()
        if isinstance(value, type) and fits(value)
        if or_imported or f"{value.__module__}.".startswith(f"{module.__name__}.")
    }


def _is_registered(category: str, name: str) -> bool:
    if category == "module":
        return registry.canonical_name("module", name) is not None
    with contextlib.suppress(UsageError):
        return bool(canonical_env_name(name))
    return False


def class_named(arguments: Namespace, category: str, name: str) -> Any:
    """The imported class of that name, or None. A registered name wins, except over an exact match like `PPO`."""
    classes = defined_classes(arguments, category, or_imported=True)
    if _is_registered(category, name) and not (category == "module" and name in classes):
        return None
    return classes.get(name) or next((cls for key, cls in classes.items() if key.lower() == name.lower()), None)


def refuse_unregistered(arguments: Namespace, agent: str, env: str | None) -> None:
    """Refuse to train an imported class that is not registered, since a job's folder stores only names."""
    for category, name in (("module", agent), ("env", env)):
        if (
            name
            and arguments.imported
            and not _is_registered(category, name)
            and (cls := class_named(arguments, category, name))
        ):
            line = f'pm.register_{category}("{name}", {cls.__name__})'
            raise UsageError(f"{cls.__module__} defines {cls.__name__}, but does not register it. Add the line {line}.")

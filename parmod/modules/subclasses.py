"""Tells a subclass's use of a built-in agent's hooks and settings from names of its own that happen to match.

Subclasses are older than some of those names, and must keep their meaning.
"""

import dataclasses
import inspect
from typing import Any

from parmod.modules.subclass_code import built_in_of, cached, names_used_by, own_members, read_from_self
from parmod.utils import settings
from parmod.utils.errors import UsageError

ADAM_SETTINGS = ("beta1", "beta2", "weight_decay")
MEMORY_SETTINGS = ("memory", "memory_size", "previous_action", "previous_reward", "sequence_length", "burn_in")
HOOKS = {
    "extra_loss": ("batch", "features"),
    **dict.fromkeys(("make_actor", "make_critic", "make_q"), ("inputs", "outputs")),
}


def is_overridden(cls: type, name: str) -> bool:
    return getattr(cls, name, None) is not getattr(built_in_of(cls), name, None)


def has_own_carry(cls: type) -> bool:
    return "initial_carry" in dict(own_members(cls))


def _signature(cls: type, name: str) -> inspect.Signature:
    """Without self."""
    member = inspect.getattr_static(cls, name)
    member = getattr(member, "function", member)  # that of a pm.compiled method
    return inspect.signature(member.__get__(object(), cls) if hasattr(member, "__get__") else member)


def takes_two_arguments(cls: type, name: str) -> bool:
    try:
        _signature(cls, name).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


@cached
def uses_hook(cls: type, name: str) -> bool:
    """A method with other arguments, which the subclass calls itself, is no hook."""
    if not is_overridden(cls, name):
        return False
    fits = takes_two_arguments(cls, name)
    if name in read_from_self(cls):
        return fits and tuple(_signature(cls, name).parameters)[:2] == HOOKS[name]
    if not fits and name not in names_used_by(cls):
        raise UsageError(f"{cls.__name__}.{name} must take (self, {', '.join(HOOKS[name])}).")
    return fits


@cached
def own_settings(cls: type, config_class: type) -> frozenset[str]:
    """The later settings that a subclass declares anew, and gives another type or, if it uses no hook, reads itself."""
    ours = settings.fields_of(built_in_of(cls).Config)
    theirs = settings.fields_of(config_class) if dataclasses.is_dataclass(config_class) else {}
    again = [name for name, field in theirs.items() if ours.get(name, field) is not field]

    def is_own(name: str) -> bool:
        kinds = {_kind(ours[name]), _kind(theirs[name])}
        if len(kinds) > 1 and kinds != {"int", "float"}:
            return True
        if name in MEMORY_SETTINGS and has_own_carry(cls):
            return True
        offered = [hook for hook in HOOKS if hasattr(built_in_of(cls), hook)]
        return name in names_used_by(cls) and not any(uses_hook(cls, hook) for hook in offered)

    return frozenset(name for name in again if "was" in ours[name].metadata and is_own(name))


def _kind(field: dataclasses.Field) -> str:
    name = field.type if isinstance(field.type, str) else getattr(field.type, "__name__", str(field.type))
    return name.partition("[")[0].lower().replace("list", "tuple")


def default_setting(module: Any, name: str) -> Any:
    return settings.defaults_of(built_in_of(type(module)).Config)[name]


def later_setting(module: Any, name: str) -> Any:
    """The built-in's default, if the subclass's Config lacks the setting or has a meaning of its own for it."""
    config = module.config
    if name in own_settings(type(module), type(config)) or not hasattr(config, name):
        return default_setting(module, name)
    return getattr(config, name)

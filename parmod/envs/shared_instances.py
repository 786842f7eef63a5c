"""Refuses a factory that hands out one live env for several uses, whose episodes would then be mixed."""

import weakref
from typing import Any

from parmod.utils import wrappers
from parmod.utils.errors import EnvError

_probed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_in_use: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _cores(envs: list[Any]) -> list[Any]:
    return [wrappers.core(single) for env in envs for single in wrappers.sub_envs(env) or [env]]


def note_probed(env: Any) -> None:
    _probed.update({id(core): core for core in _cores([env]) if hasattr(type(core), "__weakref__")})


def claim(group: Any, envs: list[Any], name: str, *, needs_more: bool) -> None:
    """Marks the envs as the group's, and refuses any that is in use.

    With `needs_more`, evaluation will build envs later, so one that the factory returned before is refused now.
    """
    cores = _cores(envs)
    taken = {id(core) for claimed in _in_use.values() for core in claimed} | set(_probed if needs_more else ())
    if len(set(map(id, cores)) - taken) < len(cores):
        raise EnvError(
            f"The factory {name} returned the same live env twice. Each env of a worker and of an evaluation needs "
            "its own, so build it inside the factory."
        )
    _in_use[group] = cores


def release(group: Any) -> None:
    _in_use.pop(group, None)

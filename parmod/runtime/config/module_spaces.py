"""Which of a job's modules `ctx.call` reaches, and the spaces of those that have their own."""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Mapping
from typing import Any

from parmod.envs.stored_spaces import spec_from, store_spaces
from parmod.utils import limits
from parmod.utils.errors import UsageError, unknown
from parmod.utils.spaces import Spec


def patterns_of(factory: Any, attribute: str = "delegates_to") -> tuple[str, ...]:
    cls = getattr(factory, "func", factory)  # a partial
    patterns = getattr(cls, attribute, ())
    if isinstance(patterns, str):
        raise UsageError(f"{attribute} must be a tuple of scopes: write ({patterns!r},).")
    if not isinstance(patterns, (tuple, list)):
        raise UsageError(f"{cls.__name__}.{attribute} must be a tuple in the class, since no module is built yet.")
    return tuple(patterns)


def is_delegate(scope: str, factories: Mapping[str, Any]) -> bool:
    others = (pattern for caller, factory in factories.items() if caller != scope for pattern in patterns_of(factory))
    return any(fnmatch.fnmatchcase(scope, pattern) for pattern in others)


def _reached_by(caller: str, factories: Mapping[str, Any], acting: Collection[str]) -> list[str]:
    others, reached = [scope for scope in factories if scope != caller and scope not in acting], []
    for pattern in patterns_of(factories[caller]):
        if not (matches := [scope for scope in others if fnmatch.fnmatchcase(scope, pattern)]):
            raise UsageError(unknown(f"scope in the delegates_to of {caller}:", pattern, others))
        reached += matches
    return reached


def called_scopes(factories: Mapping[str, Any], acting: Collection[str]) -> set[str]:
    return {scope for caller in factories for scope in _reached_by(caller, factories, acting)}


def callers_of(scope: str, factories: Mapping[str, Any], policies: list[str]) -> tuple[str, ...]:
    """The policies that may reach a called module, also through others."""
    callers, count = {scope}, 0
    while count < (count := len(callers)):
        callers |= {caller for caller in factories if callers.intersection(_reached_by(caller, factories, policies))}
    return tuple([policy for policy in policies if policy in callers] or policies)


def spec_of(scope: str, make: Callable | None, env: Spec, *, is_acting: bool, is_called: bool) -> Spec | None:
    if make is None:
        return None
    if is_acting:
        raise UsageError(f"{scope} acts in the env, so it has the env's spaces. Change those with a wrapper.")
    try:
        spec = make(env)
    except Exception as error:
        error.add_note(f"Raised in the spec of {scope}.")
        raise
    if not isinstance(spec, Spec):
        raise UsageError(f"The spec of {scope} must return a Spec, as env.with_spaces(obs=...) does, not {spec!r}.")
    if spec.num_envs != env.num_envs and not is_called:
        raise UsageError(f"{scope} sees all {env.num_envs} envs. Only a module in a delegates_to has its own num_envs.")
    if type(spec.num_envs) is not int or not 1 <= spec.num_envs <= limits.ENVS:
        raise UsageError(f"The num_envs of {scope} must be from 1 to {limits.ENVS:,}, not {spec.num_envs!r}.")
    return dataclasses.replace(spec, _has_own_actions=spec.action is not env.action)


def ready_for_calls(module: Any, spec: Spec) -> None:
    if not hasattr(module, "act"):
        raise UsageError(f"{module._scope} is to act, but {type(module).__name__} does not subclass Agent.")
    if not hasattr(module, "spec"):  # an __init__ need not pass it on
        module.spec = spec


def stored(spec: Spec) -> dict[str, Any]:
    return store_spaces(spec) | {"num_envs": spec.num_envs, "has_own_actions": spec._has_own_actions}


def from_stored(spaces: dict[str, Any]) -> Callable[[Spec], Spec]:
    """Stands in for a module's `spec`, so that loading it needs no job script."""

    def make(env: Spec) -> Spec:
        spec = spec_from(spaces, spaces["num_envs"], env.make_env, env._encoding)
        return spec if spaces["has_own_actions"] else dataclasses.replace(spec, action=env.action)

    return make

"""Settings that a module changes while it runs. They reach its replicas and its checkpoints like any other state."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from parmod.graphs.attribute_reads import settings_read
from parmod.graphs.tf_functions import guard_methods
from parmod.graphs.weights import tracking_new_variables
from parmod.state.walker import StateTree
from parmod.utils import context
from parmod.utils.archive import is_plain


class AsBuilt(NamedTuple):
    config: Any
    values: dict[str, Any]
    read_by_init: dict[str, Any]


def is_same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(np.array(first, object), np.array(second, object))


def _values(config: Any) -> dict[str, Any]:
    fields = dataclasses.fields(config) if dataclasses.is_dataclass(config) else ()
    return {field.name: getattr(config, field.name, None) for field in fields}


@contextmanager
def building(config: Any, *, is_strict: bool = True) -> Iterator[Callable[[Any], None]]:
    """Yields the function to call with the module, once the block is over."""

    def note_built(module: Any) -> None:
        kept = getattr(module, "config", None)
        module._config_as_built = AsBuilt(kept, _values(kept), read)
        for part in StateTree(module).owners.values():
            guard_methods(part, module, is_strict=is_strict)

    with settings_read(config) as read, tracking_new_variables() if context.is_replica() else nullcontext():
        yield note_built


def settings_read_by(module: Any) -> AbstractContextManager[dict[str, Any]]:
    """Yields the settings that a module reads meanwhile."""
    configs = (module.config, module._config_as_built.config) if hasattr(module, "config") else ()
    return settings_read(*configs)


def changed(module: Any) -> dict[str, tuple[Any, Any]]:
    """For each setting that differs, its value when the module was built and its value now."""
    built, config = getattr(module, "_config_as_built", None), getattr(module, "config", None)
    if built is None or not built.values or (config is built.config and config.__dataclass_params__.frozen):
        return {}
    pairs = {name: (built.values.get(name, value), value) for name, value in _values(config).items()}
    return {name: pair for name, pair in pairs.items() if not is_same(*pair) and is_plain(pair)}


def adopt(module: Any, changes: dict[str, tuple[Any, Any]]) -> None:
    """Take another copy's changes, but not to a setting for which this one was given another value."""
    if not (changes or changed(module)):
        return
    built = module._config_as_built
    taken = {name: new for name, (old, new) in changes.items() if is_same(old, built.values.get(name))}
    module.config = copy.copy(built.config)
    for name, value in (built.values | taken).items():
        object.__setattr__(module.config, name, value)


def outdated(module: Any) -> list[str]:
    """The settings that have changed since __init__ read them."""
    read, now = module._config_as_built.read_by_init, _values(getattr(module, "config", None))
    return [name for name, value in read.items() if not is_same(value, now.get(name, value))]

"""Digests of the user's own code and data in a job, which tell it from a job with other ones."""

import contextlib
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from parmod.envs.factory import EnvMaker
from parmod.runtime.checkpoints import migrate
from parmod.runtime.config.code_reader import CodeAndDataReader, CodeReader, changes_as_state, watching
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.config.value_digests import Snapshot, fields_of, is_record, snapshot
from parmod.system.sources import is_users
from parmod.utils import registry, wrappers
from parmod.utils.seeding import GlobalStream

# `parts`, `classes` and `tables` map names to digests, and `values` has those of each part's variables.
# It is empty where a checkpoint does not know its code.
Digests = dict[str, Any]
Parts = dict[str, list[Any]]
_PYTHON = sys.implementation.cache_tag  # bytecode differs between versions
_SMALLEST_TABLE = 8  # a smaller one may be drawn at random, and come out alike twice


def env_parts(name: str, make: EnvMaker, *, vector: bool) -> Parts:
    entry = getattr(make.source, "vector_entry_point" if vector else "entry_point", make.source)
    parts = {name: [load_env_creator(entry) if isinstance(entry, str) else entry, *make.wrappers]}
    if isinstance(make.source, EnvSpec):
        parts[f"the registration of {name}"] = [make.source.kwargs, {"limit": make.source.max_episode_steps}]
    return parts


def module_parts(resolved: ResolvedJob, scope: str) -> Parts:
    """A module's factory and model by name. Several factories may have one name, as lambdas do."""
    module = resolved.modules[scope]
    parts: Parts = {module.name: [other.factory for other in resolved.modules.values() if other.name == module.name]}
    if isinstance(model := getattr(module.config, "model", None), str):
        name = registry.canonical_name("model", model) or model
        parts[f"the model {model}"] = [registry.user_entries()["model"].get(name)]
    return parts


def _read(parts: Parts) -> tuple[dict[str, str], dict[str, CodeAndDataReader]]:
    """The digest of each part, and its reader."""
    readers = {name: CodeAndDataReader() for name in parts}
    # parmod's own classes may be renamed, and the job's settings name them anyway.
    users = {name: [value for value in values if not _is_built_in(value)] for name, values in parts.items()}
    return {name: reader.digest(users[name]) for name, reader in readers.items()}, readers


def _digests(parts: Parts) -> tuple[Digests, list[CodeAndDataReader]]:
    by_part, readers = _read(parts)
    values = {name: found for name, reader in readers.items() if (found := reader.digests_by_name())}
    digests = {"python": _PYTHON, "version": 2, "parts": by_part, "values": values}
    return digests | migrate.first_code_digests(parts), list(readers.values())


def digests_of(parts: Parts) -> Digests:
    return _digests(parts)[0]


def _is_built_in(value: Any) -> bool:
    return value is None or str(getattr(value, "__module__", "")).startswith("parmod.")


def _parts(resolved: ResolvedJob) -> Parts:
    parts = env_parts(resolved.env_name, resolved.make_env, vector=resolved.config.vector)
    for scope, module in resolved.modules.items():
        parts |= module_parts(resolved, scope) | {f"the view of {scope}": [module.view]}
    return parts


def _eval_parts(resolved: ResolvedJob) -> Parts:
    env = resolved.eval_env
    return env_parts(env.name, env.make, vector=resolved.config.vector) if env else {}


def running(resolved: ResolvedJob) -> contextlib.AbstractContextManager:
    """Surrounds a run of the job's code."""
    parts = [*_parts(resolved).values(), *_eval_parts(resolved).values()]
    return changes_as_state([value for values in parts for value in values])


@contextlib.contextmanager
def reading(resolved: ResolvedJob, callbacks: Sequence[Any]) -> Iterator[Digests]:
    """Like `running`, and yields the digests from the same pass over the code."""
    digests, readers = _digests(_parts(resolved))
    of_eval_env, eval_readers = _read(_eval_parts(resolved) if resolved.config.eval_env else {})
    digests["eval_env"] = "".join(of_eval_env.values()) or None
    digests["callbacks"] = CodeReader().digest(callbacks) if callbacks else None
    if resolved.has_env:
        digests |= as_built(resolved.env_name, resolved.make_env, vector=resolved.config.vector)
    with watching([*readers, *eval_readers.values()]):
        yield digests


def code_digests(resolved: ResolvedJob, callbacks: Sequence[Any]) -> Digests:
    with reading(resolved, callbacks) as digests:
        return digests


def as_built(name: str, make: EnvMaker, *, vector: bool) -> Digests:
    """Digests of what only a built env shows: tables from files, and classes that its factory finds by name."""
    factories = env_parts(name, make, vector=vector)[name]
    if not (is_users(factories[0]) or isinstance(factories[0], functools.partial)):
        return {}
    (reader := CodeAndDataReader()).digest(factories)
    with watching([reader]):
        classes, tables = _look_inside(make, vector, reader, seed=0)
        classes_again, tables_again = _look_inside(make, vector, reader, seed=1) if classes or tables else ({}, {})
    return {
        "classes": {f"the class {key} of {name}": one for key, one in classes.items() if classes_again.get(key) == one},
        "tables": {
            f"the table {key} of {name}": table.digest
            for key, table in tables.items()
            if key in tables_again and tables_again[key].digest == table.digest
        },
    }


def _look_inside(
    make: EnvMaker, vector: bool, reader: CodeAndDataReader, seed: int
) -> tuple[dict[str, str], dict[str, Snapshot]]:
    with GlobalStream(seed), contextlib.closing(make.vector(1, seed) if vector else make()) as env:
        layers = [layer for one in [env, *wrappers.sub_envs(env)[:1]] for layer in wrappers.layers(one)]
        layers = [vars(layer).get("tensor_env", layer) if isinstance(layer, gym.Env) else layer for layer in layers]
        layers = [layer for layer in layers if is_users(type(layer))]
        unread = {type(layer).__name__: type(layer) for layer in layers if not reader.has_read(type(layer))}
        attributes = {key: value for layer in layers for key, value in fields_of(layer).items()}
        for key, helper in list(attributes.items()):
            attributes |= (
                {f"{key}.{inner}": one for inner, one in fields_of(helper).items()} if is_record(helper) else {}
            )
        tables = {key: snapshot(value, key) for key, value in attributes.items() if _is_table(value)}
        return {key: CodeAndDataReader().digest([cls]) for key, cls in unread.items()}, tables


def _is_table(value: Any) -> bool:
    if type(value).__name__ in ("DataFrame", "Series"):
        return True
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.size >= _SMALLEST_TABLE and value.min() != value.max()
    rows = _entries(value)
    numbers = [one for row in rows for one in _entries(row) or [row] if isinstance(one, (int, float, np.number))]
    return (len(numbers) >= _SMALLEST_TABLE and len(set(numbers)) > 1) or any(
        _is_table(row) for row in rows[:1] if not _entries(row)
    )


def _entries(value: Any) -> list[Any]:
    return list(value.values() if isinstance(value, dict) else value) if isinstance(value, (dict, list, tuple)) else []


def edited(before: Digests | None, now: Digests) -> list[str]:
    """The names of the parts that both have, and that differ."""
    if not before:
        return []
    pairs = [(before.get("tables", {}), now.get("tables", {}))]
    if before["python"] == now["python"]:
        pairs = [migrate.comparable_parts(before, now), (before.get("classes", {}), now.get("classes", {})), *pairs]
    return [name for old, new in pairs for name, digest in new.items() if old.get(name, digest) != digest]


def explained(before: Digests | None, now: Digests) -> list[str]:
    """Each edited part for a message, with any variables of it that have other values."""
    edits = []
    for part in edited(before, now):
        old, new = ((code or {}).get("values", {}).get(part, {}) for code in (before, now))
        changed = [name for name, digest in new.items() if old.get(name, digest) != digest]
        edits.append(described(part) + (f" (the value of {', '.join(changed)})" if changed else ""))
    return edits


def described(name: str) -> str:
    return name if name.startswith(("the class ", "the table ", "the registration ")) else f"the code or data of {name}"


def has_other_eval_env(before: Digests | None, now: Digests) -> bool:
    if not before or before["python"] != now["python"]:
        return False
    return before.get("eval_env", now["eval_env"]) != now["eval_env"]


def likeness(code: Digests | None) -> Hashable:
    """Equal for runs of the same code and data."""
    if not code:
        return None
    digests = code["parts"] | code.get("classes", {}) | code.get("tables", {})
    return code["python"], code.get("eval_env"), tuple(sorted(digests.items()))


def has_same_callbacks(before: Digests | None, now: Digests) -> bool:
    if not before or before["python"] != now["python"]:
        return now["callbacks"] is not None
    return before["callbacks"] == now["callbacks"]

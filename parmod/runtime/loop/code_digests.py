"""Digests of the user's own code and data in a job, which tell it from a job with other ones."""

import contextlib
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from parmod.envs.making import EnvMaker
from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.loop.code_reader import CodeAndDataReader, CodeReader
from parmod.runtime.loop.value_digests import Snapshot, snapshot
from parmod.utils import registry, wrappers
from parmod.utils.seeding import GlobalStream
from parmod.utils.sources import is_users

# `parts` and `tables` map names to digests. `version_1` has the parts as that version read them.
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
    """One name may stand for several modules, as `lambda` does."""
    module = resolved.modules[scope]
    parts: Parts = {module.name: [other.factory for other in resolved.modules.values() if other.name == module.name]}
    if isinstance(model := getattr(module.config, "model", None), str):
        name = registry.canonical_name("model", model) or model
        parts[f"the model {model}"] = [registry.user_entries()["model"].get(name)]
    return parts


def digests_of(parts: Parts, snapshots: list[Snapshot] | None = None) -> Digests:
    """`snapshots` gets the data that was read."""
    readers = {name: CodeAndDataReader() for name in parts}
    # parmod's own classes may be renamed, and the job's settings name them anyway.
    users = {name: [value for value in values if not _is_built_in(value)] for name, values in parts.items()}
    digests = {name: reader.digest(users[name]) for name, reader in readers.items()}
    if snapshots is not None:
        snapshots += [taken for reader in readers.values() for taken in reader.snapshots]
    first = {name: CodeReader().digest(values) for name, values in parts.items()}
    return {"python": _PYTHON, "version": 2, "parts": digests, "version_1": first}


def _is_built_in(value: Any) -> bool:
    return value is None or str(getattr(value, "__module__", "")).startswith("parmod.")


def code_digests(resolved: ResolvedJob, callbacks: Sequence[Any], snapshots: list[Snapshot] | None = None) -> Digests:
    vector = resolved.config.vector
    parts = env_parts(resolved.env_name, resolved.make_env, vector=vector)
    for scope, module in resolved.modules.items():
        parts |= module_parts(resolved, scope) | {f"the view of {scope}": [module.view]}
    if resolved.eval_env and resolved.config.eval_env:
        evaluation = env_parts(resolved.eval_env.name, resolved.eval_env.make, vector=vector)
        judged_on = "".join(digests_of(evaluation, snapshots)["parts"].values())
    else:
        judged_on = None
    return digests_of(parts, snapshots) | {
        "tables": env_tables(resolved.env_name, resolved.make_env, vector=vector) if resolved.has_env else {},
        "eval_env": judged_on,
        "callbacks": CodeReader().digest(callbacks) if callbacks else None,
    }


def env_tables(name: str, make: EnvMaker, *, vector: bool) -> dict[str, str]:
    """Of the numbers that a user's env holds once it is built, and may have read from a file."""
    factory = env_parts(name, make, vector=vector)[name][0]
    if not (is_users(getattr(factory, "func", factory)) and (first := _tables(make, vector, seed=0))):
        return {}
    second = _tables(make, vector, seed=1)
    same = [key for key, table in first.items() if key in second and table.digest == second[key].digest]
    return {f"the table {key} of {name}": first[key].digest for key in same}


def _tables(make: EnvMaker, vector: bool, seed: int) -> dict[str, Snapshot]:
    with GlobalStream(seed), contextlib.closing(make.vector(1, seed) if vector else make()) as env:
        core = wrappers.core(next(iter(wrappers.sub_envs(env) or [env])))
        attributes = getattr(core, "__dict__", {}) if is_users(type(core)) else {}
        return {key: snapshot(value, key) for key, value in attributes.items() if _is_table(value)}


def _is_table(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        is_numbers = len(value) >= _SMALLEST_TABLE and all(isinstance(item, (int, float)) for item in value)
        return len(set(value)) > 1 if is_numbers else any(map(_is_table, value[:1]))
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value.size >= _SMALLEST_TABLE and value.min() != value.max()
    return type(value).__name__ in ("DataFrame", "Series")


def edited(before: Digests | None, now: Digests) -> list[str]:
    """The names of the parts that both have, and that differ."""
    if before is None:
        return []
    pairs = [(before.get("tables", {}), now.get("tables", {}))]
    if before["python"] == now["python"]:
        are_alike = before.get("version") == now.get("version")
        old, new = (code["parts"] if are_alike else code.get("version_1", code["parts"]) for code in (before, now))
        pairs.insert(0, (old, new))
    return [name for old, new in pairs for name, digest in new.items() if old.get(name, digest) != digest]


def described(name: str) -> str:
    return name if name.startswith(("the table ", "the registration ")) else f"the code or data of {name}"


def has_other_eval_env(before: Digests | None, now: Digests) -> bool:
    if before is None or before["python"] != now["python"]:
        return False
    return before.get("eval_env", now["eval_env"]) != now["eval_env"]


def likeness(code: Digests | None) -> Hashable:
    """Equal for runs of the same code and data."""
    if code is None:
        return None
    return code["python"], code.get("eval_env"), tuple(sorted((code["parts"] | code.get("tables", {})).items()))


def has_same_callbacks(before: Digests | None, now: Digests) -> bool:
    if before is None or before["python"] != now["python"]:
        return now["callbacks"] is not None
    return before["callbacks"] == now["callbacks"]

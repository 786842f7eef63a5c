"""The settings that decide a network's inputs, which a job takes over with another job's weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.folder import JobFolder, read_whole
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.stores.parameters import is_url
from parmod.utils import archive, caller, nest
from parmod.utils.errors import UsageError, unknown
from parmod.utils.spaces import Encoding

_NORMALIZE = "normalize_obs"


@dataclass(frozen=True)
class Source:
    """The last checkpoint of the job that `init_from` names."""

    path: str
    parts: list[str]  # attribute paths; none stands for whole modules
    origins: dict[str, str]  # for each scope that takes weights, the other job's
    manifest: dict[str, Any]
    files: Mapping[str, bytes]

    @classmethod
    def open(cls, source: str, resolved: ResolvedJob) -> "Source":
        """`source` is DIR for every scope that both jobs have, DIR:SCOPE, or DIR:SCOPE/PATH,..."""
        templates = [module.copy_of for module in resolved.modules.values() if module.copy_of]
        path, scope, parts = _split(source, [*resolved.modules, *templates])
        checkpoint, files = read_whole(JobFolder.to_read(path), best=False)
        stored = checkpoint.manifest["settings"]["modules"]
        origins = {name: name for name in stored if name in resolved.modules}
        players = {agent: name for name, module in stored.items() for agent in module.get("agents", ())}
        for name, module in resolved.modules.items():  # a policy of another name starts from whatever played its agents
            origin = players.get(module.agents[0], module.copy_of) if module.agents else None
            if name not in stored and origin in stored:
                origins[name] = origin
        shared = list(dict.fromkeys(origins.values()))
        if not shared or (scope and scope not in shared):
            kind = f"scope for {caller.option('init_from')}:"
            raise UsageError(unknown(kind, scope or next(iter(stored)), shared or resolved.modules))
        chosen = {name: origin for name, origin in origins.items() if scope in ("", origin)}
        return cls(path, parts, chosen, checkpoint.manifest, files)

    def saved(self, scope: str) -> dict[str, Any]:
        """The module that this job's `scope` starts from."""
        return migrate.module_state(archive.from_bytes(self.files[f"{self.origins[scope]}.npz"]))

    def config(self, scope: str) -> dict[str, Any]:
        return self.manifest["settings"]["modules"][self.origins[scope]]["config"]

    def other_encoding(self, resolved: ResolvedJob) -> Encoding | None:
        """The other job's `obs_encoding`, if this job's would give its networks other inputs."""
        encoding = self.manifest["settings"]["flags"]["obs_encoding"]
        specs = [resolved.modules[scope].spec or resolved.spec for scope in self.origins]
        spaces = [space for spec in specs for space in nest.leaves(spec.with_obs_encoding("bounds").obs)]
        differs = encoding != resolved.flags.obs_encoding and any(space.is_read_by_bounds for space in spaces)
        return encoding if differs else None


def _split(source: str, scopes: Collection[str]) -> tuple[str, str, list[str]]:
    """The other job's place, the scope if one is named, and the attribute paths within it."""
    path, colon, tail = source.rpartition(":")
    scope, _, paths = tail.strip().partition("/")
    if not colon or Path(source).exists() or (is_url(source) and scope not in scopes):
        return source, "", []
    return path, scope, [part.strip().removeprefix(f"{scope}/") for part in paths.split(",") if part.strip()]


def with_inputs_of(init_from: str, job: JobSpec, resolved: ResolvedJob) -> ResolvedJob:
    """With the other job's `obs_encoding`, and with its `normalize_obs` unless that was given."""
    source = Source.open(init_from, resolved)
    if encoding := source.other_encoding(resolved):
        resolved = resolve(job, flags=replace(resolved.flags, obs_encoding=encoding))
    modules = dict(resolved.modules)
    for scope in source.origins:
        module = modules[scope]
        has_floats = any(space.dtype == np.float32 for space in nest.leaves((module.spec or resolved.spec).obs))
        if has_floats and hasattr(module.config, _NORMALIZE) and _NORMALIZE not in module.given:
            inherited = {_NORMALIZE: source.config(scope).get(_NORMALIZE, False)}
            modules[scope] = replace(module, config=replace(module.config, **inherited))
    return replace(resolved, modules=modules)

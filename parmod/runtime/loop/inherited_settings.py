"""The settings that decide a network's inputs and shape, which a job takes over with another job's weights."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints import migrate
from parmod.runtime.checkpoints.folder import JobFolder, read_whole
from parmod.runtime.config.resolved import ResolvedJob, resolve
from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import IMPLIED
from parmod.stores.parameters import is_url
from parmod.utils import archive, caller, nest
from parmod.utils.errors import UsageError, unknown
from parmod.utils.spaces import Encoding

_OF_POLICIES = ("hidden", "activation")
_OF_MODELS = ("random_features", "ensemble", "latent_size", "bins")
_OF_CRITICS = ("normalize_reward", "critic_hidden", "layer_norm", "gap_weight")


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

    def needed_settings(self, scope: str, resolved: ResolvedJob) -> dict[str, Any]:
        """Those of the module's settings that must be the other job's for its weights to fit and act alike."""
        module, implied = resolved.modules[scope], self.manifest["settings"].get(IMPLIED, {})
        bases = [implied.get(base.__qualname__, {}) for base in type(module.config).__mro__]
        stored = ChainMap(self.config(scope), *bases)
        state = self.saved(scope)["state"]
        names = _OF_POLICIES + _OF_MODELS + _OF_CRITICS * _brings_critics(state, module.factory)
        needed = {name: stored[name] for name in names if name in stored and not self.parts}
        if any(space.kind == "box" for space in nest.leaves((module.spec or resolved.spec).obs)):
            has_statistics = any(path.startswith("normalizer/") for path in state)
            needed["normalize_obs"] = has_statistics and stored.get("normalize_obs", False)
        known = {name: value for name, value in needed.items() if hasattr(module.config, name)}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}

    def other_encoding(self, resolved: ResolvedJob) -> Encoding | None:
        """The other job's `obs_encoding`, if this job's would give its networks other inputs."""
        encoding = self.manifest["settings"]["flags"]["obs_encoding"]
        specs = [resolved.modules[scope].spec or resolved.spec for scope in self.origins]
        spaces = [space for spec in specs for space in nest.leaves(spec.with_obs_encoding("bounds").obs)]
        differs = encoding != resolved.flags.obs_encoding and any(space.is_read_by_bounds for space in spaces)
        return encoding if differs else None


def _brings_critics(state: Collection[str], factory: Any) -> bool:
    """An agent that is made for datasets hands only its policy to one that is not."""
    from parmod.agents.offline.cloned_policy import MARK  # it imports TensorFlow

    has_critics = any(path.startswith("critic/") for path in state)
    return MARK not in state or (has_critics and getattr(factory, "needs_dataset", False))


def _split(source: str, scopes: Collection[str]) -> tuple[str, str, list[str]]:
    """The other job's place, the scope if one is named, and the attribute paths within it."""
    path, colon, tail = source.rpartition(":")
    scope, _, paths = tail.strip().partition("/")
    if not colon or Path(source).exists() or (is_url(source) and scope not in scopes):
        return source, "", []
    return path, scope, [part.strip().removeprefix(f"{scope}/") for part in paths.split(",") if part.strip()]


def with_inputs_of(init_from: str, job: JobSpec, resolved: ResolvedJob) -> ResolvedJob:
    """With the other job's `obs_encoding`, and with those settings that its weights need, unless they were given."""
    source = Source.open(init_from, resolved)
    if encoding := source.other_encoding(resolved):
        resolved = resolve(job, flags=replace(resolved.flags, obs_encoding=encoding))
    modules = dict(resolved.modules)
    for scope in source.origins:
        module = modules[scope]
        taken = {
            name: value for name, value in source.needed_settings(scope, resolved).items() if name not in module.given
        }
        modules[scope] = replace(module, config=replace(module.config, **taken))
    return replace(resolved, modules=modules)

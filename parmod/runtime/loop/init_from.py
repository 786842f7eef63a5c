"""Starts a new job's modules from another job's weights."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from parmod.envs.snapshots import normalises_observations
from parmod.envs.stored_spaces import spec_from
from parmod.runtime.checkpoints.folder import JobFolder, read_whole
from parmod.runtime.checkpoints.format import JOB_FILE
from parmod.runtime.config.eval_env import require_same_spaces
from parmod.runtime.loop.hosts import HostGroup
from parmod.stores.parameters import is_url, redact
from parmod.utils import archive, caller, nest
from parmod.utils.errors import StateError, UsageError, unknown
from parmod.utils.spaces import Spec

logger = logging.getLogger(__name__)


def _split(source: str, scopes: Collection[str]) -> tuple[str, str, list[str]]:
    """The other job's place, the scope if one is named, and the attribute paths within it."""
    path, colon, tail = source.rpartition(":")
    scope, _, paths = tail.strip().partition("/")
    if not colon or Path(source).exists() or (is_url(source) and scope not in scopes):
        return source, "", []
    return path, scope, [part.strip().removeprefix(f"{scope}/") for part in paths.split(",") if part.strip()]


def _require_same_spaces(path: str, stored: dict[str, Any], spec: Spec) -> None:
    """A job without an env may have guessed other bounds, by which its actions are scaled."""
    try:
        require_same_spaces(redact(path), spec_from(stored, 1, None, spec._encoding), spec)
    except UsageError as error:
        raise UsageError(f"{error} Name the env when you train on the dataset.") from None


def initialise_from(hosts: HostGroup, source: str) -> dict[str, Any]:
    """`source` is DIR for every scope that both jobs have, DIR:SCOPE, or DIR:SCOPE/PATH,... Returns what was taken."""
    resolved = hosts.placement.resolved
    path, scope, parts = _split(
        source, [*hosts.learners, *(own.copy_of for own in resolved.modules.values() if own.copy_of)]
    )
    checkpoint, states = read_whole(JobFolder.to_read(path), best=False)
    manifest = checkpoint.manifest
    theirs = list(manifest["settings"]["modules"])
    origins = {name: name for name in theirs if name in hosts.learners}
    players = {agent: name for name, own in manifest["settings"]["modules"].items() for agent in own.get("agents", ())}
    for name, own in resolved.modules.items():  # a policy of another name starts from whatever played its agents
        if own.agents and name not in theirs and (origin := players.get(own.agents[0], own.copy_of)) in theirs:
            origins[name] = origin
    shared = list(dict.fromkeys(origins.values()))
    if not shared or (scope and scope not in shared):
        raise UsageError(
            unknown(f"scope for {caller.option('init_from')}:", scope or theirs[0], shared or hosts.learners)
        )
    encoding = manifest["settings"]["job"].get("obs_encoding", "bytes")
    spaces = [replace(space, encoding="bounds") for space in nest.leaves(resolved.spec.obs)]
    if encoding != resolved.config.obs_encoding and any(space.is_read_by_bounds for space in spaces):
        logger.warning(
            "%s saw other inputs than this job will. To keep them, add %s.",
            path,
            caller.assignment("obs_encoding", encoding),
        )
    if parts and normalises_observations(archive.from_bytes(states[JOB_FILE])["env_statistics"]):
        logger.warning("%s had NormalizeObservation around its env, whose statistics do not carry over.", redact(path))
    scopes = [name for name, origin in origins.items() if scope in ("", origin)]
    for name in scopes:
        saved = archive.from_bytes(states[f"{origins[name]}.npz"])
        if manifest.get("dataset") and not parts and name == resolved.acting_scope:
            _require_same_spaces(path, archive.from_bytes(states[JOB_FILE])["spaces"], resolved.spec)
        try:
            hosts.call_learner(
                name, "init_from", saved, parts, manifest["settings"]["modules"][origins[name]]["config"]
            )
        except StateError as error:
            advice = "" if parts else f" To take only a part, name it, as in {redact(path)}:{name}/encoder."
            raise StateError(f"{error}{advice}") from error
    return {"source": source, "scopes": scopes} | {key: manifest[key] for key in ("id", "env_steps", "digest")}

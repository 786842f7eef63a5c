"""Starts a new job's modules from another job's weights."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.folder import JobFolder, read_whole
from parmod.runtime.loop.hosts import HostGroup
from parmod.stores.parameters import is_url
from parmod.utils import archive, caller, nest
from parmod.utils.errors import UsageError, unknown

logger = logging.getLogger(__name__)


def initialise_from(hosts: HostGroup, source: str) -> dict[str, Any]:
    """`source` is DIR, for every scope that both jobs have, or DIR:scope for one. Returns what was taken."""
    path, scope = source, ""
    if ":" in source and not (Path(source).exists() or is_url(source)):
        path, _, scope = source.rpartition(":")
    checkpoint, states = read_whole(JobFolder.to_read(path), best=False)
    manifest, resolved = checkpoint.manifest, hosts.placement.resolved
    theirs = list(manifest["settings"]["modules"])
    shared = [name for name in theirs if name in hosts.learners]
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
    scopes = [scope] if scope else shared
    for name in scopes:
        hosts.call([hosts.learners[name]], "init_from", archive.from_bytes(states[f"{name}.npz"]))
    return {"source": source, "scopes": scopes} | {key: manifest[key] for key in ("id", "env_steps", "digest")}

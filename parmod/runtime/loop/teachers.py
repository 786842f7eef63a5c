"""Tells apart the jobs that others take their first weights from."""

import json
from collections.abc import Mapping
from typing import Any

from parmod.runtime.config.spec import JobSpec
from parmod.runtime.config.stored_settings import learning_settings
from parmod.system.files import sha256_of_bytes


def teacher_digest(manifest: Mapping[str, Any]) -> str:
    """The same for checkpoints whose training differed only in its seeds."""
    stored, origin = manifest["settings"], manifest["init_from"] or {}
    settings = {key: value for key, value in learning_settings(stored).items() if key not in ("seed", "threads")}
    facts = [JobSpec.identity_of(stored), settings, manifest["env_steps"], manifest["code"].get("parts")]
    facts += [manifest["dataset"], origin.get("teacher") or origin.get("digest")]
    return sha256_of_bytes(json.dumps(facts, sort_keys=True).encode())[:16]

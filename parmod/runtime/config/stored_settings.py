"""A job's settings in the form that is written down: flattened, completed and compared."""

from collections.abc import Iterator, Mapping
from typing import Any

from parmod.runtime.config.job_config import AFFECT_LEARNING, JobConfig
from parmod.stores.parameters import is_url, redact
from parmod.utils import secrets, settings

Stored = dict[str, Any]  # {"env": name, "job": {...}, "modules": {scope: {"name": name, "config": {...}}}}


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if settings.is_table(value) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _with_copies_joined(modules: Mapping[str, Any]) -> dict[str, Any]:
    """What all copies of a module have in common goes under that module's scope, as it would be given."""
    template = next((own["copy_of"] for own in modules.values() if "copy_of" in own), None)
    copies = {scope: own for scope, own in modules.items() if own.get("copy_of", scope) == template}
    if not copies:
        return dict(modules)
    first = next(iter(copies.values()))
    common = {
        key: value
        for key, value in first["config"].items()
        if all(own["config"][key] == value for own in copies.values())
    }
    rest = {
        scope: {"config": {key: value for key, value in own["config"].items() if key not in common}}
        for scope, own in copies.items()
    }
    joined = {"name": first["name"], "config": common | rest.get(str(template), {"config": {}})["config"]}
    return dict(modules) | rest | {str(template): joined}


def flat_settings(stored: Stored) -> dict[str, Any]:
    """All of a job's settings, by the keys that --set takes, and its `env` and its modules' names by scope."""
    stored = without_secrets(stored)
    own, stored = (
        settings.completed(JobConfig, stored["job"]),
        stored | {"modules": _with_copies_joined(stored["modules"])},
    )
    flat = {"env": stored["env"]} | {
        scope: module["name"] for scope, module in stored["modules"].items() if "name" in module
    }
    flat |= flatten(own)
    for scope, module in stored["modules"].items():
        for key, value in flatten(module["config"]):
            is_bare = scope == "agent" and key.partition(".")[0] not in {*own, *stored["modules"], "env"}
            flat[key if is_bare else f"{scope}.{key}"] = value
    return {key: settings.from_stored(value) for key, value in flat.items() if value != {}}


def completed(stored: Stored, classes: Mapping[str, Any]) -> Stored:
    modules = {
        scope: own | {"config": settings.completed(classes[scope], own["config"])}
        for scope, own in stored["modules"].items()
        if scope in classes
    }
    return stored | {"job": settings.completed(JobConfig, stored["job"]), "modules": modules}


def without_secrets(stored: Stored) -> Stored:
    """A store's URL just loses them, so that it works with $PARMOD_STORE_PASSWORD."""
    places = {key: redact(url) for key in ("store", "policy_store") if (url := stored["job"].get(key))}
    modules = {
        scope: module | {"config": secrets.hidden(module["config"])} for scope, module in stored["modules"].items()
    }
    return stored | {"job": secrets.hidden(stored["job"]) | places, "modules": modules}


def without_folders(stored: Stored) -> Stored:
    """For what leaves this machine, where the path of a store that is a folder would mean nothing."""
    folders = [key for key in ("store", "policy_store") if not is_url(stored["job"].get(key) or "")]
    return stored | {"job": stored["job"] | dict.fromkeys(folders)}


def learning_settings(stored: Stored) -> dict[str, Any]:
    own = {key: value for key, value in stored["job"].items() if key in AFFECT_LEARNING}
    modules = stored["modules"].items()
    return own | {f"{scope}.{key}": value for scope, module in modules for key, value in module["config"].items()}


def learning_changes(old: Stored, new: Stored) -> dict[str, tuple[Any, Any]]:
    """The old and new values of each setting that differs and affects learning."""
    before, after = learning_settings(without_secrets(old)), learning_settings(without_secrets(new))
    return {key: (before[key], value) for key, value in after.items() if before.get(key, value) != value}

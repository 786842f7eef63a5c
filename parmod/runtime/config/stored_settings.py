"""A job's settings in the form that is written down: flattened, completed and compared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from parmod.runtime.config.job_config import AFFECT_LEARNING
from parmod.stores.parameters import is_url, redact
from parmod.utils import secrets, settings

# {"env": name, "job": {...}, "modules": {scope: {"name": name, "config": {...}}}, "flags": {...}, "strict": bool}
Stored = dict[str, Any]
IMPLIED = "implied"  # in an old job's settings: by Config class, the values of the built-in settings that it lacks


@dataclass(frozen=True)
class Flags:
    """How a job's policies read their env. They are no settings: only an old job has other values than these."""

    obs_encoding: Literal["bounds", "bytes"] = "bounds"  # bytes only divides uint8 by 255
    action_masks: Literal["auto", "info"] = "auto"  # info takes masks only from the info of an env whose reset has one


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if settings.is_table(value) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _with_copies_joined(modules: Mapping[str, Any]) -> dict[str, Any]:
    """What all copies of a module have in common goes under that module's scope, as it would be given."""
    template = next((module["copy_of"] for module in modules.values() if "copy_of" in module), None)
    copies = {scope: module for scope, module in modules.items() if module.get("copy_of", scope) == template}
    if not copies:
        return dict(modules)
    first = next(iter(copies.values()))
    common = {
        key: value
        for key, value in first["config"].items()
        if all(copy["config"][key] == value for copy in copies.values())
    }
    rest = {
        scope: {"config": {key: value for key, value in copy["config"].items() if key not in common}}
        for scope, copy in copies.items()
    }
    joined = {"name": first["name"], "config": common | rest.get(str(template), {"config": {}})["config"]}
    return dict(modules) | rest | {str(template): joined}


def flat_settings(stored: Stored) -> dict[str, Any]:
    """All of a job's settings, by the keys that --set takes, with its `env`, its modules' names and any old flags."""
    stored = without_secrets(stored)
    job, modules = stored["job"], _with_copies_joined(stored["modules"])
    flat = {"env": stored["env"]} | {scope: module["name"] for scope, module in modules.items() if "name" in module}
    flat |= flatten(job)
    flat |= {name: value for name, value in stored["flags"].items() if value != getattr(Flags, name, None)}
    for scope, module in modules.items():
        for key, value in flatten(module["config"]):
            is_bare = scope == "agent" and key.partition(".")[0] not in {*job, *modules, "env"}
            flat[key if is_bare else f"{scope}.{key}"] = value
    return {key: settings.from_stored(value) for key, value in flat.items() if value != {}}


def completed(stored: Stored, classes: Mapping[str, Any]) -> Stored:
    """With values for the settings that the modules' Config `classes` have gained since."""
    modules = {
        scope: module | {"config": settings.completed(classes[scope], module["config"], stored.get(IMPLIED, {}))}
        for scope, module in stored["modules"].items()
        if scope in classes
    }
    return stored | {"modules": modules}


def without_secrets(stored: Stored) -> Stored:
    """Hides secrets. A store's URL just loses them, so that it works with $PARMOD_STORE_PASSWORD."""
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
    job = {key: value for key, value in stored["job"].items() if key in AFFECT_LEARNING} | stored["flags"]
    modules = stored["modules"].items()
    return job | {f"{scope}.{key}": value for scope, module in modules for key, value in module["config"].items()}


def learning_changes(old: Stored, new: Stored) -> dict[str, tuple[Any, Any]]:
    """The old and new values of each setting that differs and affects learning."""
    before, after = learning_settings(without_secrets(old)), learning_settings(without_secrets(new))
    return {key: (before[key], value) for key, value in after.items() if before.get(key, value) != value}

"""Gets back the secrets that a job's stored settings lack, or asks for them."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from parmod.utils import caller, secrets, settings
from parmod.utils.errors import UsageError


def _variable_for(path: str) -> str:
    return "PARMOD_SECRET_" + re.sub(r"\W", "_", path.rpartition(".")[2]).upper()


def revealed(stored: Mapping[str, Any], given: Callable[[str], Any], prefix: str = "") -> dict[str, Any]:
    """Each secret is what is `given` for its dotted path, if the rest of that matches, or else its variable."""
    whole = dict(stored)
    for key, value in stored.items():
        if settings.is_table(value):
            whole[key] = revealed(value, given, f"{prefix}{key}.")
        elif any(secrets.lacking(value, key)):
            candidate = given(prefix + key)
            fits = settings.from_stored(secrets.hidden(candidate, key)) == settings.from_stored(value)
            whole[key] = candidate if fits else os.environ.get(_variable_for(key), value)
    return whole


def require(values: Any, name: str) -> None:
    """Refuses settings that are about to be used if one of them is a secret that was not given again."""
    if path := next(secrets.lacking(values, name), None):
        how = caller.either(f"with --set {path}=..., through the job's script", "as a setting, through job=")
        raise UsageError(f"{path} is secret, so it was not stored. Give it again {how}, or in ${_variable_for(path)}.")

"""Names a study's runs, and so their folders, after their values."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from parmod.utils.secrets import HIDDEN, hidden
from parmod.utils.settings import guess_value

_LONGEST_NAME = 120  # bytes, of the 255 that a file system allows


def labels_of(key: str, values: list[Any]) -> list[Any]:
    """What stands for each value in names. Those that differ only in their secrets are numbered."""
    shown = [_spelled(hidden(guess_value(str(value)), key)) for value in values]
    uses = Counter(shown)
    return [
        text.replace(HIDDEN, f"secret{number if uses[text] > 1 else ''}") if HIDDEN in text else value
        for number, (value, text) in enumerate(zip(values, shown, strict=True), 1)
    ]


def run_name(values: Mapping[str, Any]) -> str:
    """A name such as "lr=0.001,seed=0", whatever the order of the flags and however a number is spelled."""
    pairs = [
        (key, _spelled(guess_value(str(values[key])))) for key in sorted(values, key=lambda key: (key == "seed", key))
    ]
    exact = ",".join(f"{key}={text}" for key, text in pairs)
    safe = ",".join("=".join(re.sub(r"[^\w.+-]", "_", part) for part in pair) for pair in pairs).lstrip(".-")
    if safe == exact and len(safe.encode()) <= _LONGEST_NAME:
        return safe
    head = safe.rpartition(",")[0].encode()[:_LONGEST_NAME].decode(errors="ignore")
    return f"{head}~{hashlib.sha256(repr(pairs[:-1]).encode()).hexdigest()[:8]},seed={values['seed']}"


def _spelled(value: Any) -> str:
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return "x".join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)

"""Keeps secrets out of an env's saved state, and puts the live env's back in.

Settings hide only the secret part of a text. Here the whole text goes, since the live env's value replaces it whole.
"""

from collections import deque
from typing import Any

import numpy as np

from parmod.envs.restore.plain_values import CONTAINERS, container_like
from parmod.utils import secrets


def concealed(value: Any, name: str = "") -> Any:
    """Plain data with HIDDEN in the place of each text that holds a noted secret, or has the form or name of one.

    A list's name says nothing of its items: `tokens` may be words.
    """
    if isinstance(value, dict):
        return {concealed(key): concealed(item, key if isinstance(key, str) else "") for key, item in value.items()}
    if isinstance(value, CONTAINERS):
        return container_like(value, map(concealed, value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU":
        return value if concealed(value.tolist()) == value.tolist() else secrets.HIDDEN
    if not isinstance(value, (str, bytes)):
        return value
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return secrets.HIDDEN if secrets.HIDDEN in secrets.hidden(secrets.scrubbed(text), name) else value


def is_concealed(value: Any) -> bool:
    """Whether any text in the data is HIDDEN."""
    if isinstance(value, CONTAINERS):
        return any(map(is_concealed, (*value, *value.values()) if isinstance(value, dict) else value))
    return isinstance(value, str) and value == secrets.HIDDEN


def revealed(stored: Any, live: Any) -> Any:
    """`stored`, with each secret taken from the same place in what the env holds now, if there is one."""
    if isinstance(stored, str) and stored == secrets.HIDDEN and isinstance(live, (str, bytes, np.ndarray)):
        return live
    if isinstance(stored, dict) and isinstance(live, dict):
        return {key: revealed(item, live.get(key)) for key, item in stored.items()}
    if isinstance(stored, (list, tuple, deque)) and isinstance(live, (list, tuple, deque)):
        return container_like(stored, map(revealed, stored, [*live, *[None] * len(stored)]))
    return stored

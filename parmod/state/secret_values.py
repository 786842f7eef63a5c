"""Keeps the secrets that a module was built with out of its saved state, and puts today's back in."""

import re
from collections.abc import Callable
from typing import Any

from parmod.state.leaves import DataLeaf
from parmod.state.walker import SECRETS, StateTree
from parmod.utils import secrets

_PLACEHOLDER = re.compile(r"<secret of ([^<>]+)>")


def remember(module: Any, tree: StateTree, config: Any) -> None:
    """Those of its settings, and of its attributes as they are built, each by where it was found."""
    places = {path: leaf.value for path, leaf in tree.leaves.items() if isinstance(leaf, DataLeaf)}
    places |= {f"setting {name}": value for name, value in getattr(config, "__dict__", {}).items()}
    found = {
        f"{place} {number}": secret
        for place, value in places.items()
        for number, secret in enumerate(secrets.found(value, re.split("[/ ]", place)[-1]))
    }
    if found:
        secrets.note(list(found.values()), "password")
        vars(module)[SECRETS] = found


def concealed(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    labels = {secret: label for label, secret in vars(module).get(SECRETS, {}).items()}
    if not labels:
        return state
    pattern = re.compile("|".join(map(re.escape, sorted(labels, key=len, reverse=True))))
    return _map_texts(state, lambda text: pattern.sub(lambda match: f"<secret of {labels[match[0]]}>", text))


def revealed(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    if not (found := vars(module).get(SECRETS)):
        return state
    return _map_texts(state, lambda text: _PLACEHOLDER.sub(lambda match: found.get(match[1], match[0]), text))


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if type(value) is dict:
        return {key: _map_texts(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_texts(item, change) for item in value)
    return change(value) if type(value) is str else value

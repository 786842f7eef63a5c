"""Reads TOML, YAML and JSON settings, however an editor saved them, and writes TOML."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from parmod.system.files import atomic_file
from parmod.utils.errors import UsageError
from parmod.utils.limits import NESTING
from parmod.utils.nest import map_nest
from parmod.utils.settings import NONE, EmptyTable, Untyped, guess_value, require_shallow, scalar

MAX_BYTES = 1_000_000
_YAML_TAG = "tag:yaml.org,2002:"
_COUNT = r"\d[\d_.]*[kKmMgG]"
_JSON_TEXT = r'"(?:[^"\\]|\\.)*"'
_TOML_TEXT = rf"""#.*|\"{{3}}[\s\S]*?\"{{3}}|'{{3}}[\s\S]*?'{{3}}|'[^'\n]*'|{_JSON_TEXT}"""
_DEEP_TOML_KEY = rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{NESTING + 1}}}[=\].]"""


def read_settings(path: Path) -> dict[str, Any]:
    parsers = {".toml": _parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json}
    if path.suffix.lower() not in parsers:
        raise UsageError(f"{path}: a settings file must end in {', '.join(parsers)}.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is over 1 MB, which is too large for a settings file")
        text = data.decode(json.detect_encoding(data))
        table = parsers[path.suffix.lower()](re.sub(r"\r\n?", "\n", text))
        if isinstance(table, dict):
            require_shallow(table)
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}: line {number} is not {error.encoding.upper()}; save the file as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except RecursionError as error:
        raise UsageError(f"{path}: it is nested too deeply.") from error
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " The file has no-break spaces, which YAML reads as letters." if "\xa0" in text else ""
        raise UsageError(f"{path}: {line}{error.problem}.{hint}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"{path}: {str(error).removesuffix('.')}.") from error
    if not isinstance(table, dict):
        raise UsageError(f"{path} must hold a table of names and values.")
    return {name: EmptyTable() if value == {} else value for name, value in table.items()}


def write_settings(path: Path, table: dict[str, Any]) -> None:
    """`table` holds values in their stored form."""
    with atomic_file(path) as file:
        tomli_w.dump(map_nest(lambda value: NONE if value is None else value, table), file)


def _with_counts_spelled_out(text: str, skipped: str, count: str) -> str:
    """Neither TOML nor JSON has 100k."""
    return re.sub(f"{skipped}|({count})", lambda match: str(guess_value(match[1])) if match[1] else match[0], text)


def _parse_toml(text: str) -> Any:
    if deep := re.search(_DEEP_TOML_KEY, text):  # tomllib's time and memory grow with the square of a key's depth
        number = text.count("\n", 0, deep.start()) + 1
        raise ValueError(f"line {number}: the key is nested too deeply: over {NESTING} levels")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return tomllib.loads(
            _with_counts_spelled_out(text, _TOML_TEXT, rf"(?<![\w.]){_COUNT}(?=[ \t]*(?:$|[\n,\]}}#]))")
        )


def _parse_json(text: str) -> Any:
    count = rf"(?<![\w.+-])(?:{_COUNT}|\d+(?:_\d+)+)(?![\w.])"
    return json.loads(_with_counts_spelled_out(text, _JSON_TEXT, count), object_pairs_hook=_unique)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} is set twice")
        table[key] = value
    return table


class _Loader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        has_tag = self.peek_event().tag is not None
        node: Any = super().compose_scalar_node(anchor)
        node.has_tag = has_tag
        return node


def _yaml_scalar(node: Any, loader: _Loader) -> Any:
    """Unquoted text stays text until its setting's type is known: YAML 1.1 reads 1e-4 as text and 010 as eight."""
    kind, text = node.tag.removeprefix(_YAML_TAG), node.value
    if node.has_tag or node.style or kind == "null":
        try:
            return loader.construct_object(node)
        except (AttributeError, IndexError, KeyError, ValueError):
            raise ValueError(f"line {node.start_mark.line + 1}: {text!r} is no {kind}") from None
    if kind == "bool" or (kind in ("int", "float") and re.match(r"[+-]?(0[xb]|\.inf|\.nan)", text, re.I)):
        return scalar(text, loader.construct_object(node))
    return Untyped(text)


def _parse_yaml(text: str) -> Any:
    loader = _Loader(text.expandtabs(4))
    root = loader.get_single_node()
    budget = MAX_BYTES

    def build(node: yaml.Node) -> Any:
        nonlocal budget
        budget -= 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if budget < 0:
            raise ValueError("its aliases expand to over 1 MB")
        line = f"line {node.start_mark.line + 1}"
        # yaml.dump writes a tuple with that tag, and it is read as a plain list.
        if not node.tag.startswith(_YAML_TAG) or re.search("python(?!/tuple$)|set|omap|pairs|binary", node.tag):
            raise ValueError(f"{line}: the tag {node.tag} is not allowed")
        if isinstance(node, yaml.ScalarNode):
            return _yaml_scalar(node, loader)
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        merged: dict[Any, Any] = {}
        entries: dict[Any, Any] = {}
        for key, item in node.value:
            name: Any = str(build(key))
            value = build(item)
            if node is not root and key.tag.endswith((":int", ":float")):
                name = guess_value(name)
            if name in entries:
                raise ValueError(f"line {key.start_mark.line + 1}: {name!r} is set twice")
            if name != "<<":
                entries[name] = value
                continue
            for table in value if isinstance(value, list) else [value]:
                if not isinstance(table, dict):
                    raise ValueError(f"{line}: << takes a table")
                merged = table | merged
        return merged | entries

    return {} if root is None else build(root)

"""The attributes of an env, its wrappers and their helper objects that have changed since they were built."""

import copy
import enum
import random
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from parmod.envs.restore.owners import find_owners, is_users_class, left_out
from parmod.envs.restore.plain_values import CONTAINERS, SCALARS, NotPlainError, copied, fingerprint
from parmod.envs.restore.redaction import concealed, is_concealed, revealed
from parmod.system.sources import is_users
from parmod.utils import secrets, wrappers
from parmod.utils.seeding import pack_python_rng, unpack_python_rng

_START_BYTES, _CHECKPOINT_BYTES = 256 * 1024, 4 * 1024**2  # for one attribute
_MAX_DEPTH, _MAX_ITEMS = 4, 1_000  # deeper or longer containers are more likely data than state
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_DATA_KINDS = ("value", "mutated")
_RNGS = (np.random.Generator, np.random.RandomState, random.Random)


class Doubt(str):
    """Names what a restore did not bring back. Unlike a failed restore, it lets the episode go on."""


class Entry(NamedTuple):
    """One saved attribute.

    A "value" replaces the attribute. "mutated" is written into the object that the env was built with, which others may
    share. "owner" is the path of a helper object. A "checksum" only shows a change, and cannot be written back.
    """

    kind: str  # value, mutated, rng, enum, owner or checksum
    content: Any


Entries = dict[str, Entry]  # by path, such as "Maze.curriculum.level"


def _rng_state(rng: Any) -> Any:
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return pack_python_rng(rng.getstate()) if isinstance(rng, random.Random) else rng.get_state()


def _with_rng_state(rng: Any, state: Any) -> Any:
    """Sets the state, in `rng` itself if it is of the right kind, since others may share it."""
    if isinstance(state, dict):
        kind = _BIT_GENERATORS[state["bit_generator"]]
        rng = rng if isinstance(getattr(rng, "bit_generator", None), kind) else np.random.Generator(kind())
        rng.bit_generator.state = state
    elif isinstance(state[0], str):
        rng = rng if isinstance(rng, np.random.RandomState) else np.random.RandomState()
        rng.set_state(state)
    else:
        rng = rng if isinstance(rng, random.Random) else random.Random()
        rng.setstate(unpack_python_rng(state))
    return rng


def _checksum(value: Any, depth: int = 0) -> int:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if isinstance(value, (int, float, np.number, np.bool_, str, bytes)):
        return zlib.crc32(repr(value.item() if isinstance(value, np.generic) else value).encode())
    if type(value) in _RNGS:
        value = value.getstate() if isinstance(value, random.Random) else _rng_state(value)
    elif hasattr(value, "__dict__") and is_users(type(value)):
        value = vars(value)
    if not isinstance(value, CONTAINERS) or depth == _MAX_DEPTH:
        return 0
    items = list(value.values() if isinstance(value, dict) else value) if len(value) <= _MAX_ITEMS else [len(value)]
    parts = [_checksum(item, depth + 1) for item in items]
    return zlib.crc32(repr(sorted(parts) if isinstance(value, (set, frozenset)) else parts).encode())


def _fill(target: Any, content: Any) -> bool:
    """Overwrites the array or container `target` in place. Returns whether `content` fitted."""
    if isinstance(target, np.ndarray) and isinstance(content, np.ndarray):
        if fits := (target.shape, target.dtype) == (content.shape, content.dtype) and target.flags.writeable:
            target[...] = content
        return fits
    if not (isinstance(content, (dict, list, set, deque)) and isinstance(target, type(content))):
        return False
    target.clear()
    if isinstance(target, dict):
        for key, item in dict(content).items():  # a Counter's update would add
            target[key] = item
    elif isinstance(target, set):
        target.update(content)
    else:
        target.extend(content)
    return True


class Attributes:
    """Tracks them at two moments: before the episode's reset, which a replay starts from, and now.

    `layers` are the env's wrappers and the env itself, where those are not Gymnasium's.
    """

    def __init__(self, env: Any, layers: list[Any] | None = None) -> None:
        self._owners = find_owners(layers or list(wrappers.layers(env)))
        self._paths = {id(owner): path for path, owner in self._owners.items()}
        self._prefixed_owners = [(f"{path}.", owner, left_out(owner)) for path, owner in self._owners.items()]
        self._originals = self._values()
        self._not_copied: set[str] = set()  # too large to copy at every reset, or no plain data
        self._as_built = self._capture()
        self._fingerprints = {path: self._fingerprint(path, value) for path, value in self._originals.items()}
        self._captured = self._as_built
        self._start: Entries | None = None  # a checkpoint's, until the next reset
        self._latest: Entries = {}
        self._saved_owners: list[str] = []  # a wrapper may have been added since the checkpoint
        for path, value in self._originals.items():
            if isinstance(value, (str, bytes)) or (isinstance(value, dict) and path not in self._not_copied):
                secrets.note(value, path)  # it may come from an environment variable, and be copied under another name

    def __bool__(self) -> bool:
        return bool(self._owners)

    def _values(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, owner, skipped in self._prefixed_owners
            for name, value in vars(owner).copy().items()
            if name not in skipped
        }

    def note_start(self) -> None:
        """Call it before each reset."""
        if self._owners:
            self._captured, self._start = self._capture(), None

    def _capture(self) -> tuple[dict[str, Any], Entries]:
        """The values, and copies of the small ones that can change in place."""
        values, copies = self._values(), {}
        for path, value in values.items():
            if type(value) not in SCALARS and path not in self._not_copied:
                try:
                    copies[path] = self._copy(path, value, _START_BYTES)
                except NotPlainError:
                    self._not_copied.add(path)
        return values, copies

    def _copy(self, path: str, value: Any, max_bytes: int) -> Entry:
        if type(value) in _RNGS:
            return Entry("rng", _rng_state(value))
        if isinstance(value, enum.Enum):
            return Entry("enum", value.name)
        if id(value) in self._paths:
            return Entry("owner", self._paths[id(value)])
        is_original = type(value) not in SCALARS and value is self._originals.get(path)
        return Entry("mutated" if is_original else "value", copied(value, max_bytes))

    def _entry(self, path: str, value: Any) -> Entry:
        try:
            return self._copy(path, value, _CHECKPOINT_BYTES)
        except NotPlainError:
            return Entry("checksum", _checksum(value))

    def _fingerprint(self, path: str, value: Any) -> Any:
        """A value that is equal for equal data. Arrays and containers of any size are not copied for it."""
        if isinstance(value, (np.ndarray, *CONTAINERS)) and not _holds_objects(value):
            return fingerprint(value)
        return fingerprint(self._entry(path, value).content), type(value)

    def _changed(self, values: dict[str, Any], copies: Entries) -> Entries:
        """The attributes that differ from when the env was built. RNGs always count, since they may be unseeded."""
        entries = {}
        for path, value in values.items():
            entry = copies.get(path)
            data = entry.content if entry and entry.kind in _DATA_KINDS else value
            if type(value) in _RNGS or self._fingerprint(path, data) != self._fingerprints.get(path):
                kind, content = entry or self._entry(path, value)
                entries[path] = Entry(kind, concealed(content, path) if kind in _DATA_KINDS else content)
        return entries

    def get_state(self) -> dict[str, Any]:
        latest = self._changed(self._values(), {})
        start = self._changed(*self._captured) if self._start is None else self._start
        same = [path for path, entry in start.items() if fingerprint(entry) == fingerprint(latest.get(path))]
        return {
            "latest": {path: tuple(entry) for path, entry in latest.items()},
            "start": {path: tuple(entry) for path, entry in start.items() if path not in same},
            "same": same,
            "owners": list(self._owners),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Reads a checkpoint. It changes nothing in the env: `rewind` and `restore` do."""
        if "latest" not in state:  # earlier checkpoints hold checksums alone
            self._latest, self._start = {path: Entry("checksum", crc) for path, crc in state.items()}, None
            return
        self._latest = {path: Entry(*entry) for path, entry in state["latest"].items()}
        self._saved_owners = state["owners"]
        self._start = {path: self._latest[path] for path in state["same"]}
        self._start |= {path: Entry(*entry) for path, entry in state["start"].items()}

    @property
    def can_rewind(self) -> bool:
        return bool(self._owners) and self._start is not None

    def rewind(self) -> None:
        """Sets the attributes as they were before the reset of the checkpoint's episode."""
        if self._start is not None:
            self._write(self._start)

    def restore(self) -> list[str]:
        """Sets the attributes as they were at the checkpoint. Returns the paths of those that still differ."""
        if self._start is not None:
            self._write(self._latest)
        return self.differing()

    def differing(self) -> list[str]:
        """The paths of the attributes, in the user's classes, that are not as in the checkpoint."""
        values = self._values()
        return [
            path
            for path, entry in self._latest.items()
            if is_users_class(type(self._owner_and_name(path)[0])) and not self._matches(path, values.get(path), entry)
        ]

    def _owner_and_name(self, path: str) -> tuple[Any, str]:
        owner, _, name = path.rpartition(".")
        return self._owners.get(owner), name

    def _matches(self, path: str, value: Any, entry: Entry) -> bool:
        if entry.kind == "checksum":
            return _checksum(value) == entry.content
        now = self._entry(path, value)
        return now.kind != "checksum" and fingerprint(now.content) == fingerprint(revealed(entry.content, now.content))

    def _write(self, entries: Entries) -> None:
        values = self._values()
        for path, entry in (dict(self._original_entries(values, entries)) | entries).items():
            (owner, name), value = self._owner_and_name(path), values.get(path)
            if owner is None or entry.kind == "checksum" or name in left_out(owner):
                continue
            if path not in values or not self._matches(path, value, entry):
                rebuilt = self._rebuilt(path, value, entry)
                if rebuilt is not value or entry.content is None:
                    vars(owner)[name] = rebuilt

    def _original_entries(self, values: dict[str, Any], changed: Entries) -> Iterator[tuple[str, Entry]]:
        """The original values of attributes that were unchanged at the checkpoint. A replay may change them."""
        for path, original in self._originals.items():
            if path in changed or path.rpartition(".")[0] not in self._saved_owners:
                continue
            if path in self._as_built[1]:
                yield path, self._as_built[1][path]
            elif type(original) in SCALARS and values.get(path) is not original:
                yield path, Entry("value", original)

    def _rebuilt(self, path: str, value: Any, entry: Entry) -> Any:
        """The attribute's restored value, or `value` if the entry no longer fits or lacks a secret."""
        if entry.kind == "rng":
            return _with_rng_state(value, entry.content)
        if entry.kind == "owner":
            return self._owners.get(entry.content, value)
        if entry.kind == "enum":
            return getattr(type(value), "__members__", {}).get(entry.content, value)
        if is_concealed(content := revealed(copy.deepcopy(entry.content), value)):
            return value
        if entry.kind == "mutated" and _fill(self._originals.get(path), content):
            return self._originals[path]
        is_subclass = isinstance(value, (dict, list)) and type(value) not in CONTAINERS  # such as a defaultdict
        if is_subclass and _fill(same_type := copy.copy(value), content):
            return same_type
        return content


def for_another_env(state: dict[str, Any]) -> dict[str, Any]:
    """The state that a new env may take over from this one: all but the RNGs, which must differ."""
    entries = {path: Entry(*entry) for path, entry in state.get("latest", {}).items()}
    latest = {path: Entry("checksum", 0) if entry.kind == "rng" else entry for path, entry in entries.items()}
    return {"latest": latest, "start": {}, "same": [], "owners": state.get("owners", [])}


def _holds_objects(value: Any) -> bool:
    """Whether a container's first item is an object with attributes."""
    if isinstance(value, np.ndarray):
        return False
    items = value.values() if isinstance(value, dict) else value
    return hasattr(next(iter(items), None), "__dict__")

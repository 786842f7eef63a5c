"""Reads Minari's datasets through its storage classes.

Its other ways in build the env of a dataset's `env_spec` where the spaces are missing, which imports what that names.
It would also let Pillow guess the format of an image, and Pillow runs Ghostscript on PostScript.
"""

import contextlib
import io
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import gymnasium as gym
import h5py
import numpy as np

from parmod.datasets.claimed_sizes import require_plausible_size
from parmod.datasets.columns import MASK, PROBABILITY, Rows, Steps, parts_for
from parmod.utils import nest
from parmod.utils.errors import UsageError, import_extra
from parmod.utils.nest import Nest
from parmod.utils.spaces import Spec, has_only_choices, source_of

METADATA, HDF5_FILE = "metadata.json", "main_data.hdf5"
TEAM = "parmod_team"
_EPISODES_AT_ONCE = 50
_COLUMNS_WITH_SPACES = ("observations", "actions")
_UNREADABLE = (OSError, KeyError, ValueError, TypeError, IndexError, AssertionError, NotImplementedError)
_TOO_LARGE = (MemoryError, OverflowError, RecursionError)


def import_minari(module: str = "") -> ModuleType:
    return import_extra(f"minari.{module}".rstrip("."), "minari", "Minari's format")


def local_root() -> Path:
    """Minari's own function for this creates the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser().absolute()


class MinariFolder:
    def __init__(self, data: Path) -> None:
        """`data` is the folder that holds the metadata."""
        self._data, self.name = data, str(data.parent if data.name == "data" else data)
        storage = import_minari("dataset.minari_storage").MinariStorage
        with self._reading(f"{data / METADATA}"):
            self._metadata = dict(storage.read_raw_metadata(data))
        self.states_its_spaces = self._metadata.keys() >= {"observation_space", "action_space"}
        self.team: Any = self._metadata.get(TEAM)  # of a whole multi-agent env: its `agents`, and `takes_turns`

    def read_agents(self, known: list[str]) -> list[str]:
        return []

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except (*_UNREADABLE, *_TOO_LARGE) as error:
            reason = str(error) or "its columns do not have the structure of its spaces"
            raise UsageError(f"Cannot read {what}: {reason}") from error

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        if not self.states_its_spaces:
            raise UsageError(f"{self.name} does not state its spaces, and its env_spec may not run code. Name the env.")
        read = import_minari("serialization").deserialize_space
        with self._reading(f"the spaces in {self._data / METADATA}"):
            return read(self._metadata["observation_space"]), read(self._metadata["action_space"])

    def steps(self, spec: Spec, info_keys: Sequence[str], *, keeps_cut_rows: bool = False) -> Iterator[Steps]:
        spaces = self.spaces() if self.states_its_spaces else (source_of(spec.obs), source_of(spec.action))
        storages = import_minari("dataset._storages")
        with self._reading(self.name):
            count, stated_steps = int(self._metadata["total_episodes"]), self._metadata["total_steps"]
            storage_class = storages.get_minari_storage(self._metadata["data_format"])
            has_jpegs = self._metadata.get("jpeg_encoding", True)
            stored_spaces = [_with_images_as_bytes(space) if has_jpegs else space for space in spaces]
            storage = storage_class(self._data, *stored_spaces, jpeg_encoding=False)
        total, has_masks = 0, None
        with contextlib.closing(self._episodes_in(storage, count)) as episodes:
            for number in range(count):
                with self._reading(f"{self.name}, episode {number}"):
                    episode = next(episodes)
                    for name, space in zip(_COLUMNS_WITH_SPACES, stored_spaces, strict=True):
                        episode[name] = _decoded(space, episode[name])
                has_masks = MASK in (episode["infos"] or {}) if has_masks is None else has_masks
                if MASK in (episode["infos"] or {}) and not has_masks:
                    raise UsageError(f"{self.name}, episode 0: the column infos/{MASK} is missing, and others have it.")
                steps = _Episode(self.name, number, episode).converted(spec, info_keys, has_masks=has_masks)
                total += len(steps["reward"])
                yield steps
        if total != stated_steps:
            raise UsageError(
                f"{self.name} has {total:,} steps, but its {METADATA} says {stated_steps}. Is it still written?"
            )

    def _episodes_in(self, storage: Any, count: int) -> Generator[dict[str, Any], None, None]:
        """HDF5 remembers every group that it has read until its file is closed, which each call does."""
        for first in range(0, count, _EPISODES_AT_ONCE):
            numbers = range(first, min(first + _EPISODES_AT_ONCE, count))
            if storage.FORMAT == "hdf5":
                self._check_sizes(numbers)
            yield from storage.get_episodes(numbers)

    def _check_sizes(self, episodes: range) -> None:
        """Minari reads each column whole."""
        size = (self._data / HDF5_FILE).stat().st_size

        def check(group: h5py.h5g.GroupID, number: int) -> None:
            for name in group:
                if isinstance(part := h5py.h5o.open(group, name), h5py.h5g.GroupID):
                    check(part, number)
                elif isinstance(part, h5py.h5d.DatasetID):
                    require_plausible_size(f"{self.name}, episode {number}", name.decode(), part, size)

        with h5py.File(self._data / HDF5_FILE, "r") as file:
            for number in episodes:
                if isinstance(group := file.get(f"episode_{number}"), h5py.Group):  # Minari names one that is missing
                    check(group.id, number)


class _Jpegs(gym.Space):
    """Minari returns the values of a space that it does not know as they are stored."""


def _with_images_as_bytes(space: gym.Space) -> gym.Space:
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _with_images_as_bytes(part)) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(map(_with_images_as_bytes, space))
    return _Jpegs() if import_minari("dataset.minari_storage").is_image_space(space) else space


def _decoded(space: gym.Space, values: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _decoded(space[key], part) for key, part in values.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_decoded, space, values))
    if not isinstance(space, _Jpegs):
        return values
    images = import_extra("PIL.Image", "minari", "Minari's format")
    return np.stack([np.asarray(images.open(io.BytesIO(frame), formats=["JPEG"])) for frame in values])


class _Episode:
    def __init__(self, file: str, number: int, columns: Mapping[str, Any]) -> None:
        self._columns, self._length = dict(nest.named_leaves(columns)), len(columns["rewards"])
        self._whole = Rows(file, lambda _: f"episode {number}")
        self._rows = Rows(file, lambda row: f"episode {number}, step {row}")

    def _missing(self, name: str) -> NoReturn:
        self._whole.refuse(name, "is missing")

    def _column(self, name: str, spaces: Nest = None, extra_rows: Sequence[int] = (0,)) -> Nest:
        """`extra_rows` are the numbers of rows that it may have beyond one for each step."""
        column = parts_for(spaces, name, self._columns, self._missing)
        for part, array in nest.named_leaves(column, name):
            if (rows := len(np.atleast_1d(array))) - self._length not in extra_rows:
                self._whole.refuse(
                    part, f"has {rows} rows, and {self._length} rewards need {self._length + extra_rows[0]}"
                )
        return column

    def converted(self, spec: Spec, info_keys: Sequence[str], *, has_masks: bool) -> Steps:
        if not self._length:
            self._whole.refuse("rewards", "is empty")
        rows = self._rows
        obs = rows.in_spaces("observations", self._column("observations", spec.obs, [1]), spec.obs)
        steps = {
            "obs": nest.map_nest(lambda part: part[:-1], obs),
            "next_obs": nest.map_nest(lambda part: part[1:], obs),
            "action": rows.in_spaces("actions", self._column("actions", spec.action), spec.action, is_action=True),
            "reward": rows.numbers("rewards", self._column("rewards")).astype(np.float32),
            "terminated": rows.flags("terminations", self._column("terminations")),
            "truncated": rows.flags("truncations", self._column("truncations")),
        }
        steps["truncated"][-1] |= not steps["terminated"][-1]
        for key in info_keys:  # a first row is the reset's
            column = self._column(f"infos/{key}", extra_rows=[1, 0])
            steps[key] = rows.numbers(f"infos/{key}", column, None)[-self._length :]
        if f"infos/{PROBABILITY}" in self._columns and has_only_choices(spec.action):
            column = self._column(f"infos/{PROBABILITY}", extra_rows=[1, 0])
            steps[PROBABILITY] = rows.probabilities(column[-self._length :])
        if has_masks and has_only_choices(spec.action):
            masks = rows.masks(self._column(f"infos/{MASK}", extra_rows=[1]), spec.action, steps["action"])
            steps |= {"mask": masks[:-1], "next_mask": masks[1:]}
        return steps

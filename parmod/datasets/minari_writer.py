"""Writes a dataset in Minari's format, whole or not at all."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from parmod.datasets.columns import MASK, PROBABILITY, Steps
from parmod.datasets.deferring_file import DeferringFile
from parmod.datasets.minari_folders import HDF5_FILE, TEAM, import_minari, local_root
from parmod.system.files import naming_failures, sync_folder
from parmod.system.temporary import remove_abandoned, temporary_name
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.secrets import hidden
from parmod.utils.spaces import Space, Spec, source_of

_EPISODES_AT_ONCE, _BYTES_AT_ONCE = 100, 16 << 20


def require_writable(folder: Path) -> None:
    import_minari()
    if folder.suffix.lower() in (".npz", ".h5", ".hdf5"):
        raise UsageError(f"A Minari dataset is a folder, so {folder} should have no suffix.")
    if (place := _place_in_root(folder)) is not None:
        if place.as_posix() != (proper := _id_for(folder)):
            raise UsageError(f"Minari cannot list its datasets unless each is named like {proper}. Name it so.")
        for namespace in place.parents:
            if (local_root() / namespace / "data").exists():
                raise UsageError(f"Minari lists nothing inside {local_root() / namespace}, which has a folder data.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Choose another place, or delete it first.")


def _place_in_root(folder: Path) -> Path | None:
    """The folder's path under Minari's root, if Minari's listing, which follows links, would find it."""
    for normalize in (os.path.normpath, os.path.realpath):
        path, root = Path(normalize(folder)), Path(normalize(local_root()))
        if path.is_relative_to(root):
            return path.relative_to(root)
    return None


def _id_for(folder: Path) -> str:
    """A valid id. It ends in a version, a namespace has two letters or more, and `data` would mark a dataset."""
    parts = (_place_in_root(folder) or Path(folder.name)).parts or ("mine",)
    *namespace, name = (re.sub(r"[^\w-]", "-", part) for part in parts)
    namespace = [f"{part}_" if part == "data" or len("/".join(namespace)) < 2 else part for part in namespace]
    return "/".join([*namespace, name if re.search(r".-v\d+$", name) else f"{name}-v0"])


def write(
    folder: Path, episodes: Iterable[Steps], spec: Spec, env_spec: gym.envs.registration.EnvSpec | None, about: dict
) -> None:
    """Images are stored as they are, where Minari's default is JPEG."""
    minari, temporary = import_minari(), temporary_name(folder)
    data, storage_class = temporary / "data", import_minari("dataset.minari_storage").MinariStorage
    metadata = hidden(about) | {"dataset_id": _id_for(folder), "minari_version": minari.__version__}
    if spec._roster:
        metadata[TEAM] = {"agents": spec._roster.agents, "takes_turns": spec._roster.takes_turns}
    if env_spec:
        metadata["env_spec"] = json.dumps(hidden(json.loads(env_spec.to_json())))
    try:
        with naming_failures(folder):
            remove_abandoned(folder.parent)
            temporary.mkdir(parents=True)
            storage = storage_class.new(data, source_of(spec.obs), source_of(spec.action), jpeg_encoding=False)
            storage.update_metadata(metadata)
        # HDF5 calls back into Python, where on the main thread a signal's exception would fail a write.
        with ThreadPoolExecutor(1) as thread:
            for group in _grouped(_as_minari(steps, spec) for steps in episodes):
                with naming_failures(folder):
                    thread.submit(_append, storage, data / HDF5_FILE, group).result()
        with naming_failures(folder):
            for path in data.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            temporary.rename(folder)
            sync_folder(folder.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _grouped(episodes: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    group, size = [], 0
    for episode in episodes:
        group.append(episode)
        size += sum(array.nbytes for array in nest.leaves(episode))
        if len(group) == _EPISODES_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _append(storage: Any, path: Path, episodes: list[dict[str, Any]]) -> None:
    with DeferringFile(path) as file:
        storage._file_path = file  # which it hands to h5py
        storage.update_episodes(import_minari().data_collector.EpisodeBuffer(**episode) for episode in episodes)
    if file.failure:
        raise file.failure


def _as_minari(steps: Steps, spec: Spec) -> dict[str, Any]:
    def observed(space: Space, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        values = np.concatenate([obs, next_obs[-1:]])
        return values.astype(space.source.dtype) if space.kind == "box" else space.to_env(values)

    truncated = steps["truncated"].copy()
    truncated[-1] |= not steps["terminated"][-1]  # it was cut, or is unfinished
    infos = {MASK: np.concatenate([steps["mask"][:1], steps["next_mask"]]).astype(np.int8)} if "mask" in steps else {}
    infos |= {PROBABILITY: np.append(1.0, steps[PROBABILITY])} if PROBABILITY in steps else {}  # first the reset's
    return {
        "observations": nest.map_nest(observed, spec.obs, steps["obs"], steps["next_obs"]),
        "actions": nest.map_nest(Space.to_env, spec.action, steps["action"]),
        "rewards": steps["reward"].astype(np.float64),
        "terminations": steps["terminated"],
        "truncations": truncated,
        "infos": infos,
    }

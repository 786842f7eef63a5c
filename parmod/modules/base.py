"""ParallelModule: anything that learns from a job's batches."""

import dataclasses
import logging
import os
import random
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from parmod.modules import earlier_statistics
from parmod.modules.networks import Encoder
from parmod.state import params as flat
from parmod.state.leaves import Kind
from parmod.state.legacy import read_legacy_params
from parmod.state.walker import StateTree
from parmod.system.files import atomic_file
from parmod.utils import archive, context, findings
from parmod.utils.errors import StateError, UsageError
from parmod.utils.penalty import Penalty
from parmod.utils.seeding import reseed, seed_globals
from parmod.utils.spaces import Spec

Batch = dict[str, Any]
"""Columns by name, each an array or a nest of arrays."""
Metrics = Mapping[str, Any]
"""Numbers by name, or arrays to show as histograms."""
Folder = str | os.PathLike
_VERSION_KEY, _BOUNDS_KEY, _FORMAT_KEY = "__state_version__", "__by_bounds__", "__format__"
_OTHER_SETTINGS = (
    "Build the module with the settings that the params were trained with, such as hidden, layer_norm, normalize_obs "
    "and normalize_reward. The changelog has the defaults of earlier releases."
)


class Episode(NamedTuple):
    """A finished episode."""

    env: int
    """Its column in the batch."""
    total_reward: float
    """Its undiscounted return."""
    length: int
    """Its steps."""
    terminated: bool
    """False if it was truncated."""
    success: bool | None = None
    """The `is_success` or `success` of its last info."""
    options: Any = None
    """What went to its reset."""


class RoundInfo(NamedTuple):
    """What `store_transitions` is told about its batch."""

    env_steps: int = 0
    """The job's, with this batch."""
    round: int = 0
    """This round's number, from 1."""
    weights_version: int = 0
    """The number of rounds that the acting weights had seen."""
    episodes: tuple[Episode, ...] = ()
    """Those that ended in the batch."""
    penalty: Penalty = Penalty()
    """What the job's `constraints` take off the rewards in this round."""


archive.RECORDS.update(Episode=Episode, RoundInfo=RoundInfo)


class _ReadModules:
    """A property that a subclass may assign over."""

    def __get__(self, module: Any, _owner: type | None = None) -> Any:
        if module is not None and module._read_modules is None:
            advice = 'A job gives it to a class that names what it reads, as in reads = ("model",).'
            raise AttributeError(f"{type(module).__name__} has no self.modules. {advice}")
        return self if module is None else module._read_modules


class ParallelModule:
    """The base class of anything that learns from a job's batches.

    Subclasses write `store_transitions` and `train`. Their state is found by walking their attributes.
    `scope` is the module's name in its job. Draw random numbers from `self.rng`, which a job seeds.
    """

    Config: ClassVar[Any] = dataclasses.make_dataclass("Config", [], frozen=True)
    """A frozen dataclass of `pm.setting` fields. A job builds it, and passes it as `config`."""
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    """Settings by env name pattern. Later matches win."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The scopes, or patterns such as `expert_*`, of the job's modules that this one uses through `modules`."""
    modules = _ReadModules()
    """By scope, a replica of each module in `reads`, as it was at the end of the last round. Only read them."""
    transient: ClassVar[tuple[str, ...]] = ()
    """Attributes that are not state."""
    replica_scopes: ClassVar[tuple[str, ...] | None] = None
    """The attribute paths that replicas need. None is everything."""
    target_scopes: ClassVar[tuple[str, ...]] = ()
    """The attribute paths that `run_side_task` needs."""
    state_version: ClassVar[int] = 0
    """Raise it after renaming an attribute, and write `upgrade_state`."""
    unscoped_metrics: ClassVar[tuple[str, ...]] = ()
    """Those of `train` that are logged as the job's, without the module's scope."""
    ignored_settings: ClassVar[tuple[str, ...]] = ()
    """Inherited settings that this very class has no use for. A job that gives one is refused."""

    _read_modules: Mapping[str, Any] | None = None
    _is_read = False  # by another module

    def __init__(self, scope: str, spec: Spec | None = None, config: Any = None) -> None:
        seed = context.take_seed()
        self._scope = scope
        self._logger = logging.getLogger(f"parmod.module.{scope}")
        self._jobdir = context.get_jobdir()
        if (read_modules := context.get_read_modules()) is not None:
            self._read_modules = read_modules
        self._seed = random.getrandbits(31) if seed is None else seed
        self.rng = np.random.default_rng(self._seed)
        if spec is not None:
            self.spec = spec
            self.config = self.Config() if config is None else config

    def store_transitions(self, batch: Batch, info: RoundInfo) -> None:
        """Take one round's read-only arrays, shaped `[time, envs, ...]`."""
        raise NotImplementedError(f"{type(self).__name__} must define store_transitions(batch, info).")

    def train(self) -> Metrics | None:
        """Learn, and return metrics by name: numbers, or arrays to show as histograms."""
        raise NotImplementedError(f"{type(self).__name__} must define train().")

    def reset_options(self, ctx: Any) -> dict[str, Any] | None:
        """Runs on a replica before each episode, of the env `ctx.env`. The result goes to `env.reset(options=...)`."""
        return None

    def annotate(self, batch: Batch) -> Batch | None:
        """Runs on a replica after a rollout. Returns columns to add or replace before any module stores them."""
        return None

    def side_tasks(self) -> list[Any]:
        """Work to do beside training, asked for once a round. Each task is a nest of arrays."""
        return []

    def run_side_task(self, task: Any) -> Any:
        """Runs in place or on a helper, so it may read only its task and the state under `target_scopes`."""
        raise NotImplementedError(f"{type(self).__name__} offers side tasks, so it must define run_side_task(task).")

    def finish_side_task(self, result: Any) -> None:
        """Take a task's result. In async mode results come rounds later, in any order, and may be lost."""

    def held_out_losses(self, batch: Batch) -> Metrics | None:
        """Losses by name on steps of a dataset that it does not train on. It must leave the module unchanged."""
        return None

    def cut_episodes(self, envs: np.ndarray) -> None:
        """In the columns marked True, the last stored steps end their episodes, though no flag has said so."""
        for buffer in StateTree(self).buffers.values():
            if hasattr(buffer, "cut_episodes"):
                buffer.cut_episodes(envs)

    def upgrade_state(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Turn state saved under an older `state_version`, keyed by attribute path, into today's."""
        return state

    def get_params(self, scope: str = "") -> tuple[str, Any]:
        """This module's name, and copies of its weights and statistics by attribute path.

        Here and in the other getters and setters, `scope` is an attribute path, and selects what lies under it.
        """
        return self._scope, flat.get_params(self, Kind.WEIGHT, scope)

    def set_params(self, params: Any, scope: str = "") -> None:
        """Assign in place, after checking every key and shape. Takes `get_params`'s pair or its dict."""
        flat.set_params(self, params, Kind.WEIGHT, scope)

    def get_global_params(self, scope: str = "") -> tuple[str, Any]:
        """The params, and optimizer slots, counters and RNGs."""
        self._finish_building()
        return self._scope, flat.get_params(self, Kind.ALL, scope)

    def set_global_params(self, params: Any, scope: str = "") -> None:
        """Like `set_params`, for what `get_global_params` gives."""
        self._finish_building()
        flat.set_params(self, params, Kind.ALL, scope)

    def save_params(self, path: Folder, prefix: str = "") -> tuple[str, tuple[str, Any]]:
        """Write `PATH/NAME_PREFIX.npz`, with this module's name. Returns its stem and `get_params()`."""
        return self._write(self.get_params(), path, prefix)

    def save_global_params(self, path: Folder, prefix: str = "") -> tuple[str, tuple[str, Any]]:
        """Like `save_params`, and to the same file name, so give the two different prefixes."""
        return self._write(self.get_global_params(), path, prefix)

    def load_params(self, path: Folder, prefix: str = "") -> None:
        """Read and assign what `save_params` wrote."""
        self._load("set_params", Kind.WEIGHT, self._read(path, prefix))

    def load_global_params(self, path: Folder, prefix: str = "") -> None:
        """Read and assign what `save_global_params` wrote."""
        self._finish_building()
        self._load("set_global_params", Kind.ALL, self._read(path, prefix))

    def save_buffer(self, path: Folder, prefix: str = "") -> None:
        """Save `self._buffer`, which is one buffer, a dict of them, or absent."""
        for stem, buffer in self._buffer_stems(path, prefix):
            Path(path).mkdir(parents=True, exist_ok=True)
            buffer.save(stem)

    def restore_buffer(self, path: Folder, prefix: str = "") -> None:
        """Refill `self._buffer` with what `save_buffer` wrote."""
        for stem, buffer in self._buffer_stems(path, prefix):
            buffer.restore(stem)

    def set_seed(self, seed: int) -> None:
        """Seed `self.rng`, and Python's, NumPy's and TensorFlow's global RNGs."""
        self._seed = seed
        reseed(self.rng, seed)
        seed_globals(seed)

    def _finish_building(self) -> None:
        """The __init__ of every subclass has run. A job says so at once; without one, it is learned at first use."""

    def _reach_step(self, env_steps: int) -> None:
        """The job has taken this many steps."""

    def _begin_round(self, env_steps: int) -> None:
        """The same, before the module learns."""

    def _set_by_schedules(self) -> Collection[str]:
        return ()

    def _round_report(self) -> dict[str, float]:
        """Called after `train`, for what a job logs beside its metrics."""
        return {}

    def _replicated(self) -> tuple[str, ...] | None:
        """A reader may use any part."""
        return None if self._is_read else self._needed_by_replicas()

    def _needed_by_replicas(self) -> tuple[str, ...] | None:
        return self.replica_scopes

    def _with_carry(self, batch: Batch, previous: Batch | None) -> Batch:
        """Recorded steps, with an episode's first carry in place of those that acting would have stored."""
        return batch

    def _close(self) -> None:
        """Its job is over."""

    def _overrides(self, method: str, base: type | None = None) -> bool:
        return getattr(type(self), method) is not getattr(base or ParallelModule, method)

    @property
    def _has_own_format(self) -> bool:
        return self._overrides("get_params") or self._overrides("get_global_params")

    @property
    def _encodes_by_bounds(self) -> bool:
        """Whether it has an encoder whose inputs would be different under obs_encoding=bytes."""
        parts = () if self._has_own_format else StateTree(self).owners.values()
        return any(isinstance(part, Encoder) and part.uses_bounds for part in parts)

    def _upgraded(self, state: Any, version: int, written_in: int) -> Any:
        """`version` is the class's `state_version`, and `written_in` parmod's format."""
        if version > self.state_version:
            raise StateError(
                f"This state was saved by {type(self).__name__} with state_version {version}, but this code has "
                f"{self.state_version}. Use the newer code."
            )
        state = self.upgrade_state(state, version) if version < self.state_version else state
        return earlier_statistics.upgraded(self, state) if written_in < earlier_statistics.FIRST_FORMAT else state

    def _stem(self, path: Folder, *parts: object) -> str:
        return str(Path(path) / "_".join(str(part) for part in (self._scope, *parts) if part != ""))

    def _buffer_stems(self, path: Folder, prefix: str) -> Iterator[tuple[str, Any]]:
        buffers = getattr(self, "_buffer", None)
        for key, buffer in (buffers if isinstance(buffers, dict) else {"": buffers}).items():
            if buffer is not None:
                yield self._stem(path, "buffer", key, prefix), buffer

    def _write(self, pair: tuple[str, Any], path: Folder, prefix: str) -> tuple[str, tuple[str, Any]]:
        stem, value = self._stem(path, prefix), pair[1]
        if self.state_version and isinstance(value, dict):
            value = value | {_VERSION_KEY: np.array(self.state_version)}
        if self._encodes_by_bounds and isinstance(value, dict):
            value = value | {_BOUNDS_KEY: np.array(True)}
        if isinstance(value, dict):
            value = value | self._input_facts() | self._format_mark()
        with atomic_file(Path(stem + ".npz")) as file:
            archive.write(file, value, compress=True)
        return stem, pair

    def _format_mark(self) -> dict[str, np.ndarray]:
        """Only statistics have changed their meaning since the first format."""
        has_any = not self._has_own_format and earlier_statistics.concerns(self)
        return {_FORMAT_KEY: np.array(earlier_statistics.FIRST_FORMAT)} if has_any else {}

    def _input_facts(self) -> dict[str, np.ndarray]:
        """What a params file holds beside the params, of how the module's inputs were prepared."""
        return {}

    def _take_input_facts(self, params: dict[str, Any]) -> None:
        """Removes them from what was read."""

    def _load(self, setter: str, kinds: Kind, params: Any) -> None:
        if self._overrides(setter):
            getattr(self, setter)(params)
            return
        try:
            flat.set_params(self, params, kinds, "", from_file=True)
        except StateError as error:
            error.add_note(_OTHER_SETTINGS)
            raise

    def _read(self, path: Folder, prefix: str) -> Any:
        stem = self._stem(path, prefix)
        # Older code kept the underscore of an empty prefix.
        legacy = [file for file in (Path(stem + ".npy"), Path(f"{self._stem(path)}_{prefix}.npy")) if file.exists()]
        if Path(stem + ".npz").exists():
            value = archive.read(Path(stem + ".npz"))
        elif legacy:
            value = read_legacy_params(legacy[0])
        else:
            raise MissingParamsError(f"There is no {stem}.npz (or .npy) to load {self._scope}'s params from.")
        if not isinstance(value, dict):
            return value
        if (was_by_bounds := bool(value.pop(_BOUNDS_KEY, False))) != self._encodes_by_bounds:
            encoding = "bounds" if was_by_bounds else "bytes"
            findings.refuse(
                "state",
                f"{stem} was trained with obs_encoding={encoding}, and would see other "
                f"inputs here. Build the module from spec.with_obs_encoding({encoding!r}), or start its job with "
                "init_from.",
            )
        self._take_input_facts(value)
        written_in = int(value.pop(_FORMAT_KEY, earlier_statistics.FIRST_FORMAT if self._has_own_format else 1))
        return self._upgraded(value, int(value.pop(_VERSION_KEY, 0)), written_in)


class MissingParamsError(UsageError, FileNotFoundError):
    pass

"""Reads .npz and HDF5 files with D4RL's columns, in which all episodes follow each other."""

import contextlib
import logging
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import h5py
import numpy as np

from parmod.datasets import guessed_spaces
from parmod.datasets.claimed_sizes import require_plausible_size
from parmod.datasets.columns import AGENT, MASK, PROBABILITY, Rows, Steps, parts_for, places_of_agents
from parmod.datasets.next_rows import RewardTally, with_next_obs
from parmod.utils import nest
from parmod.utils.errors import UsageError, unknown
from parmod.utils.spaces import Spec, has_only_choices

logger = logging.getLogger(__name__)
SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf")
_REQUIRED = ("observations", "actions", "rewards", "terminals", "timeouts")
_NEXT, _MASKS, _PROBABILITIES = "next_observations", f"infos/{MASK}", f"infos/{PROBABILITY}"
_BLOCK_BYTES = 2 << 20
_SAME_ENDS = 3  # so many terminations at the greatest length look like a time limit


class FlatFile:
    """Parts of a Dict are named like `observations/image`, and those of a Tuple like `observations/0`."""

    states_its_spaces = False
    team: Any = None

    def __init__(self, path: Path, *, is_strict: bool = True) -> None:
        """Without `is_strict` it reads as for jobs from before that flag: a timeout always wins over a terminal."""
        self._path, self.name, self._is_strict = path, str(path), is_strict
        self._agent_codes: np.ndarray | None = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Mapping[str, Any]]:
        """HDF5's columns stay on the disk until they are sliced."""
        try:
            if self._path.suffix.lower() == ".npz":
                with self._path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                    yield arrays
            else:
                with h5py.File(self._path, "r", locking=False) as file:
                    names: list[str] = []
                    file.visit_links(names.append)
                    yield {name: file[name] for name in names if isinstance(file.get(name), h5py.Dataset)}
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"Cannot read {self.name}: {error}") from error

    def _missing(self, column: str, file: Mapping[str, Any]) -> NoReturn:
        hint = f"It has {', '.join(list(file)[:20]) or 'no columns'}, and needs {', '.join(_REQUIRED)}."
        if column == "timeouts":
            hint = "Without it, a time limit could pass for a termination. If there is none, fill it with False."
        if any(name.startswith("episode_0/") for name in file):
            hint = "For a Minari dataset, give its folder."
        raise UsageError(f"{self.name} has no column {column}. {hint}")

    def _column(self, file: Mapping[str, Any], name: str) -> Any:
        """An array, or a dict of those beneath the name."""
        if name in file:
            try:
                column = file[name]
            except ValueError as error:
                kind = "text, as astype(str) gives, or of numbers" if name == "agents" else "numbers"
                raise UsageError(f"{self.name}: the column {name} must be a plain array of {kind}. {error}") from None
            except (MemoryError, OverflowError) as error:
                raise UsageError(f"{self.name}: the column {name} claims more than memory holds. {error}") from None
            if not getattr(column, "shape", None):
                raise UsageError(f"{self.name}: the column {name} must have a row for each step.")
            require_plausible_size(self.name, name, column, self._path.stat().st_size)
            return column
        parts = {key.removeprefix(f"{name}/").partition("/")[0] for key in file if key.startswith(f"{name}/")}
        return {part: self._column(file, f"{name}/{part}") for part in sorted(parts)} or self._missing(name, file)

    def spaces(self) -> tuple[gym.Space, gym.Space]:
        """The observation and action spaces that the arrays suggest, since such a file states none."""
        with self._opened() as file:
            obs, actions = self._column(file, "observations"), self._column(file, "actions")
            next_obs = self._column(file, _NEXT) if any(name.partition("/")[0] == _NEXT for name in file) else obs
            candidates = (_MASKS, f"observations/{MASK}") if self._is_strict else (_MASKS,)
            masks = [name for name in candidates if name in file]
            mask_width = math.prod(self._column(file, masks[0]).shape[1:]) if masks else None
            return guessed_spaces.observation_space(obs, next_obs), guessed_spaces.action_space(actions, mask_width)

    def refuse_wild_actions(self) -> None:
        with self._opened() as file:
            guessed_spaces.refuse_wild_actions(self.name, self._column(file, "actions"))

    def read_agents(self, known: list[str]) -> list[str]:
        """Those of an env's agents that the column `agents` has. `steps` then gives one's rows after another's."""
        with self._opened() as file:
            if "agents" not in file:
                if alike := [name for name in file if name.lower().startswith("agent")]:
                    raise UsageError(f"{self.name}: if the column {alike[0]} says whose move a row is, name it agents.")
                return []
            values, codes = np.unique(self._column(file, "agents")[:], return_inverse=True)
        places = places_of_agents(self.name, values, known)
        self._agent_codes = np.array(places)[codes.ravel()]
        return [known[place] for place in places]

    def _order_by_agent(self, file: Mapping[str, Any], has_ended: np.ndarray) -> np.ndarray | None:
        """None if the rows are read as they lie."""
        if self._agent_codes is not None:
            return self._agent_codes.argsort(kind="stable")
        if "agents" in file and self._is_strict:
            agents = self._column(file, "agents")[:]
            if agents.shape == has_ended.shape and ((agents[1:] != agents[:-1]) & ~has_ended[:-1]).any():
                raise UsageError(
                    f"{self.name}: the column agents changes within an episode, so a row does not follow from the one "
                    "before. Name the multi-agent env, or remove the column if it means something else."
                )
        return None

    def steps(self, spec: Spec, info_keys: Sequence[str], *, keeps_cut_rows: bool = False) -> Iterator[Steps]:
        with self._opened() as file:
            columns = self._columns(file, spec, info_keys)
            count = len(columns["rewards"])
            terminated, truncated = self._flags(columns.pop("terminals")[:], columns.pop("timeouts")[:])
            order = self._order_by_agent(file, terminated | truncated)
            is_last = np.arange(count) == count - 1
            if order is not None:
                terminated, truncated = terminated[order], truncated[order]
                is_last = np.diff(columns["agents"][order], append=-1) != 0
            ends = np.flatnonzero(terminated | truncated)
            self._warn_of_time_limits(ends, truncated)
            truncated[is_last] = ~terminated[is_last]
            row_bytes = sum(part.dtype.itemsize * int(np.prod(part.shape[1:])) for part in nest.leaves(columns))
            size = max(_BLOCK_BYTES // row_bytes, 1)
            episodes, tally = 0, RewardTally()
            for start in range(0, count, size):
                rows, span = self._rows_from(start, ends, order), slice(start, start + size + 1)  # with the next row
                block = nest.map_nest(partial(_read, span if order is None else order[span]), columns)
                steps = _converted(block, rows, spec) | {"terminated": terminated[span], "truncated": truncated[span]}
                length = min(size, count - start)
                steps = tally.add(steps, length, with_next_obs(steps, length, keeps_cut_rows=keeps_cut_rows))
                episodes += int((steps["terminated"] | steps["truncated"]).sum())
                yield steps
        if _NEXT not in columns and truncated.all() and not keeps_cut_rows:
            raise UsageError(f"{self.name} has no {_NEXT}, and every row is a timeout, so no step has a next one.")
        tally.report(
            f"in {self.name} is in rows of timeouts, which are no steps without {_NEXT}.",
            "Add that column, or mark those rows in terminals if the task ends there.",
            truncated.mean(),
            is_strict=self._is_strict,
        )
        if (jumps := episodes - int((terminated | truncated).sum())) > 0:
            logger.warning(
                "In %d rows of %s that have no flag, %s is not the next row's observations. Each ends an episode.",
                *(jumps, self.name, _NEXT),
            )

    def _flags(self, terminals: np.ndarray, timeouts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A row with both flags terminates, unless all timeouts have both: then `terminals` is the old Gym's `done`."""

        def place(row: int) -> str:
            before = [np.ravel(flags[:row] == 1) for flags in (terminals, timeouts)]
            return f"episode {np.union1d(*map(np.flatnonzero, before)).size}, row {row}"

        truncated = Rows(self.name, place).flags("timeouts", timeouts)
        terminated = Rows(self.name, place).flags("terminals", terminals)
        if not self._is_strict or terminated[truncated].all():
            return terminated & ~truncated, truncated
        return terminated, truncated & ~terminated

    def _rows_from(self, start: int, ends: np.ndarray, order: np.ndarray | None) -> Rows:
        if order is not None:
            return Rows(self.name, lambda row: f"row {order[start + row]}")
        return Rows(self.name, lambda row: f"episode {np.searchsorted(ends, start + row)}, row {start + row}")

    def _columns(self, file: Mapping[str, Any], spec: Spec, info_keys: Sequence[str]) -> dict[str, Any]:
        present = {name.partition("/")[0] for name in file}
        names = [*_REQUIRED, _NEXT] if _NEXT in present else list(_REQUIRED)
        names += [f"infos/{key}" for key in info_keys]
        names += [name for name in (_MASKS, _PROBABILITIES) if name in file and has_only_choices(spec.action)]
        columns = {name: self._column(file, name) for name in names}
        if "agents" in present and self._agent_codes is None:
            logger.warning("%s: the job has no multi-agent env, so the column agents is not used.", self.name)
        for name in sorted(present - {*_REQUIRED, _NEXT, "agents", "infos", "metadata"}):
            logger.warning("%s: %s It is not used.", self.name, unknown("column", name, [*_REQUIRED, _NEXT], shown=0))
        arrays = dict(nest.named_leaves(columns))
        spaces = {"observations": spec.obs, _NEXT: spec.obs, "actions": spec.action}
        columns = {
            name: parts_for(spaces.get(name), name, arrays, lambda part: self._missing(part, file)) for name in names
        }
        for name in sorted(arrays.keys() - dict(nest.named_leaves(columns))):
            logger.warning("%s: the env's spaces have no place for the column %s, so it is not used.", self.name, name)
        columns |= {} if self._agent_codes is None else {"agents": self._agent_codes}
        if not (count := len(columns["rewards"])):
            raise UsageError(f"{self.name} has no steps.")
        for name, column in nest.named_leaves(columns):
            if len(column) != count:
                raise UsageError(f"{self.name}: the column {name} has {len(column):,} rows, and rewards has {count:,}.")
        return columns

    def _warn_of_time_limits(self, ends: np.ndarray, timeouts: np.ndarray) -> None:
        lengths = np.diff(ends, prepend=-1)
        longest = lengths.max(initial=0)
        if longest > 1 and (lengths == longest).sum() >= _SAME_ENDS and not timeouts.any():
            logger.warning(
                "%s has no timeouts, but %d episodes end in terminals at %d steps, and none lasts longer. If that is "
                "a time limit, mark those rows in timeouts, or the agent learns that nothing follows them.",
                *(self.name, (lengths == longest).sum(), longest),
            )


def _read(rows: slice | np.ndarray, column: Any) -> np.ndarray:
    if isinstance(rows, slice):
        return column[rows]
    # HDF5 is quick only with slices. Each holds at most as many rows as are wanted.
    parts = np.split(rows, np.flatnonzero(np.diff(rows // len(rows))) + 1)
    return np.concatenate([column[part.min() : part.max() + 1][part - part.min()] for part in parts])


def _converted(columns: dict[str, Any], rows: Rows, spec: Spec) -> Steps:
    steps = {
        "obs": rows.in_spaces("observations", columns["observations"], spec.obs),
        "action": rows.in_spaces("actions", columns["actions"], spec.action, is_action=True),
        "reward": rows.numbers("rewards", columns["rewards"]).astype(np.float32),
    }
    if _NEXT in columns:
        steps["next_obs"] = rows.in_spaces(_NEXT, columns[_NEXT], spec.obs)
    if _MASKS in columns and has_only_choices(spec.action):
        steps["mask"] = rows.masks(columns[_MASKS], spec.action, steps["action"])
    if _PROBABILITIES in columns:
        steps[PROBABILITY] = rows.probabilities(columns[_PROBABILITIES])
    steps |= {AGENT: columns["agents"]} if "agents" in columns else {}
    infos = [name for name in columns if name.startswith("infos/") and name not in (_MASKS, _PROBABILITIES)]
    return steps | {name.removeprefix("infos/"): rows.numbers(name, columns[name], None) for name in infos}

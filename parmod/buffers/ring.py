"""A replay buffer's storage: steps from many envs, with each observation kept once."""

import logging
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from parmod.buffers.table import Segment, Table
from parmod.system.ram import require_memory
from parmod.utils import nest
from parmod.utils.errors import UsageError
from parmod.utils.nest import Nest

logger = logging.getLogger(__name__)
REQUIRED = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_LATER_COLUMNS = ("first", "carry")  # a module that stores whole batches may have filled its buffer without them
_OBS_IDS, _NEXT_IDS, _EPISODE, _FIRST_COLUMN = range(4)  # the step table's arrays


class Ring:
    """A step's id is `row * envs + env`, so the step after it in the same env is `id + envs`.

    Steps refer to frames in a second table. A frame is a whole observation, or with `frame_stack` one slice of its
    first axis. A step shares frames with the one before only if their values match, so sharing never changes data.
    """

    def __init__(self, capacity: int, frame_stack: int, id_type: type = np.int64) -> None:
        self._id_type = id_type
        self.capacity, self.frame_stack = capacity, frame_stack
        self.envs = 0
        self.longest_episode = 1
        self.layout: dict[str, Nest] = {}  # an empty `[0, ...]` array for each column
        self._checked_form: list[tuple] | None = None
        self._dropped_columns: set[str] = set()
        self._has_warned_of_dropped = False

    def __len__(self) -> int:
        return len(self.steps) if self.envs else 0

    def require_memory(self, obs: Nest, other_columns: Nest = ()) -> None:
        """Refuses a capacity too large for the RAM. Both arguments hold arrays with one leading axis."""

        def row_bytes(columns: Nest) -> int:
            return sum(array.itemsize * int(np.prod(array.shape[1:])) for array in nest.leaves(columns))

        step_bytes = row_bytes(obs) // self.frame_stack + row_bytes(other_columns) + 8 * (2 * self.frame_stack + 1)
        advice = "Lower its capacity (buffer_size), or set frame_stack if observations are stacked frames."
        require_memory(step_bytes * self.capacity, f"A buffer of {self.capacity:,} steps", advice)

    def add(self, batch: Mapping[str, Nest]) -> np.ndarray | None:
        """Appends a batch. If the number of envs has changed, it lays out all steps anew, and returns their old ids."""
        if not self._dropped_columns.isdisjoint(batch):
            if not self._has_warned_of_dropped:
                names = " or ".join(sorted(self._dropped_columns.intersection(batch)))
                logger.warning("The restored buffer has no column %s, so it does not store that of new steps.", names)
            self._has_warned_of_dropped = True
            batch = {name: column for name, column in batch.items() if name not in self._dropped_columns}
        batch, envs = self._checked(batch)
        moved = None
        if not self.envs:
            layout = nest.map_nest(lambda array: array[0, :0].copy(), batch)
            self._allocate(layout, envs, 0, (0, 0))
        elif envs != self.envs:
            by_env = self._rows().T.ravel()
            moved = self._relayout(by_env[len(by_env) % envs :].reshape(envs, -1).T)
        rows = self.steps.size // self.envs
        if len(batch["reward"]) <= rows:
            self._append(batch)
        else:
            for first in range(0, len(batch["reward"]), rows):
                self._append(nest.map_nest(operator.itemgetter(slice(first, first + rows)), batch))
        return moved

    def _checked(self, batch: Mapping[str, Nest]) -> tuple[dict[str, Nest], int]:
        """The batch in the buffer's dtypes, and its number of envs. One that is shaped like the last needs no check."""
        form = [(name, column.dtype, column.shape) for name, column in batch.items() if type(column) is np.ndarray]
        if form == self._checked_form and len(form) == len(batch):
            return dict(batch), batch["reward"].shape[1]
        checked, envs = self._converted(batch)
        self._checked_form = form if all(checked[name] is column for name, column in batch.items()) else None
        return checked, envs

    def _converted(self, batch: Mapping[str, Nest]) -> tuple[dict[str, Nest], int]:
        missing = [name for name in REQUIRED if name not in batch]
        if missing:
            raise UsageError(f"The batch lacks the columns {missing}.")
        given = nest.map_nest(np.asarray, dict(batch))
        shape = given["reward"].shape
        if len(shape) != 2 or not 0 < shape[1] <= self.capacity or not shape[0]:
            raise UsageError(f"reward must be [time, envs] with 1 to {self.capacity} envs, not {shape}.")
        layout = self.layout or self._first_layout(given)
        expected, arrays = dict(nest.named_leaves(layout)), dict(nest.named_leaves(given))
        if expected.keys() != arrays.keys():
            raise UsageError(f"The buffer holds the columns {list(expected)}, but the batch has {list(arrays)}.")
        for name, array in arrays.items():
            wanted, dtype = shape + expected[name].shape[1:], expected[name].dtype
            if array.shape != wanted:
                raise UsageError(f"{name} must have the shape {wanted}, not {array.shape}.")
            if array.dtype != dtype and dtype.kind != "f" and not np.array_equal(array, array.astype(dtype)):
                raise UsageError(f"{name} is stored as {dtype}, which cannot hold these {array.dtype} values.")
        return nest.map_nest(lambda like, array: array.astype(like.dtype, copy=False), layout, given), shape[1]

    def _first_layout(self, given: dict[str, Nest]) -> dict[str, Nest]:
        for name, array in nest.named_leaves(given):
            if array.dtype.kind not in "biuf":
                raise UsageError(f"{name} must hold numbers, not {array.dtype}.")
        layout = nest.map_nest(lambda array: np.zeros((0, *array.shape[2:]), array.dtype), given)
        if self.frame_stack > 1 and any(leaf.shape[1:2] != (self.frame_stack,) for leaf in nest.leaves(layout["obs"])):
            raise UsageError(f"With frame_stack={self.frame_stack}, an observation's first axis must have that length.")
        flags, reward = np.zeros(0, bool), np.zeros(0, np.result_type(given["reward"], np.float32))
        return layout | {"next_obs": layout["obs"], "reward": reward, "terminated": flags, "truncated": flags}

    def _allocate(self, layout: dict[str, Nest], envs: int, first_step: int, frames: tuple[int, int]) -> None:
        columns = {name: column for name, column in layout.items() if name not in ("obs", "next_obs")}
        self.require_memory(layout["obs"], columns)
        self.layout, self.envs = layout, envs
        self._columns = nest.pack_as(columns, range(_FIRST_COLUMN, _FIRST_COLUMN + len(nest.leaves(columns))))
        self._obs_columns = nest.pack_as(layout["obs"], range(len(nest.leaves(layout["obs"]))))
        ids: np.ndarray = np.zeros((0, self.frame_stack), self._id_type)
        self.steps = Table([ids, ids, ids[:, 0], *nest.leaves(columns)], self.capacity // envs * envs, first_step)
        frame_columns = [array[:, 0] if self.frame_stack > 1 else array for array in nest.leaves(layout["obs"])]
        size = max(self.capacity, frames[1] - frames[0]) + self.capacity // 32 + envs * self.frame_stack
        self.frames = Table(frame_columns, size, frames[0])

    def _append(self, batch: dict[str, Nest]) -> None:
        (time, envs), stack = batch["reward"].shape, self.frame_stack

        def frames_of(name: str) -> list[np.ndarray]:
            """Each leaf as `[time, envs, stack, ...]`."""
            return [leaf if stack > 1 else leaf[:, :, None] for leaf in nest.leaves(batch[name])]

        obs, next_obs = frames_of("obs"), frames_of("next_obs")
        # A step continues an episode if its obs is the next_obs of the step before. `head` is the newest stored row.
        continues = np.zeros((time, envs), bool)
        head_ids, head_episode = np.zeros((envs, stack), np.int64), np.zeros(envs, np.int64)
        if len(self.steps):
            head = np.arange(self.steps.end - envs, self.steps.end)
            wanted = _NEXT_IDS, _EPISODE, self._columns["terminated"], self._columns["truncated"]
            head_ids, head_episode, terminated, truncated = self.steps.take(head, wanted)
            head_frames = self.frames.take(head_ids, range(len(obs)))
            continues[:1] = ~(terminated | truncated) & _all_equal([x[None] for x in head_frames], [x[:1] for x in obs])
        if time > 1:
            ended = batch["terminated"][:-1] | batch["truncated"][:-1]
            continues[1:] = ~ended & _all_equal([x[:-1] for x in next_obs], [x[1:] for x in obs])

        # A step has 2 * stack frames, those of obs and then of next_obs. Only the new ones are stored.
        is_new = np.ones((time, envs, 2 * stack), bool)
        is_new[:, :, :stack] = ~continues[..., None]
        if stack > 1:
            is_shifted = _all_equal([x[:, :, 1:] for x in obs], [x[:, :, :-1] for x in next_obs])
            is_new[:, :, stack:-1] = ~is_shifted[..., None]
        new_frames = [np.concatenate(pair, 2)[is_new] for pair in zip(obs, next_obs, strict=True)]
        obs_ids, next_ids = _frame_ids(is_new, head_ids, self.frames.end)
        self._make_room(len(new_frames[0]))
        self.frames.append(new_frames)
        columns = nest.leaves([batch[name] for name in self._columns])
        values = [obs_ids, next_ids, self._episodes(continues, head_episode), *columns]
        self.steps.append([array.reshape(time * envs, *array.shape[2:]) for array in values])

    def _episodes(self, continues: np.ndarray, head_episode: Any) -> np.ndarray:
        """For steps about to be appended: the id of the first step of each one's episode."""
        ids = np.arange(self.steps.end, self.steps.end + continues.size).reshape(continues.shape)
        episodes = np.maximum.accumulate(np.where(continues, head_episode, ids))
        self.longest_episode = max(self.longest_episode, int((ids - episodes).max(initial=0)) // self.envs + 1)
        return episodes

    def _ended(self, ids: np.ndarray) -> np.ndarray:
        terminated, truncated = self.steps.take(ids, (self._columns["terminated"], self._columns["truncated"]))
        return terminated | truncated

    def _make_room(self, count: int) -> None:
        if len(self.frames) + count > self.frames.size:
            self._release_frames()
            spare = self.frames.size - len(self.frames) - count
            if spare < self.capacity // 64:  # enough that releasing, which scans all steps, stays rare
                self.frames.grow(self.capacity // 16 - spare + 1)

    def _release_frames(self) -> None:
        """Frees the frames that no step refers to any more."""
        steps, oldest = self.steps, self.frames.end
        if len(steps):
            is_full = len(steps) == steps.size
            first = steps.slots(steps.start)
            in_use = slice(None) if is_full else slice(first, first + len(steps))
            oldest = int(steps.arrays[_OBS_IDS][in_use].min())
        self.frames.start = oldest

    def _rows(self) -> np.ndarray:
        """All steps' ids, as `[time, envs]`."""
        return np.arange(self.steps.start, self.steps.end).reshape(-1, self.envs)

    def _relayout(self, ids: np.ndarray) -> np.ndarray:
        """Keep only the newest of these `[time, envs]` steps that fit, under new ids. Returns their old ids."""
        self.envs = ids.shape[1]
        ids = ids[-(self.capacity // self.envs) :]
        values = self.steps.take(ids, range(len(self.steps.arrays)))
        continues = np.zeros(ids.shape, bool)
        continues[1:] = ~self._ended(ids[:-1]) & (values[_NEXT_IDS][:-1] == values[_OBS_IDS][1:]).all(-1)
        size = self.capacity // self.envs * self.envs
        self.steps = Table(self.steps.arrays, size, -(-self.steps.end // size) * size)
        values[_EPISODE] = self._episodes(continues, 0)
        self.steps.append([array.reshape(ids.size, *array.shape[2:]) for array in values])
        return ids.ravel()

    def cut_episodes(self, envs: np.ndarray) -> None:
        if len(self) and len(envs) == self.envs and envs.any():
            self.steps.edit(self.steps.end - self.envs + np.flatnonzero(envs), self._columns["truncated"], True)

    @property
    def column_names(self) -> list[str]:
        return list(self.layout)

    def read(self, name: str, ids: np.ndarray, key: str | None = None) -> Nest:
        """One column of the steps `ids`, which may have any shape. `key` picks one entry of a Dict observation."""
        if name in self._columns:
            table, columns = self.steps, self._columns[name]
        else:
            table, columns = self.frames, self._obs_columns if key is None else self._obs_columns[key]
            [ids] = self.steps.take(ids, [_OBS_IDS if name == "obs" else _NEXT_IDS])
            ids = ids if self.frame_stack > 1 else ids[..., 0]
        if isinstance(columns, int):
            return table.take(ids, [columns])[0]
        return nest.pack_as(columns, table.take(ids, nest.leaves(columns)))

    def episode_of(self, ids: np.ndarray) -> np.ndarray:
        """The id of the first step of each one's episode, which may since have been overwritten."""
        return self.steps.take(ids, [_EPISODE])[0]

    def is_in_episode(self, ids: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        return (ids < self.steps.end) & (self.episode_of(np.minimum(ids, self.steps.end - 1)) == episodes)

    def header(self) -> dict[str, Any]:
        if not self.envs:
            return {}
        self._release_frames()
        spans = {"steps": (self.steps.start, self.steps.end), "frames": (self.frames.start, self.frames.end)}
        fields = {
            name: getattr(self, name) for name in ("capacity", "frame_stack", "envs", "longest_episode", "layout")
        }
        return fields | spans

    def segments(self) -> dict[str, Segment]:
        if not self.envs:
            return {}
        self._release_frames()
        return {
            f"{name}-{first}-{end}": segment
            for name in ("steps", "frames")
            for (first, end), segment in getattr(self, name).segments(self.capacity).items()
        }

    def load(self, header: Mapping[str, Any], segments: Iterable[tuple[str, Any, Any]]) -> np.ndarray | None:
        """Fill a new ring. If steps had to be dropped or moved, returns the old ids of those that remain."""
        if not header:
            return None
        capacity, self.capacity, self.frame_stack = self.capacity, header["capacity"], header["frame_stack"]
        self._allocate(header["layout"], header["envs"], header["steps"][0], header["frames"])
        self.longest_episode = header["longest_episode"]
        self._dropped_columns = set(_LATER_COLUMNS) - self.layout.keys()
        lost = []
        for name, arrays, receipt in segments:
            table, first, end = name.partition("-")[0], *map(int, name.split("-")[1:])
            (self.steps if table == "steps" else self.frames).load_segment((first, end), arrays, receipt)
            lost += [(table, first, end)] if arrays is None else []
        if not lost and capacity == self.capacity:
            return None
        rows = self._rows()
        frame_ids = np.concatenate(self.steps.take(rows, (_OBS_IDS, _NEXT_IDS)), -1)
        is_whole = np.ones(len(rows), bool)
        for table, first, end in lost:
            ids = rows[..., None] if table == "steps" else frame_ids
            is_whole &= ~((first <= ids) & (ids < end)).any((1, 2))
        self.capacity = capacity
        self.require_memory(self.layout["obs"])
        return self._relayout(rows[is_whole])


def _all_equal(first: list[np.ndarray], second: list[np.ndarray]) -> np.ndarray:
    """Whether two `[time, envs, ...]` observations are equal in every leaf."""
    equal = [(a == b).reshape(*a.shape[:2], -1).all(-1) for a, b in zip(first, second, strict=True)]
    return equal[0] if len(equal) == 1 else np.all(equal, 0)


def _frame_ids(is_new: np.ndarray, head_ids: np.ndarray, first_id: int) -> tuple[np.ndarray, np.ndarray]:
    """The frame ids of obs and of next_obs. An env's stored frames form a stream, and each is its last `stack`."""
    (time, envs, _), stack = is_new.shape, head_ids.shape[1]
    ids = (first_id - 1 + is_new.cumsum()).reshape(is_new.shape)
    if stack == 1:  # the same in a fifth of the time
        next_ids = ids[..., 1:]
        return np.where(is_new[..., :1], ids[..., :1], np.concatenate([head_ids[None], next_ids[:-1]])), next_ids

    def by_env(head: np.ndarray, offered: np.ndarray) -> np.ndarray:
        return np.concatenate([head, offered.transpose(1, 0, 2).reshape(envs, -1)], 1)

    is_kept = by_env(np.ones((envs, stack), bool), is_new)
    stream = by_env(head_ids, ids)[is_kept]
    counts = is_kept.cumsum().reshape(envs, -1)[:, stack:].reshape(envs, time, 2, stack)[..., -1]
    windows = stream[counts.transpose(2, 1, 0)[..., None] + np.arange(-stack, 0)]
    return windows[0], windows[1]

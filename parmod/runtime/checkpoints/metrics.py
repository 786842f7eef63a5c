"""Averages metrics over rounds, and writes them to metrics.jsonl and TensorBoard with each step appearing once."""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from parmod.runtime.checkpoints.folder import METRICS, TENSORBOARD
from parmod.runtime.trackers.base import Histograms, Line, Tracker
from parmod.runtime.trackers.tensorboard_events import EVENT_FILES, TensorBoardTracker
from parmod.system.files import json_text, naming_failures
from parmod.utils.schedules import InForce


class Averages:
    """What has been reported since the last line. It is part of a checkpoint, so a resume changes no line."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._sums: dict[str, list[float]] = dict(state["sums"]) if state else {}
        self._histograms: dict[str, np.ndarray] = dict(state["histograms"]) if state else {}
        self.reports_success: bool = state["reports_success"] if state else False

    def add(self, name: str, value: Any) -> None:
        """NaN stands for no value. An infinity is one, and makes the mean infinite."""
        if isinstance(value, InForce):
            self.forget([name])
        if getattr(value, "ndim", 0):
            if (finite := value[np.isfinite(value)]).size:
                self._histograms[name] = finite
            values = value[~np.isnan(value)]
            if not values.size:
                return
            with np.errstate(invalid="ignore"):  # infinities of both signs
                value = values.mean()
        elif math.isnan(value):
            return
        total = self._sums.setdefault(name, [0.0, 0])
        total[0] += float(value)
        total[1] += 1

    def add_episodes(self, episodes: Iterable[Any]) -> None:
        for episode in episodes:
            self.add("episode_return", episode.total_reward)
            self.add("episode_length", episode.length)
            self.add("episode_success", bool(episode.success))  # many envs report only their successes
            self.reports_success |= episode.success is not None

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._sums.pop(name, None)

    def take(self) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        means = {name: total / count for name, (total, count) in self._sums.items()}
        if "episode_return" in means:
            means["episodes"] = self._sums["episode_return"][1]
        if not self.reports_success:
            means.pop("episode_success", None)
        histograms, self._sums, self._histograms = self._histograms, {}, {}
        return means, histograms

    def get_state(self) -> dict[str, Any]:
        return {"sums": self._sums, "histograms": self._histograms, "reports_success": self.reports_success}


class MetricsWriter:
    """Opening it cuts the files back to `sizes`, which a checkpoint got from `sync`."""

    def __init__(
        self,
        jobdir: Path,
        sizes: Mapping[str, int],
        env_steps: int,
        *,
        tensorboard: bool,
        record: Mapping[str, Any] | None = None,
    ) -> None:
        self._jobdir = jobdir
        self._sizes: dict[str, int] = {}
        self._files: dict[str, BinaryIO] = {}
        for path in [jobdir / METRICS, *jobdir.glob(f"{TENSORBOARD}/{EVENT_FILES}")]:
            name = path.relative_to(jobdir).as_posix()
            with naming_failures(path):
                if path.exists() and sizes.get(name):
                    self._sizes[name] = _cut(path, sizes[name])
                else:
                    path.unlink(missing_ok=True)
        self._write(METRICS, b"")
        self._tracker: Tracker | None = None
        if tensorboard:
            self._tracker = TensorBoardTracker(lambda name, data: self._write(f"{TENSORBOARD}/{name}", data))
            self._tracker.start((record or {}).get("id", ""), (record or {}).get("settings", {}), env_steps)

    def write(self, line: Line, histograms: Histograms) -> None:
        self._write(METRICS, json_text(line).encode() + b"\n")
        if self._tracker:
            self._tracker.log([line], histograms)

    def _write(self, name: str, data: bytes) -> None:
        with naming_failures(self._jobdir / name):
            if name not in self._files:
                (self._jobdir / name).parent.mkdir(exist_ok=True)
                self._files[name] = (self._jobdir / name).open("ab")
            self._files[name].write(data)
            self._files[name].flush()

    def sync(self) -> dict[str, int]:
        for name, file in self._files.items():
            with naming_failures(self._jobdir / name):
                os.fsync(file.fileno())
            self._sizes[name] = file.tell()
        return dict(self._sizes)

    def close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # every write was flushed, and a failed one was reported then
                file.close()


def _cut(path: Path, size: int) -> int:
    if path.stat().st_size < size:  # someone else has shortened it
        size = path.read_bytes().rfind(b"\n") + 1 if path.name == METRICS else path.stat().st_size
    os.truncate(path, size)
    return size

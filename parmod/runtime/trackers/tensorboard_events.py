"""TensorBoard's event files, written without TensorFlow."""

import io
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from parmod.runtime.trackers.base import Histograms, Line

EVENT_FILES = "events.out.tfevents.*.parmod"
_AXES = ("round", "env_steps")


class TensorBoardTracker:
    """`append` adds bytes to a file of that name. Its owner syncs the files, and cuts them back on a resume."""

    def __init__(self, append: Callable[[str, bytes], None]) -> None:
        self._append = append
        self._name = EVENT_FILES.replace("*", f"{time.time():.6f}")

    def start(self, job_id: str, settings: Mapping[str, Any], env_steps: int) -> int:
        """Each start has a file, whose first event tells a running TensorBoard to forget the later steps."""
        self._write(event_pb2.Event(file_version="brain.Event:2"))
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(event_pb2.Event(step=env_steps + 1, session_log=start))
        return env_steps

    def log(self, lines: Sequence[Line], histograms: Histograms) -> None:
        for line in lines:
            self._write(self._event(line, histograms if line is lines[-1] else {}))

    def _event(self, line: Line, histograms: Histograms) -> Any:
        event = event_pb2.Event(step=line["env_steps"])
        for name, value in line.items():
            if name not in _AXES:
                event.summary.value.add(tag=name, simple_value=value)
        for name, values in histograms.items():
            counts, edges = np.histogram(values, 30) if np.ptp(values) > 1e-9 * abs(values).max() else _one_bin(values)
            moments = {"num": values.size, "sum": values.sum(), "sum_squares": np.square(values).sum()}
            bins = {"min": values.min(), "max": values.max(), "bucket_limit": edges[1:], "bucket": counts}
            event.summary.value.add(tag=f"{name}/histogram", histo=moments | bins)
        return event

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        self._append(self._name, record.getvalue())

    def checkpoint(self, env_steps: int) -> None:
        pass

    def close(self, status: str) -> None:
        pass


def _one_bin(values: np.ndarray) -> tuple[list[int], list[float]]:
    return [values.size], [values.min(), values.max()]

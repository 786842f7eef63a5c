"""A process that reads a job's metrics.jsonl as it grows, and gives a tracker every line that it lacks.

So an outage, a kill or a tracker that is added late loses nothing, and a repeated step is sent only once.
"""

import contextlib
import fcntl
import json
import os
import re
import select
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.folder import METRICS, TRACKERS, JobFolder
from parmod.runtime.config.stored_settings import flat_settings
from parmod.runtime.trackers.base import Line, Tracker
from parmod.runtime.trackers.mlflow_runs import MlflowTracker
from parmod.runtime.trackers.wandb_runs import WandbTracker
from parmod.stores.parameters import redact
from parmod.system.signals import leave_stops_to_the_driver
from parmod.utils import secrets

_TRACKERS: dict[str, Any] = {"mlflow": MlflowTracker, "wandb": WandbTracker}
_POLL_SECONDS, _LONGEST_PAUSE = 1.0, 60.0
_BATCH_VALUES = 1_000  # what MLflow takes in one request


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._start, self._last = path, 0, b""

    def new_lines(self) -> Iterator[Line]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._start)
            if file.read(len(self._last)) != self._last:  # the job went back to a checkpoint
                self._start, self._last = file.seek(0), b""
            for text in file:
                if text.endswith(b"\n"):
                    self._start, self._last = self._start + len(self._last), text
                    yield json.loads(text)


def _batches(lines: Iterator[Line]) -> Iterator[list[Line]]:
    batch, size = list[Line](), 0
    for line in lines:
        if batch and size + len(line) > _BATCH_VALUES:
            yield batch
            batch, size = [], 0
        batch.append(line)
        size += len(line)
    if batch:
        yield batch


class Follower:
    def __init__(self, tracker: Tracker, folder: JobFolder, job_id: str, note_progress: Callable[[], None]) -> None:
        self._tracker, self._folder, self._id = tracker, folder, job_id
        self._note_progress = note_progress
        self._tail: _Tail | None = None
        self._sent = self._checkpoint = 0

    def catch_up(self, ending: str | None) -> None:
        """After an error, the next call starts the tracker anew."""
        tail, self._tail, record = self._tail, None, self._folder.require_record()
        if record["id"] != self._id:  # the folder was overwritten
            return
        newest = next(self._folder.checkpoints.newest_first(), None)
        checkpoint = newest.manifest.get("env_steps", 0) if newest else 0
        if tail is None:
            self._sent = self._tracker.start(self._id, flat_settings(record["settings"]), checkpoint)
            tail, self._checkpoint = _Tail(self._folder.path / METRICS), 0
        for lines in _batches(line for line in tail.new_lines() if line["env_steps"] > self._sent):
            self._tracker.log(lines, {})
            self._sent = lines[-1]["env_steps"]
            self._note_progress()
        if checkpoint != self._checkpoint:
            self._tracker.checkpoint(checkpoint)
            self._checkpoint = checkpoint
        if ending:
            self._tracker.close(ending)
        self._tail = tail


class _Ending(threading.Thread):
    """Waits for the job's end, and then ends this process once it has made no progress for `patience` seconds."""

    def __init__(self, job_process: int, patience: float) -> None:
        super().__init__(daemon=True)
        self._job_process, self._patience = job_process, patience
        self.has_come, self.has_progressed = threading.Event(), threading.Event()
        self.status: str | None = None

    def run(self) -> None:
        # A child that the job forked may hold the pipe open after a kill.
        while not (is_told := select.select([0], [], [], 0.2)[0]) and os.getppid() == self._job_process:
            pass
        self.status = (is_told and os.read(0, 64).decode().strip()) or "stopped"
        self.has_come.set()
        while self.has_progressed.wait(self._patience):
            self.has_progressed.clear()
        os._exit(1)


def _main(name: str, jobdir: str, job_id: str, job_process: str, patience: str) -> int:
    leave_stops_to_the_driver()
    reports = os.dup(1)
    os.dup2(2, 1)
    ending, folder = _Ending(int(job_process), float(patience)), JobFolder(jobdir)
    ending.start()
    with contextlib.suppress(OSError):  # waits for the follower of a killed job, where there are locks
        fcntl.flock(os.open(folder.path / TRACKERS / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX)

    def report(text: str) -> None:
        with contextlib.suppress(OSError):  # the job has gone
            os.write(reports, " ".join(text.split())[:300].rstrip(".").encode() + b"\n")

    def note_progress() -> None:
        ending.has_progressed.set()
        if ending.status:
            report("")

    follower, pause = None, _POLL_SECONDS
    while True:
        status = ending.status
        try:
            follower = follower or Follower(
                _TRACKERS[name](_run_name(folder), folder.path / TRACKERS), folder, job_id, note_progress
            )
            follower.catch_up(status)
            pause = _POLL_SECONDS
        except Exception as error:  # the libraries' errors share no base class
            if pause == _POLL_SECONDS:  # once for each outage
                print(_without_passwords(traceback.format_exc()), flush=True)
                report(_without_passwords(str(error) or repr(error)))
            pause = min(2 * pause, _LONGEST_PAUSE)
        if status:
            return int(pause != _POLL_SECONDS)
        ending.has_come.wait(pause)


def _run_name(folder: JobFolder) -> str:
    """A study's runs are named by their settings alone, so they get the study's name too."""
    return f"{folder.path.parent.name}/{folder.path.name}" if "=" in folder.path.name else folder.path.name


def _without_passwords(text: str) -> str:
    return re.sub(r"\w+://\S+", lambda match: redact(match[0]), secrets.hidden(text))


if __name__ == "__main__":
    os._exit(_main(*sys.argv[1:]))  # without waiting for a library's threads

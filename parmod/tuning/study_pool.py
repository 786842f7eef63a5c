"""Runs a study's jobs in a few reused processes. Similar jobs in one process share their compiled code."""

import contextlib
import dataclasses
import logging
import math
import os
import selectors
import signal
from collections import deque
from collections.abc import Callable

import psutil

from parmod.runtime.placements.process import ProcessHost
from parmod.runtime.placements.rpc import CodeBundle, Note, build_call
from parmod.system import libraries, machine
from parmod.system.ram import memory_limit
from parmod.system.signals import Stopper
from parmod.tuning.study import Study, StudyRun
from parmod.tuning.study_runner import Runner
from parmod.utils.errors import HostLostError, ParmodError

logger = logging.getLogger(__name__)
_RUN_BYTES = 1_000_000_000  # about what TensorFlow and a small job take
_POLL_SECONDS = 0.2


@dataclasses.dataclass
class _Slot:
    host: ProcessHost
    threads: int
    run: StudyRun
    is_built: bool = False


def _threads(run: StudyRun) -> int:
    """The thread count that the job would have alone, since the count changes its bits."""
    return run.config.threads if run.config else libraries.default_threads()


def _cores_of(run: StudyRun) -> int:
    """The cores that a run keeps busy. Threads that nobody asked for mostly sleep, so they count as one."""
    if run.config is None:
        return 1
    has_processes = run.config.placement != "inline" or run.config.mode == "async"
    return max(run.job.given("threads", int, 0), run.config.all_workers if has_processes else 0, 1)


class Pool:
    def __init__(self, study: Study, parallel: int | None) -> None:
        runs, options = study.runs, study.options
        memory = min(psutil.virtual_memory().available, memory_limit())
        fitting = min(machine.usable_cores() // max(map(_cores_of, runs)), memory // _RUN_BYTES)
        self._size, self._options = parallel or max(fitting, 1), options
        self._bundle = study.bundle
        # A finished run is opened too, since it may have something to say or to send, but last.
        runs = [run for run in runs if not run.misses_changes]
        self._waiting, self._slots = deque(sorted(runs, key=lambda run: run.status == "finished")), list[_Slot]()
        self._warned: set[str] = set()

    def run(self, show: Callable[[], None]) -> None:
        """Sets the `status` of each run that it starts. `show` is called whenever there may be progress."""
        with Stopper(self._options.max_minutes, owns_process=False) as self._stopper:
            self._stopper.grace_seconds = math.inf  # each job has its own
            try:
                while self._slots or (self._waiting and not self._stopper.reason):
                    while len(self._slots) < self._size and self._waiting and not self._stopper.reason:
                        self._open(self._waiting.popleft())
                    for slot in self._ready():
                        self._handle_reply(slot)
                    show()
            finally:
                for slot in self._slots:
                    slot.host.close()

    def _open(self, run: StudyRun) -> None:
        call = build_call(CodeBundle.without_code(), _threads(run), Runner)
        self._slots.append(_Slot(ProcessHost(run.name, call, dict(os.environ)), _threads(run), run))

    def _ready(self) -> list[_Slot]:
        with selectors.PollSelector() as selector:
            for slot in self._slots:
                slot.host.disconnect_if_dead()
                selector.register(slot.host.connection, selectors.EVENT_READ, slot)
                if self._stopper.reason and slot.is_built:  # again and again, as its job may not be listening yet
                    slot.host.signal(signal.SIGUSR1)
            return [key.data for key, _ in selector.select(_POLL_SECONDS)]

    def _handle_reply(self, slot: _Slot) -> None:
        run = slot.run
        try:
            if not slot.host.has_started:
                slot.host.finish_starting()
                return
            reply = slot.host.receive()
            if isinstance(reply, Note):
                self._handle_note(run, reply)
                return
            if slot.is_built:
                run.status, run.env_steps, run.error = reply
                self._report(run)
                if run.status == "failed" or not (self._waiting and _threads(self._waiting[0]) == slot.threads):
                    return self._retire(slot)
                run = slot.run = self._waiting.popleft()
            slot.is_built, slot.host.name = True, run.name
            if self._stopper.reason:
                return self._retire(slot)
            options = dataclasses.replace(self._options, max_minutes=None, overwrite=run.overwrites, code=run.code)
            slot.host.send("run", self._bundle, run.name, run.values, run.job._earlier, options, slot.threads)
        except ParmodError as error:
            is_lost = isinstance(error, HostLostError)
            run.status = "stopped" if is_lost and self._stopper.reason else "failed"
            run.error = "Its process died (killed, or out of memory)." if is_lost else str(error)
            self._report(run)
            self._retire(slot)

    def _handle_note(self, run: StudyRun, note: Note) -> None:
        if isinstance(note.content, int):
            run.env_steps = note.content
        elif (kind := note.content.partition(": ")[0]) not in self._warned:  # most warnings come from every run
            self._warned.add(kind)
            logger.warning("%s: %s", run.name, note.content)

    def _report(self, run: StudyRun) -> None:
        cause = run.error.strip().rpartition("\n")[2] if run.status == "failed" else ""
        logger.info("%s %s at %s steps.%s", run.name, run.status, f"{run.env_steps:,}", cause and f" {cause}")

    def _retire(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        with contextlib.suppress(OSError):
            slot.host.close()

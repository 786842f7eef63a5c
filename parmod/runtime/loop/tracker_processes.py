"""Starts and ends the processes that feed a job's metrics to MLflow or Weights & Biases.

In the job's own process, their libraries could hang it, and would draw from its random numbers.
"""

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from parmod.runtime.checkpoints.folder import TRACKERS, JobFolder
from parmod.runtime.config.job_config import JobConfig
from parmod.system.imports import absolute_sys_path
from parmod.utils.errors import missing_extra

logger = logging.getLogger(__name__)


def require_trackers(config: JobConfig) -> None:
    for name in config.tracker:
        if importlib.util.find_spec(name) is None:
            raise missing_extra(f"tracker={name}", name)


class Followers:
    """Each is told on its standard input how the job ended, and reports trouble on its standard output.

    An empty line there says that it is still catching up.
    """

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._processes: dict[str, subprocess.Popen] = {}
        self._patience = 0.0

    def start(self, config: JobConfig, job_id: str) -> None:
        self._patience = config.tracker_timeout
        for name in set(config.tracker) - self._processes.keys():
            arguments = name, str(self._folder.path), job_id, str(os.getpid()), str(self._patience)
            try:
                self._log_of(name).parent.mkdir(exist_ok=True)
                with self._log_of(name).open("ab") as log:
                    process = self._processes[name] = subprocess.Popen(
                        [sys.executable, "-P", "-m", "parmod.runtime.loop.follower", *arguments],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=log,
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(absolute_sys_path())},
                        start_new_session=True,  # so that it outlives a kill, and closes the run
                    )
            except OSError as error:
                logger.warning("The tracker %s could not start, and the job goes on without it: %s", name, error)
                continue
            logger.info("Tracking with %s, under the id %s.", name, job_id)
            assert process.stdout is not None
            os.set_blocking(process.stdout.fileno(), False)

    def _log_of(self, name: str) -> Path:
        return self._folder.path / TRACKERS / f"{name}.log"

    def pass_on_warnings(self) -> bool:
        """Returns whether any has made progress."""
        has_progressed = False
        for name, process in self._processes.items():
            assert process.stdout is not None
            for line in (process.stdout.read() or b"").decode(errors="replace").splitlines():
                if line:
                    logger.warning("The tracker %s failed: %s. The job goes on, and it is tried again.", name, line)
                has_progressed |= not line
        return has_progressed

    def close(self, status: str) -> None:
        for process in self._processes.values():
            assert process.stdin is not None
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(f"{status}\n".encode())
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline and any(process.poll() is None for process in self._processes.values()):
            time.sleep(0.02)
            if self.pass_on_warnings():
                deadline = time.monotonic() + self._patience
        self.pass_on_warnings()
        while self._processes:
            name, process = self._processes.popitem()
            with process:
                process.kill()
            if process.returncode:
                logger.warning(
                    "The tracker %s may lack some metrics; see %s. Resume the job to send them.",
                    name,
                    self._log_of(name),
                )

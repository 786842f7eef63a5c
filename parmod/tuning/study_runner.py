"""One of a study's processes. It runs jobs in turn, and leaves nothing of one for the next but compiled code."""

import gc
import logging
import sys
import time
import traceback
from typing import Any

import gymnasium as gym

from parmod.runtime.loop.interruptions import run_job
from parmod.runtime.loop.session import StartOptions
from parmod.runtime.placements.rpc import CodeBundle, DriverLine
from parmod.system.sources import is_users
from parmod.tuning.study import job_of
from parmod.utils import caller
from parmod.utils.errors import ParmodError
from parmod.utils.secrets import scrubbed

_PROGRESS_SECONDS = 0.5


class _Warnings(logging.Handler):
    """Sends each warning to the driver at once. A reply's logs would come only at the job's end."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            DriverLine.note(scrubbed(record.getMessage()))


class Runner:
    def __init__(self, _nothing: None) -> None:
        logging.getLogger("parmod").handlers = [_Warnings()]
        self._packages = {name.partition(".")[0] for name in sys.modules}
        self._env_ids: list[str] = []
        self._built_in_ids = set(gym.registry)
        self._has_run = False
        gc.freeze()  # so that a collection passes over the libraries

    def run(
        self, bundle: CodeBundle, name: str, values: dict[str, Any], earlier: Any, options: StartOptions, threads: int
    ) -> tuple[str, int, str]:
        """Returns the job's status, its steps and any error. `earlier` are stored settings for a new run to take."""
        self._forget_last_job()
        job, ids, _ = bundle.unpack()
        job._earlier = earlier
        gym.registry.update(ids)
        self._env_ids = list({*ids, *bundle.gym_ids} - self._built_in_ids)
        self._steps, self._reported_at = 0, 0.0
        try:
            with caller.command_line():
                summary = run_job(job_of(job, name, values)._with_job_settings(threads=threads), options, self._observe)
        except KeyboardInterrupt:  # its round outlasted the grace period
            return "stopped", self._steps, ""
        except Exception as error:
            text = str(error) if isinstance(error, ParmodError) else f"\n{traceback.format_exc()}"
            return "failed", self._steps, scrubbed(text)
        finally:
            sys.stdout.flush()
        return summary.status, summary.env_steps, ""

    def _observe(self, trainer: Any) -> None:
        self._steps = trainer.progress.env_steps
        if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            DriverLine.note(self._steps)

    def _forget_last_job(self) -> None:
        """The user's modules are imported anew, since a job may have changed their globals. Native code cannot be."""
        from parmod.system.tf_internals import reset_uids

        reset_uids()  # layers' names end up in graphs
        new = {name: module for name, module in sys.modules.items() if name.partition(".")[0] not in self._packages}
        self._packages |= {name.partition(".")[0] for name, module in new.items() if not _can_be_imported_anew(module)}
        for name in new:
            if name.partition(".")[0] not in self._packages:
                del sys.modules[name]
        for name in self._env_ids:
            gym.registry.pop(name, None)
        if self._has_run:
            gc.collect()  # a job's buffers may be large, and lie in cycles
        self._has_run = True

    def close(self) -> None:
        pass


def _can_be_imported_anew(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return (file.endswith(".py") if file else hasattr(module, "__path__")) and is_users(module)

"""A job as a Weights & Biases run, in the project and the mode that its own variables and settings name."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parmod.runtime.trackers.base import Histograms, Line
from parmod.system.files import atomic_file
from parmod.utils.errors import ParmodError

_SETTINGS: dict[str, Any] = {
    "init_timeout": 15,
    "finish_timeout": 20,
    "x_transaction_log_flush_interval": 1,
    "stop_fn": lambda: None,  # its Stop button would end this process, and not the job
    # These would describe the process that sends the metrics, and not the one that trains.
    "console": "off",
    "x_disable_stats": True,
    "x_disable_meta": True,
}


class WandbTracker:
    def __init__(self, name: str, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.pop("WANDB_SERVICE", None)  # the job's own process may have one, which would end with it
        import wandb

        self._name, self._folder, self._wandb = name, folder, wandb

    def start(self, job_id: str, settings: Mapping[str, Any], env_steps: int) -> int:
        wandb = self._wandb
        wandb.teardown()  # or the id of a start that failed would stay in use
        defaults = wandb.setup().settings
        if defaults.mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
            raise ParmodError("There is no API key. Run `wandb login`, or set WANDB_MODE=offline")
        run = self._run = wandb.init(
            id=job_id,
            name=defaults.run_name or self._name,
            project=defaults.project or "parmod",
            dir=os.environ.get("WANDB_DIR") or self._folder,
            resume="allow",
            settings=wandb.Settings(**_SETTINGS),
        )
        run.config.update(dict(settings), allow_val_change=True)
        run.define_metric("*", step_metric="env_steps")
        # Offline, each start is a new folder that knows nothing of the others.
        self._marker = self._folder / f"wandb-{job_id}.steps"
        if run.offline:
            self._steps = int(self._marker.read_text()) if self._marker.exists() else 0
        else:
            self._steps = int(run.summary.get("env_steps", 0))
        return self._steps

    def log(self, lines: Sequence[Line], histograms: Histograms) -> None:
        for line in lines:
            self._run.log(dict(line), step=line["env_steps"], commit=True)
            self._steps = line["env_steps"]

    def checkpoint(self, env_steps: int) -> None:
        self._run.summary["checkpoint_steps"] = env_steps

    def close(self, status: str) -> None:
        is_offline = self._run.offline
        self._run.finish(exit_code=int(status == "failed"))
        self._wandb.teardown()
        if is_offline:  # only now are the lines on the disk
            with atomic_file(self._marker) as file:
                file.write(str(self._steps).encode())

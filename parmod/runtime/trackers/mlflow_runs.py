"""A job as an MLflow run, in the store and the experiment that MLflow's own variables name."""

import fcntl
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parmod.runtime.trackers.base import Histograms, Line
from parmod.system.files import atomic_path

_ID_TAG = "parmod.id"  # MLflow does not let a client choose a run's id
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # its own retries take four minutes, and the caller tries again anyway
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


class MlflowTracker:
    def __init__(self, name: str, _folder: Path) -> None:
        os.environ.update(_DEFAULTS | dict(os.environ))
        import mlflow

        self._name, self._mlflow = name, mlflow

    def start(self, job_id: str, settings: Mapping[str, Any], env_steps: int) -> int:
        self._create_sqlite_store(self._mlflow.get_tracking_uri())
        client = self._client = self._mlflow.MlflowClient()
        experiment = self._experiment()
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{job_id}'", max_results=1)
        run = found[0] if found else client.create_run(experiment, run_name=self._name, tags={_ID_TAG: job_id})
        self._run, entities = run.info.run_id, self._mlflow.entities
        client.update_run(self._run, status="RUNNING")
        # A param can never change, so a changed setting's present value goes into a tag.
        known, values = run.data.params, {_safe_name(key): str(value)[:6000] for key, value in settings.items()}
        params = [entities.Param(key, value) for key, value in values.items() if key not in known]
        changed = [
            key for key, value in values.items() if known.get(key, value) != value or f"now.{key}" in run.data.tags
        ]
        client.log_batch(self._run, params=params, tags=[entities.RunTag(f"now.{key}", values[key]) for key in changed])
        return int(run.data.metrics.get("env_steps", 0))

    def _create_sqlite_store(self, uri: str) -> None:
        """Create it atomically. MLflow leaves a broken store if two processes create it at once, or one is killed."""
        if not uri.startswith("sqlite:///"):
            return
        from sqlalchemy import make_url  # whether a path in a URL is percent-encoded depends on its version

        url = make_url(uri)
        if (path := Path(url.database or "")).exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if not path.exists():
                with atomic_path(path) as temporary:
                    self._mlflow.MlflowClient(url.set(database=str(temporary)).render_as_string()).search_experiments()
        finally:
            os.close(folder)

    def _experiment(self) -> str:
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except self._mlflow.MlflowException:
            if found := self._client.get_experiment_by_name(name):  # another job was first
                return found.experiment_id
            raise

    def log(self, lines: Sequence[Line], histograms: Histograms) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        points = [
            (name, value, line["env_steps"]) for line in lines for name, value in line.items() if value is not None
        ]
        metrics = [metric(_safe_name(name), float(value), now, steps) for name, value, steps in points]
        self._client.log_batch(self._run, metrics, synchronous=True)

    def checkpoint(self, env_steps: int) -> None:
        self._client.set_tag(self._run, "parmod.checkpoint_steps", env_steps)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._run, _STATUSES[status])


def _safe_name(name: str) -> str:
    """A name that MLflow accepts: a plain relative path, without special characters."""
    parts = re.sub(r"[^/\w.\- :]", "_", name[:240]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)

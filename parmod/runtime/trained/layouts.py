"""The files in which a search or a study records what its jobs' folders do not."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.folder import REPLACED, JobFolder
from parmod.runtime.checkpoints.overwritten_job import holds_replaced_job
from parmod.system import files
from parmod.utils.errors import UsageError

SEARCH, TRIALS, TRIAL, STUDY = "search.json", "trials", "trial.json", ".study.json"


def is_trial_of(search_id: str, name: str) -> bool:
    """Whether a folder under `trials` belongs to this search. A search that Tune ran has no id, and Tune's names."""
    return bool(re.fullmatch(rf"{re.escape(search_id) or '[0-9a-f]{5}'}_[0-9]{{5,9}}", name))


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{path} is damaged: it is no JSON object.") from None


def _has_trained(folder: JobFolder) -> bool:
    return any(checkpoint.round for checkpoint in folder.checkpoints.newest_first())


def standing_job(folder: JobFolder) -> str | None:
    """The id of the folder's job. A job that is being overwritten counts until the new one has trained."""
    if holds_replaced_job(folder) and not _has_trained(folder):
        folder = JobFolder(folder.path / REPLACED)
    return (folder.read_record() or {}).get("id")


@dataclass
class StudyRecord:
    """A study's unfinished overwrites and failed runs. Without either, it has no file.

    `overwrites` has each run that an unfinished --overwrite named: the `id` of the job that was there, if any, and a
    digest of the job that is to replace it (`for`). That is None once the old job must go, whatever replaces it.
    """

    folder: Path
    overwrites: dict[str, dict[str, str | None]] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)  # a run that died, or never began, cannot say so itself

    @classmethod
    def read(cls, folder: Path) -> "StudyRecord":
        stored = read_object(folder / STUDY)
        return cls(folder, stored.get("overwrites", {}), stored.get("failed", []))

    def write(self) -> None:
        if self.overwrites or self.failed:
            files.write_json(self.folder / STUDY, {"overwrites": self.overwrites, "failed": self.failed})
        else:
            files.remove(self.folder / STUDY)

    def holds_old_job(self, name: str) -> bool:
        old = self.overwrites.get(name, {}).get("id")
        return old is not None and standing_job(JobFolder(self.folder / name)) == old

    def outdated(self) -> set[str]:
        """The runs whose old jobs no longer count, because the overwrite has begun."""
        old = set(filter(self.holds_old_job, self.overwrites))
        has_begun = any(_has_trained(JobFolder(self.folder / name)) for name in self.overwrites.keys() - old)
        return {name for name in old if has_begun or self.overwrites[name]["for"] is None}

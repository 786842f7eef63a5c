"""The checkpoint format: how one is committed, verified, set aside and pruned. It knows nothing of what it holds."""

import contextlib
import fnmatch
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from parmod.runtime.checkpoints import migrate
from parmod.system import files
from parmod.system.temporary import TEMPORARY, temporary_name
from parmod.utils import caller
from parmod.utils.errors import ParmodError, UsageError

FORMAT = migrate.FORMAT
CHECKPOINTS, SEGMENTS, DAMAGED, MANIFEST = "checkpoints", "segments", "damaged", "manifest.json"
JOB_FILE, WORKERS_FILE = "_job.npz", "_workers.npz"  # no scope starts with an underscore
_ROUND = "[0-9]" * 12
Manifest = dict[str, Any]


class Piece(NamedTuple):
    """Part of a file, or a whole segment. A segment that is already on disk comes without data."""

    name: str
    data: bytes | None
    is_segment: bool = False


@dataclass
class Checkpoint:
    folder: Path
    manifest: Manifest = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    lost_segments: set[str] = field(default_factory=set)
    manifest_sha256: str = ""  # of the file, since `manifest` has been upgraded

    @property
    def round(self) -> int:
        return int(self.folder.name)

    @property
    def name(self) -> str:
        """Its path within the job folder."""
        return f"{CHECKPOINTS}/{self.folder.name}"

    @property
    def was_pruned(self) -> bool:
        return bool(self.problems) and not os.path.lexists(self.folder)

    @property
    def lacks_only_segments(self) -> bool:
        return len(self.problems) == len(self.lost_segments) > 0

    def entries(self) -> dict[str, dict[str, Any]]:
        """The size and SHA-256 of every file that it needs, by path within the job folder."""
        in_folder = {f"{self.name}/{name}": entry for name, entry in self.manifest["files"].items()}
        return in_folder | {f"{SEGMENTS}/{name}": entry for name, entry in self.manifest["segments"].items()}


def refuse_newer_format(record: dict[str, Any], path: object) -> None:
    if isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise UsageError(f"{path} has format {record['format']}, and this parmod reads up to {FORMAT}. Upgrade parmod.")


def sealed(manifest: Manifest) -> bytes:
    """The manifest's bytes, with a checksum of the rest."""
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    checksum = hashlib.sha256(json.dumps(body).encode()).hexdigest()
    return json.dumps(body | {"checksum": checksum}, indent=1).encode()


def read_checkpoint(folder: Path) -> Checkpoint:
    """Reads and checks the manifest alone."""
    path = folder / MANIFEST
    try:
        data = path.read_bytes()
        manifest = dict(json.loads(data))
    except FileNotFoundError:
        return Checkpoint(folder, problems=[f"{path} is missing"])
    except (TypeError, ValueError):
        return Checkpoint(folder, problems=[f"{path} is not valid JSON"])
    checksums = (json.loads(sealed(manifest | {"format": number}))["checksum"] for number in range(FORMAT, 0, -1))
    if manifest.get("checksum") not in checksums:
        refuse_newer_format(manifest, path)  # unless the number itself is what was damaged
    if sealed(manifest) != data:
        return Checkpoint(folder, problems=[f"{path} does not match its checksum"])
    return Checkpoint(folder, migrate.manifest(manifest), manifest_sha256=files.sha256_of_bytes(data))


def problem_with(path: Path, entry: dict[str, Any]) -> str | None:
    try:
        if path.stat().st_size != entry["size"]:
            return f"{path} has {path.stat().st_size} bytes instead of {entry['size']}"
        return None if files.sha256_of(path) == entry["sha256"] else f"{path} does not match its checksum"
    except OSError as error:
        if error.errno not in files.GONE:
            raise
        return f"{path} is missing"


class Checkpoints:
    def __init__(self, jobdir: Path) -> None:
        self.jobdir = jobdir
        self.root = jobdir / CHECKPOINTS
        self._kept: dict[str, Checkpoint] = {}  # by the last prune

    def folder(self, round_number: int) -> Path:
        return self.root / f"{round_number:012d}"

    def newest_first(self) -> Iterator[Checkpoint]:
        """A running job may prune them meanwhile. If that takes the newest, there is a newer one."""
        while folders := sorted(self.root.glob(_ROUND), reverse=True):
            newest = read_checkpoint(folders[0])
            if not newest.was_pruned:
                yield newest
                yield from (one for one in map(read_checkpoint, folders[1:]) if not one.was_pruned)
                return

    def verify(self, checkpoint: Checkpoint, *, buffers: bool = True) -> Checkpoint:
        """Adds what is wrong with its files to its `problems`."""
        if not checkpoint.manifest:
            return checkpoint
        for name, entry in checkpoint.entries().items():
            is_segment = name.startswith(SEGMENTS)
            if buffers or not (is_segment or ".buffers" in name):
                problem = problem_with(files.inside(self.jobdir, name), entry)
                checkpoint.problems += [problem] if problem else []
                checkpoint.lost_segments |= {Path(name).name} if problem and is_segment else set()
        return checkpoint

    def read_states(self, checkpoint: Checkpoint) -> dict[str, bytes]:
        """Its files but the buffers', verified. Each is opened before any is read, so that pruning cannot take it."""
        entries = checkpoint.manifest.get("files", {})
        paths = {name: files.inside(checkpoint.folder, name) for name in entries if ".buffers" not in name}
        try:
            with contextlib.ExitStack() as closing:
                opened = {name: closing.enter_context(path.open("rb")) for name, path in paths.items()}
                contents = {name: file.read() for name, file in opened.items()}
        except OSError as error:
            if error.errno not in files.GONE:
                raise
            checkpoint.problems.append(f"{error.filename or checkpoint.folder} is missing")
            return {}
        damaged = [name for name, data in contents.items() if files.sha256_of_bytes(data) != entries[name]["sha256"]]
        checkpoint.problems += [f"{paths[name]} does not match its checksum" for name in damaged]
        return contents

    def commit(self, round_number: int, pieces: Iterable[Piece], describe: Any) -> Checkpoint:
        """Write the pieces, then the manifest that `describe()` begins, and publish them all by one rename."""
        folder = self.folder(round_number)
        staging = temporary_name(folder)
        try:
            with files.naming_failures(folder):
                files.make_folders(staging, below=self.jobdir)
            listed: Manifest = {"files": {}, "segments": {}}
            for (name, is_segment), parts in itertools.groupby(pieces, lambda piece: (piece.name, piece.is_segment)):
                if is_segment:
                    listed["segments"][name] = self._write_segment(next(parts))
                else:
                    listed["files"][name] = _write_file(staging, name, (part.data for part in parts))
            manifest = {"format": FORMAT, "round": round_number} | describe() | listed
            written = _write_file(staging, MANIFEST, [sealed(manifest)])
            with files.naming_failures(folder):
                for inner in {(staging / name).parent for name in [MANIFEST, *listed["files"]]}:
                    files.sync_folder(inner)
                staging.rename(folder)
                self._kept.pop(folder.name, None)  # a damaged one of this round may have been set aside
                files.sync_folder(self.root)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return Checkpoint(folder, migrate.manifest(manifest), manifest_sha256=written["sha256"])

    def _write_segment(self, piece: Piece) -> dict[str, Any]:
        path = files.inside(self.jobdir / SEGMENTS, piece.name)
        if piece.data is not None:
            with files.atomic_file(path, below=self.jobdir) as file:
                file.write(piece.data)
        return {"size": path.stat().st_size, "sha256": path.stem}

    def set_aside(self, checkpoint: Checkpoint) -> Path:
        names = (f"{checkpoint.folder.name}-{number}" for number in itertools.count(1))
        target = next(path for name in names if not (path := self.jobdir / DAMAGED / name).exists())
        with files.naming_failures(target):
            target.parent.mkdir(exist_ok=True)
            return checkpoint.folder.rename(target)

    def prune(self, keep: int, in_use: Collection[int] = ()) -> list[Checkpoint]:
        """Keep and return the newest `keep` and the best ones. Rounds `in_use` by an upload go at a later call."""
        names = sorted(fnmatch.filter(os.listdir(self.root), _ROUND), reverse=True)  # noqa: PTH208 (no Path for each)
        known = {name: self._kept.get(name) or read_checkpoint(self.root / name) for name in names}
        newest = known[names[0]].manifest
        bests = [newest["best"]["round"]] if newest["best"] else []
        spared = {self.folder(number).name for number in [*bests, *newest["former_bests"]]}
        wanted = {name: known[name] for age, name in enumerate(names) if age < keep or name in spared}
        kept = wanted | {name: known[name] for number in in_use if (name := self.folder(number).name) in known}
        if len(kept) < len(known) or not self._kept:
            with files.naming_failures(self.root):
                self._delete([known[name] for name in known.keys() - kept.keys()], list(kept.values()))
        self._kept = kept
        return [checkpoint for checkpoint in wanted.values() if checkpoint.manifest]

    def _delete(self, unwanted: list[Checkpoint], kept: list[Checkpoint]) -> None:
        """Delete the unwanted checkpoints, unused segments, and whatever a killed job left behind."""
        for checkpoint in unwanted:  # renamed first, so that a kill cannot leave half a checkpoint
            checkpoint.folder.rename(temporary_name(checkpoint.folder))
        if unwanted:
            files.sync_folder(self.root)
        for leftover in self.root.glob(TEMPORARY + "*"):
            files.remove(leftover)
        for leftover in self.jobdir.glob(TEMPORARY + "*"):
            if leftover.suffix in (".json", ".jsonl", ".log"):  # a video or a plot may be on its way
                files.remove(leftover)
        kept += map(read_checkpoint, self.jobdir.glob(f"{DAMAGED}/*"))
        used = {name for checkpoint in kept for name in checkpoint.manifest.get("segments", ())}
        for segment in self.jobdir.glob(f"{SEGMENTS}/*"):
            if segment.name not in used:
                files.remove(segment)


def _write_file(folder: Path, name: str, chunks: Iterable[Any]) -> dict[str, Any]:
    path, sha = files.inside(folder, name), hashlib.sha256()
    with files.naming_failures(path):
        files.make_folders(path.parent, below=folder)
        with path.open("xb") as file:
            for chunk in chunks:
                file.write(chunk)
                sha.update(chunk)
            file.flush()
            os.fsync(file.fileno())
            return {"size": file.tell(), "sha256": sha.hexdigest()}


def choose_checkpoint(checkpoints: Checkpoints, *, skip_lost_segments: bool) -> tuple[Checkpoint, list[Checkpoint]]:
    """The newest checkpoint that can be loaded, and the damaged ones after it. Changes nothing."""
    damaged: list[Checkpoint] = []
    for checkpoint in map(checkpoints.verify, checkpoints.newest_first()):
        if not checkpoint.problems or (skip_lost_segments and checkpoint.lacks_only_segments):
            return checkpoint, damaged
        damaged.append(checkpoint)
    problems = "".join(f"\n  {checkpoint.problems[0]}" for checkpoint in damaged) or " They are all gone."
    raise ParmodError(
        f"No checkpoint in {checkpoints.jobdir} is whole, and nothing was changed.{problems}\n"
        + (way_past_lost_segments(damaged) or "Restore the files from a copy, or start again in another folder.")
    )


def way_past_lost_segments(damaged: list[Checkpoint]) -> str:
    if not any(checkpoint.lacks_only_segments for checkpoint in damaged):
        return ""
    return (
        f"Only buffer segments are lost: {caller.switch('skip_lost_segments')} resumes without them, no longer exactly."
    )

"""Sends a trial's checkpoints to Tune's storage, without the buffer segments that the one before has put there."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parmod.runtime.checkpoints.format import SEGMENTS
from parmod.runtime.placements.ray_cluster import import_ray
from parmod.stores.deadlines import Patience
from parmod.system import files
from parmod.system.temporary import scratch_prefix
from parmod.tuning.storage import with_retries


class SharedSegments:
    """A mixin for tune.Trainable, which would upload every file each time. Each checkpoint is still complete."""

    _storage: Any
    _previous: Any = None  # the checkpoint that it saved or loaded last

    def store_seconds(self) -> float:
        raise NotImplementedError

    def restore(self, checkpoint: Any) -> None:
        load = functools.partial(super().restore, checkpoint)  # type: ignore[misc]
        self._previous = getattr(checkpoint, "checkpoint", None)  # a user may give a path instead
        if self._previous:
            _download(self._previous, load, self.store_seconds())
        else:
            load()

    def reset(self, *arguments: Any, **keywords: Any) -> bool:
        self._previous = None
        return super().reset(*arguments, **keywords)  # type: ignore[misc]

    def _report_class_trainable_checkpoint(self, folder: str, *arguments: Any) -> Any:
        persist = super()._report_class_trainable_checkpoint  # type: ignore[misc]
        if not self._storage:
            return persist(folder, *arguments)
        filesystem, seconds = self._storage.storage_filesystem, self.store_seconds()
        index = self._storage.current_checkpoint_index

        def send() -> Any:
            self._storage.current_checkpoint_index = index  # or retries would run ahead of the driver's count
            with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as new:
                known = self._segments_in_storage(filesystem, folder)
                _link_all_but(Path(folder), Path(new), known)
                result = persist(new, *arguments)
            for name in sorted(known):
                _share(filesystem, f"{SEGMENTS}/{name}", self._previous.path, result.checkpoint.path, folder)
            return result

        if filesystem.type_name == "local":
            result = send()
        else:
            size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
            result = with_retries(send, Patience.for_transfer(seconds, size), self._storage.storage_fs_path)
        self._previous = result.checkpoint
        return result

    def _segments_in_storage(self, filesystem: Any, folder: str) -> set[str]:
        if self._previous is None or self._previous.filesystem.type_name != filesystem.type_name:
            return set()
        selector = import_ray("pyarrow.fs").FileSelector(f"{self._previous.path}/{SEGMENTS}", allow_not_found=True)
        sizes = {info.base_name: info.size for info in filesystem.get_file_info(selector)}  # a kill may have torn one
        return {path.name for path in Path(folder).glob(f"{SEGMENTS}/*") if sizes.get(path.name) == path.stat().st_size}


def _download(checkpoint: Any, call: Callable[[], Any], seconds: float) -> None:
    """Run `call`, which reads a whole Tune checkpoint, with retries."""
    if checkpoint.filesystem.type_name == "local":
        return call()
    selector = import_ray("pyarrow.fs").FileSelector(checkpoint.path, allow_not_found=True, recursive=True)
    listing = with_retries(lambda: checkpoint.filesystem.get_file_info(selector), Patience(seconds), checkpoint.path)
    with_retries(call, Patience.for_transfer(seconds, sum(info.size or 0 for info in listing)), checkpoint.path)


def _link_all_but(source: Path, target: Path, segments: set[str]) -> None:
    for path in source.rglob("*"):
        if path.is_file() and not (path.parent == source / SEGMENTS and path.name in segments):
            copy = target / path.relative_to(source)
            files.make_folders(copy.parent, below=target)
            copy.symlink_to(path)


def _share(filesystem: Any, name: str, source: str, target: str, local: str) -> None:
    """Hard-link a file, or copy it inside the server. Failing that, upload it."""
    is_local = filesystem.type_name == "local"
    if is_local:
        files.make_folders(Path(target, name).parent, below=Path(target))
        files.remove(Path(target, name))  # from a save that was cut short
    try:
        (os.link if is_local else filesystem.copy_file)(f"{source}/{name}", f"{target}/{name}")
    except OSError:
        import_ray("pyarrow.fs").copy_files(f"{local}/{name}", f"{target}/{name}", destination_filesystem=filesystem)

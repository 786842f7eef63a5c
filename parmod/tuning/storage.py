"""The folder or bucket that holds a search, as files by their paths within it. PyArrow reaches both."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from parmod.runtime.checkpoints.folder import RECORD
from parmod.runtime.checkpoints.format import SEGMENTS
from parmod.runtime.placements.ray_cluster import import_ray
from parmod.stores import DataStoreParameters, StoreError
from parmod.stores.deadlines import Patience, through_outages, within
from parmod.stores.s3_options import s3_options
from parmod.system import files
from parmod.utils.errors import UsageError

T = TypeVar("T")
_ARGUMENTS = {"endpoint_url": "endpoint_override", "region": "region", "anon": "anonymous"}
_ARGUMENTS |= {"key": "access_key", "secret": "secret_key", "token": "session_token"}


def _s3(parameters: DataStoreParameters, seconds: float) -> Any:
    options = s3_options(parameters, dict.fromkeys([*_ARGUMENTS, "profile"], "") | {"anon": False})
    if options.get("profile"):  # PyArrow has no argument for it
        os.environ["AWS_PROFILE"] = options["profile"]
    arguments = {"endpoint_override": os.environ.get("AWS_ENDPOINT_URL")}
    arguments |= {argument: options[name] for name, argument in _ARGUMENTS.items() if name in options}
    try:
        return import_ray("pyarrow.fs").S3FileSystem(request_timeout=min(seconds, 30), **arguments)
    except ValueError as error:
        raise UsageError(f"Cannot use {parameters.url} for the search: {error}") from None


def sizes_under(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


class SearchStorage:
    """Each write is atomic. Requests to a bucket are retried for `seconds`."""

    def __init__(self, place: str | Path, seconds: float) -> None:
        parameters, self.seconds = DataStoreParameters.from_url(place), seconds
        self.is_local = parameters.store_type == "folder"
        if self.is_local:
            self.filesystem, self.root = import_ray("pyarrow.fs").LocalFileSystem(), parameters.url
        elif parameters.store_type == "s3":
            parts = urlsplit(parameters.url)
            self.filesystem, self.root = _s3(parameters, seconds), f"{parts.hostname}{unquote(parts.path)}".rstrip("/")
        else:
            raise UsageError(f"A search's store is a folder or an s3:// URL, not {parameters.url}.")

    def read(self, name: str) -> bytes | None:
        def read() -> bytes | None:
            try:
                with self.filesystem.open_input_stream(self._path(name)) as file:
                    return file.read()
            except FileNotFoundError:
                return None

        return self._attempt(read)

    def write(self, name: str, data: bytes) -> None:
        def write() -> None:
            path = self._path(name)
            writing = functools.partial(files.atomic_file, Path(path), below=Path(self.root))
            with writing() if self.is_local else self.filesystem.open_output_stream(path) as file:
                file.write(data)

        self._attempt(write)

    def names_in(self, folder: str) -> list[str]:
        return sorted(info.base_name for info in self._attempt(lambda: self._list(folder, recursive=False)))

    def sizes(self, folder: str) -> dict[str, int]:
        """The sizes of the files at any depth, by their paths within the folder."""
        listing = self._attempt(lambda: self._list(folder, recursive=True))
        return {info.path.removeprefix(f"{self._path(folder)}/"): info.size for info in listing if info.is_file}

    def delete(self, name: str) -> None:
        """Delete a file or a folder, if it is there."""

        def delete() -> None:
            info = self.filesystem.get_file_info(path := self._path(name))
            if info.type.name != "NotFound":
                (self.filesystem.delete_file if info.is_file else self.filesystem.delete_dir)(path)

        self._attempt(lambda: files.remove(Path(self._path(name))) if self.is_local else delete())

    def send_job(self, source: Path, name: str, previous: str | None) -> None:
        """Upload a job's folder. Buffer segments that the stored folder `previous` has are copied from there."""
        sizes, known = sizes_under(source), self.sizes(f"{previous}/{SEGMENTS}") if previous else {}
        shared = {f"{SEGMENTS}/{segment}": size for segment, size in known.items()}

        def put(file: str) -> None:
            if shared.get(file) == sizes[file]:
                self._share(f"{previous}/{file}", f"{name}/{file}")
            else:
                self._upload(source / file, f"{name}/{file}")

        self._put_job(name, sizes, put)

    def copy_job(self, source: str, name: str) -> None:
        self._put_job(name, self.sizes(source), lambda file: self._share(f"{source}/{file}", f"{name}/{file}"))

    def fetch_job(self, name: str, target: Path) -> None:
        sizes = self.sizes(name)
        if RECORD not in sizes:
            raise StoreError(f"The checkpoint {self._path(name)} is missing.")

        def fetch() -> None:
            for file in sizes:
                (path := files.inside(target, file)).parent.mkdir(parents=True, exist_ok=True)
                stored = self.filesystem.open_input_stream(self._path(f"{name}/{file}"), compression=None)
                with stored, path.open("wb") as copy:
                    shutil.copyfileobj(stored, copy, files.CHUNK_BYTES)

        self._attempt(fetch, sum(sizes.values()))

    def _put_job(self, name: str, sizes: dict[str, int], put: Callable[[str], None]) -> None:
        """Write the record last, since readers take a folder that has one to be complete."""

        def put_all() -> None:
            for file in sorted(sizes, key=lambda file: file == RECORD):
                put(file)

        self.delete(name)  # what a kill has left
        self._attempt(put_all, sum(sizes.values()))

    def _upload(self, source: Path, name: str) -> None:
        if self.is_local:
            with files.atomic_path(Path(self._path(name)), below=Path(self.root)) as temporary:
                shutil.copyfile(source, temporary)
        else:
            with source.open("rb") as file, self.filesystem.open_output_stream(self._path(name), None) as stored:
                shutil.copyfileobj(file, stored, files.CHUNK_BYTES)

    def _share(self, source: str, name: str) -> None:
        """Copy a file inside the server, or hard-link it if it is a segment, which never changes."""
        if not self.is_local:
            return self.filesystem.copy_file(self._path(source), self._path(name))
        original, copy = Path(self._path(source)), Path(self._path(name))
        if original.parent.name == SEGMENTS:
            files.make_folders(copy.parent, below=Path(self.root))
            with contextlib.suppress(OSError):  # not every file system has links
                return copy.hardlink_to(original)
        self._upload(original, name)

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def _list(self, folder: str, *, recursive: bool) -> list[Any]:
        selector = import_ray("pyarrow.fs").FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
        return self.filesystem.get_file_info(selector)

    def _attempt(self, call: Callable[[], T], size: int = 0) -> T:
        if not self.is_local:
            return with_retries(call, Patience.for_transfer(self.seconds, size), self.root)
        try:
            return call()
        except OSError as error:
            raise StoreError(f"The search's folder {self.root} failed: {error}") from None


def with_retries(call: Callable[[], T], patience: Patience, place: str) -> T:
    def attempt() -> T:
        try:
            return within(patience, call, place)
        except OSError as error:
            raise StoreError(f"The store {place} failed: {error}") from None

    return through_outages(attempt, patience)

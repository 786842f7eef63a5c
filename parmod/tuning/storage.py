"""The folder or bucket that holds a search. Tune reaches it through PyArrow, and not as a DataStore."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from parmod.runtime.placements.ray_cluster import import_ray
from parmod.stores import DataStoreParameters, StoreError
from parmod.stores.s3_options import s3_options
from parmod.stores.waiting import FIRST_CONTACT_SECONDS, Patience, through_outages, within
from parmod.utils import files
from parmod.utils.errors import UsageError
from parmod.utils.settings import as_strict_json

T = TypeVar("T")
EXPERIMENT, _DEFINITION = "trials", "search.json"
# Credentials go through the environment, because Tune writes the file system object into the store.
_VARIABLES = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
_VARIABLES |= {"profile": "AWS_PROFILE"}
_ARGUMENTS = {"endpoint_url": "endpoint_override", "region": "region", "anon": "anonymous"}


def _s3(parameters: DataStoreParameters, seconds: float) -> Any:
    known = dict.fromkeys([*_VARIABLES, *_ARGUMENTS], "") | {"anon": False}
    filesystems, options = import_ray("pyarrow.fs"), s3_options(parameters, known)
    os.environ.update({variable: options[name] for name, variable in _VARIABLES.items() if options.get(name)})
    own = {"endpoint_override": os.environ.get("AWS_ENDPOINT_URL")}
    own |= {argument: options[name] for name, argument in _ARGUMENTS.items() if name in options}
    return filesystems.S3FileSystem(request_timeout=min(seconds, 30), **own)


class SearchStorage:
    def __init__(self, place: str | Path, seconds: float) -> None:
        parameters, self.seconds = DataStoreParameters.from_url(place), seconds
        self._identity: os.stat_result | None = None
        if parameters.store_type == "folder":
            Path(parameters.url).mkdir(parents=True, exist_ok=True)
            self.filesystem, self.root = import_ray("pyarrow.fs").LocalFileSystem(), parameters.url
            self._identity = Path(self.root).stat()
        elif parameters.store_type == "s3":
            parts = urlsplit(parameters.url)
            self.filesystem, self.root = _s3(parameters, seconds), f"{parts.hostname}{unquote(parts.path)}".rstrip("/")
        else:
            raise UsageError(f"A search's store is a folder or an s3:// URL, not {parameters.url}.")

    def definition(self, new: dict[str, Any]) -> dict[str, Any]:
        """What the search in this place is. If there is none yet, it is `new`."""

        def read() -> bytes:
            if not self.has_definition():
                with self.filesystem.open_output_stream(f"{self.root}/{_DEFINITION}") as file:
                    file.write(json.dumps(new, indent=1).encode())
            with self.filesystem.open_input_stream(f"{self.root}/{_DEFINITION}") as file:
                return file.read()

        try:
            return as_strict_json(json.loads(within(min(FIRST_CONTACT_SECONDS, self.seconds), read, self.root)))
        except (OSError, StoreError) as error:
            raise UsageError(f"Cannot use {self.root} for the search: {error}") from None

    def has_definition(self) -> bool:
        return self.filesystem.get_file_info(f"{self.root}/{_DEFINITION}").is_file

    def has_moved(self) -> bool:
        try:
            return self._identity is not None and not os.path.samestat(Path(self.root).stat(), self._identity)
        except FileNotFoundError:
            return True

    def remove_stub(self) -> None:
        """Tune makes a moved folder anew, to save its state there."""
        if self.has_moved() and not self.has_definition():
            files.remove(Path(self.root, EXPERIMENT))
            with contextlib.suppress(OSError):
                Path(self.root).rmdir()

    def fetch(self, checkpoint: Any, target: Path) -> None:
        files.remove(target)
        download(checkpoint, lambda: checkpoint.to_directory(str(target)), self.seconds)


def download(checkpoint: Any, call: Callable[[], Any], seconds: float) -> None:
    """`call` reads all of one of Tune's checkpoints."""
    if checkpoint.filesystem.type_name == "local":
        return call()
    selector = import_ray("pyarrow.fs").FileSelector(checkpoint.path, allow_not_found=True, recursive=True)
    listing = with_retries(lambda: checkpoint.filesystem.get_file_info(selector), Patience(seconds), checkpoint.path)
    with_retries(call, Patience.for_transfer(seconds, sum(info.size or 0 for info in listing)), checkpoint.path)


def with_retries(call: Callable[[], T], patience: Patience, place: str) -> T:
    def attempt() -> T:
        try:
            return within(patience, call, place)
        except OSError as error:
            raise StoreError(f"The store {place} failed: {error}") from None

    return through_outages(attempt, patience)

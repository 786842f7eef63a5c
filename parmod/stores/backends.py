"""The five primitives that each kind of store supplies. Keys are `folder/name`, within one job."""

import contextlib
import errno
import functools
import inspect
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from parmod.stores.parameters import DataStoreParameters
from parmod.stores.s3_options import s3_options, s3fs_defaults
from parmod.system import files
from parmod.system.temporary import temporary_name
from parmod.utils.errors import UsageError, import_extra, unknown
from parmod.utils.settings import convert

# Everything of a job lies under this name, so a job whose URL is inside another's is still apart from it.
STORE_ROOT = "parmod-store"
# A request's timeouts. No client retries by itself, since the caller must know that the first try may yet arrive.
_CONNECT_SECONDS, _READ_SECONDS = 4, 30


class Backend(Protocol):
    def put(self, key: str, data: bytes) -> None:
        """Readers see the old value or the new one, whole."""

    def create(self, key: str, data: bytes) -> bool:
        """Put, unless the key exists. Of several callers, exactly one gets True."""

    def get(self, key: str) -> bytes | None: ...

    def names(self, folder: str) -> list[str]: ...

    def delete(self, key: str) -> None:
        """A missing key is no error, and the key "" is the whole job."""


class MemoryBackend:
    _runs: dict[str, dict[str, bytes]] = {}
    _lock = threading.Lock()

    def __init__(self, parameters: DataStoreParameters) -> None:
        self._data = self._runs.setdefault(parameters.url, {})

    def put(self, key: str, data: bytes) -> None:
        self._data[key] = data

    def create(self, key: str, data: bytes) -> bool:
        with self._lock:
            is_new = key not in self._data
            self._data.setdefault(key, data)
            return is_new

    def get(self, key: str) -> bytes | None:
        return self._data.get(key)

    def names(self, folder: str) -> list[str]:
        return _names_under(folder, list(self._data))

    def delete(self, key: str) -> None:
        if key:
            self._data.pop(key, None)
        else:
            self._data.clear()


def _names_under(folder: str, keys: list[str]) -> list[str]:
    return [key.removeprefix(folder + "/") for key in keys if key.startswith(folder + "/")]


class FolderBackend:
    def __init__(self, parameters: DataStoreParameters) -> None:
        self._root = Path(parameters.url, STORE_ROOT)

    def put(self, key: str, data: bytes) -> None:
        with files.atomic_file(files.inside(self._root, key)) as file:
            file.write(data)

    def create(self, key: str, data: bytes) -> bool:
        path = files.inside(self._root, key)
        temporary = temporary_name(path)
        try:
            with files.atomic_file(temporary) as file:
                file.write(data)
            os.link(temporary, path)
        except FileExistsError:
            return False
        finally:
            temporary.unlink(missing_ok=True)
        return True

    def get(self, key: str) -> bytes | None:
        try:
            return files.inside(self._root, key).read_bytes()
        except FileNotFoundError:
            return None

    def names(self, folder: str) -> list[str]:
        try:
            # Hidden files are parmod's temporary ones, and those that NFS keeps for a reader.
            return [path.name for path in (self._root / folder).iterdir() if not path.name.startswith(".")]
        except FileNotFoundError:
            return []

    def delete(self, key: str) -> None:
        files.remove(files.inside(self._root, key) if key else self._root)


class FsspecBackend:
    """S3, and any other fsspec file system whose writes are atomic and can be exclusive."""

    def __init__(self, parameters: DataStoreParameters) -> None:
        parts = urlsplit(parameters.url)
        # A cached listing would hide what other machines have written.
        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if parts.scheme == "s3":
            limits = {
                "connect_timeout": _CONNECT_SECONDS,
                "read_timeout": _READ_SECONDS,
                "retries": {"total_max_attempts": 1},
            }
            options |= s3_options(parameters, s3fs_defaults())
            options["client_kwargs"] = {"region_name": options.pop("region")} if "region" in options else None
            options["max_concurrency"] = 1  # or it asks for the size first, and then reads ranges of what may be newer
            self._fs = import_extra("s3fs", "s3", "An s3:// store").S3FileSystem(config_kwargs=limits, **options)
            self._fs.retries = 1
            place = f"{parts.hostname}{unquote(parts.path)}"
        else:
            fsspec = import_extra("fsspec", "s3", f"A {parts.scheme}:// store")
            options |= {name: _BOOLEANS.get(text.lower(), text) for name, text in parameters.options.items()}
            try:
                self._fs, place = fsspec.url_to_fs(parameters.store_params["url"].partition("?")[0], **options)
            except (ImportError, ValueError) as error:
                raise UsageError(
                    f"Cannot use {parameters.url}: {parameters.scrub(str(error))}. A store is a folder, "
                    "s3://, redis://, or an fsspec URL whose package is installed."
                ) from None
        self._root = f"{place.rstrip('/')}/{STORE_ROOT}"

    def put(self, key: str, data: bytes) -> None:
        self._fs.pipe_file(f"{self._root}/{key}", data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            self._fs.pipe_file(f"{self._root}/{key}", data, mode="create")
        except OSError as error:
            # s3fs raises FileExistsError only for AWS's wording of the refusal; MinIO's becomes EINVAL.
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if error.errno == errno.EEXIST or isinstance(error, FileExistsError) or code in _ALREADY_THERE:
                return False
            raise
        return True

    def get(self, key: str) -> bytes | None:
        try:
            return self._fs.cat_file(f"{self._root}/{key}")
        except FileNotFoundError:
            return None

    def names(self, folder: str) -> list[str]:
        try:
            return [path.rpartition("/")[2] for path in self._fs.ls(f"{self._root}/{folder}", detail=False)]
        except FileNotFoundError:
            return []

    def delete(self, key: str) -> None:
        for path in [f"{self._root}/{key}"] if key else self._fs.find(self._root):  # rm() would expand * and [ ]
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(path)


_BOOLEANS = {"true": True, "false": False}  # as text, both would be true
_ALREADY_THERE = ("PreconditionFailed", "ConditionalRequestConflict")


class RedisBackend:
    """redis://HOST:PORT[/DB]/RUN. A job is one hash, so listing it never scans the other keys of the server."""

    def __init__(self, parameters: DataStoreParameters) -> None:
        redis = import_extra("redis", "redis", "A redis:// store")
        parts, (user, password) = urlsplit(parameters.url), parameters.credentials
        first, _, rest = unquote(parts.path).strip("/").partition("/")
        database, run = (int(first), rest) if first.isdigit() else (None, f"{first}/{rest}".strip("/"))
        self._hash = f"{STORE_ROOT}:{run}"
        try:
            options = redis.connection.parse_url(f"redis://?{urlsplit(parameters.store_params['url']).query}")
        except ValueError as error:
            raise UsageError(f"Cannot use {parameters.url}: {error}") from None
        known = inspect.signature(redis.Redis).parameters
        if name := next((name for name in options if name not in known), None):
            raise UsageError(unknown("option of a Redis URL:", name, known, shown=0))
        if database is not None and options.setdefault("db", database) != database:
            raise UsageError(f"{parameters.url} names two databases, {database} and {options['db']}.")
        defaults = {
            "host": parts.hostname or "localhost",
            "port": parts.port or 6379,
            "username": user,
            "ssl": parts.scheme == "rediss",
            "socket_connect_timeout": _CONNECT_SECONDS,
            "socket_timeout": _READ_SECONDS,
            "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 0),
        }
        # The client's parser leaves the rest as text, and "false" would be true.
        flags = {name: convert(name, options[name], bool) for name in options if isinstance(known[name].default, bool)}
        options = defaults | options | flags | {"password": password, "decode_responses": False}
        self._named = redis.Redis(**options)  # a client of the database that the URL names
        self._url, self._response_error = parameters.url, redis.ResponseError
        self._database_zero = redis.Redis(**options | {"db": 0}) if options.get("db") and database is None else None

    @functools.cached_property
    def _client(self) -> Any:
        """The first release ignored ?db=, so such a job may lie in database 0. Its record there names this URL."""
        if self._database_zero is None or self._named.exists(self._hash):
            return self._named
        pointers = [value for _, value in self._database_zero.hscan_iter(self._hash, "files-pointer/*")]
        return (
            self._database_zero if any(json.dumps(self._url).encode() in value for value in pointers) else self._named
        )

    def put(self, key: str, data: bytes) -> None:
        self._client.hset(self._hash, key, data)

    def create(self, key: str, data: bytes) -> bool:
        return bool(self._client.hsetnx(self._hash, key, data))

    def get(self, key: str) -> bytes | None:
        return self._client.hget(self._hash, key)

    def names(self, folder: str) -> list[str]:
        return _names_under(folder, [key.decode(errors="replace") for key in self._client.hkeys(self._hash)])

    def delete(self, key: str) -> None:
        if key:
            self._client.hdel(self._hash, key)
        else:
            self._client.unlink(self._hash)

    def eviction_policy(self) -> str | None:
        """The server's policy, if it may drop a job. Volatile ones drop only keys that expire, and all need a limit."""
        try:
            memory = self._named.info("memory")  # hosted servers often forbid CONFIG
        except self._response_error:
            return None
        policy = str(memory.get("maxmemory_policy"))
        return policy if policy.startswith("allkeys") and memory.get("maxmemory") != 0 else None


class ActorBackend:
    """actor://NAME: a MemoryBackend in a Ray actor, which lives as long as the process that first opened it."""

    def __init__(self, parameters: DataStoreParameters) -> None:
        self._ray = import_extra("ray", "ray", "An actor:// store")
        if not self._ray.is_initialized():
            raise UsageError(f"{parameters.url} needs a connection to Ray: call ray.init first.")
        options = {"name": parameters.url, "namespace": STORE_ROOT, "get_if_exists": True, "num_cpus": 0}
        here = self._ray.get_runtime_context().get_node_id()  # so that it is lost only with its owner
        options["scheduling_strategy"] = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(here, True)
        self._actor = self._ray.remote(MemoryBackend).options(**options).remote(parameters)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._ray.get(getattr(self._actor, method).remote(*arguments), timeout=60)

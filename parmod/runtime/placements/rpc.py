"""What the process and Ray placements share: shipping the user's code, and serving calls at the other end."""

import contextlib
import logging
import logging.handlers
import os
import pkgutil
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from parmod.runtime.placements import channel, env_ids, pickling
from parmod.system import devices, libraries, machine, sources
from parmod.system.imports import absolute_sys_path, set_environment_defaults
from parmod.utils import registry
from parmod.utils.errors import HostLostError, ParmodError, UsageError, blamed


class RemoteError(ParmodError):
    """An exception in another process, with its traceback as text."""


class Reply(NamedTuple):
    value: Any
    error: ParmodError | None
    logs: list[tuple[str, int, str]]

    def unwrap(self) -> Any:
        for name, level, message in self.logs:
            logging.getLogger(name).log(level, "%s", message)
        if self.error is not None:
            raise self.error
        return self.value


class Note(NamedTuple):
    """A Reply's value that reports progress in the middle of a long call. The real reply is still to come."""

    content: Any


class DriverLine:
    """A child process's connection to its driver. Any thread may send."""

    connection: ClassVar[socket.socket]
    _sending = threading.Lock()

    @classmethod
    def send(cls, reply: Reply) -> None:
        with cls._sending:
            channel.send(cls.connection, reply)

    @classmethod
    def note(cls, content: Any) -> None:
        cls.send(Reply(Note(content), None, []))


class CodeBundle(NamedTuple):
    """Any value that may hold the user's classes and lambdas, with what a new process needs in order to load it."""

    pickled: bytes
    sys_path: list[str]
    source_texts: dict[str, list[str]]
    onednn: str
    keras_settings: dict[str, Any]
    gym_ids: dict[str, bytes]
    folder: Path
    op_determinism: bool  # which the user's script may have turned on

    @classmethod
    def pack(cls, value: Any) -> "CodeBundle":
        try:
            pickled = pickling.dumps((registry.user_entries(), value))
        except Exception as error:  # pickling runs arbitrary __reduce__ methods
            raise UsageError(
                f"The job's code cannot be sent to other processes: {error}. Its classes and factories must not "
                "refer to open files, generators or live envs; create those inside them."
            ) from error
        # Code that is pickled by value names its file.
        known, ids = sources.known_sources(), env_ids.pickled()
        code = b"".join([pickled, *ids.values()])
        texts = {name: known[name] for name in known if name.encode(errors="replace") in code}
        onednn, keras = machine.describe_machine()["onednn"], libraries.keras_settings()
        op_determinism = "tensorflow" in sys.modules and devices.is_op_deterministic()
        return cls(pickled, absolute_sys_path(), texts, onednn, keras, ids, Path.cwd(), op_determinism)

    @classmethod
    def without_code(cls) -> "CodeBundle":
        return cls(pickling.dumps(({}, None)), [], {}, machine.describe_machine()["onednn"], {}, {}, Path(), False)

    def unpack(self, threads: int | None = None) -> Any:
        """Prepare this process as the sender's was, and return the value."""
        set_environment_defaults()  # the user's code may import TensorFlow as it is unpickled
        sys.path += [entry for entry in self.sys_path if entry not in sys.path]
        for name, lines in self.source_texts.items():
            sources.pin(name, lines)
        libraries.use_onednn(self.onednn)
        if threads:
            libraries.set_threads(threads)
        libraries.use_keras_settings(self.keras_settings)
        if self.op_determinism:
            devices.set_op_determinism(True)
        entries, value = pickling.loads(self.pickled)
        registry.adopt(entries)
        env_ids.adopt(self.gym_ids)
        return value

    def enter_folder(self) -> None:
        """Change to the sender's working folder, if this node has it, so that relative paths keep their meaning."""
        with contextlib.suppress(OSError):
            os.chdir(self.folder)


class Server:
    """Holds one Worker or LearnerGroup. Every reply carries what was logged meanwhile, for the driver's job.log."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._target: Any = None
        self._records: queue.SimpleQueue = queue.SimpleQueue()
        log = logging.getLogger("parmod")
        log.handlers, log.propagate = [logging.handlers.QueueHandler(self._records)], False
        log.setLevel(logging.INFO)

    def call(self, method: str, arguments: tuple) -> Reply:
        value, failure = None, None
        try:
            value = (self._build if method == "build" else getattr(self._target, method))(*arguments)
        except ParmodError as error:
            kind = next(kind for kind in (UsageError, HostLostError, ParmodError) if isinstance(error, kind))
            failure = kind(f"{error} (in {blamed(error, self._name)})")
        except SystemExit as error:
            failure = ParmodError(f"{blamed(error, self._name)} called sys.exit({error.code!r}).")
        except Exception as error:
            failure = RemoteError(
                f"{blamed(error, self._name)} raised an exception.\n{traceback.format_exc().rstrip()}"
            )
        records = [self._records.get() for _ in range(self._records.qsize())]
        return Reply(value, failure, [(record.name, record.levelno, record.getMessage()) for record in records])

    def _build(self, bundle: CodeBundle, threads: int, build: str, *arguments: Any) -> None:
        bundle.enter_folder()
        resolved = bundle.unpack(threads)
        builder: Callable[..., Any] = pkgutil.resolve_name(build)
        self._target = builder(resolved, *arguments)


def build_call(bundle: CodeBundle, threads: int, build: Callable[..., Any], *arguments: Any) -> tuple:
    """The arguments of a Server's first call. The class goes by name, so that TensorFlow loads only once it may."""
    return bundle, threads, f"{build.__module__}:{build.__qualname__}", *arguments

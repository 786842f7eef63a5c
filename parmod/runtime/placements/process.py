"""The process placement: each worker in a child process, and a job's modules in a few more when it has several."""

import contextlib
import os
import selectors
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.placements import channel
from parmod.runtime.placements.base import Host, Placement
from parmod.runtime.placements.fork_server import ForkServer
from parmod.runtime.placements.rendezvous import FolderRendezvous
from parmod.runtime.placements.rpc import CodeBundle, Note, build_call
from parmod.system import machine
from parmod.system.temporary import scratch_prefix
from parmod.utils.errors import HostLostError, timed_out

_CLOSE_SECONDS = 3.0


class ProcessHost:
    shares_disk = True

    def __init__(self, name: str, build: tuple, environment: dict[str, str], patience: float | None = None) -> None:
        """`patience` limits the transfer of one message, which a stopped child would block for good."""
        self.name, self._patience = name, patience
        self.connection = ForkServer.shared().fork()
        self._first_messages = (name, Path.cwd(), environment), ("build", build)
        self._process: psutil.Process | None = None
        self._is_busy = True

    @contextlib.contextmanager
    def _raising_host_lost(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            raise HostLostError(f"{self.name} died (killed, or out of memory)") from None
        except TimeoutError:
            raise timed_out([self.name], self.connection.gettimeout() or 0) from None

    @property
    def has_started(self) -> bool:
        return self._process is not None

    def disconnect_if_dead(self) -> None:
        """End the connection if the child has died, even if a process that it forked holds the other end open."""
        if self._process is not None and not self._process.is_running():
            self.connection.shutdown(socket.SHUT_RD)

    def signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process is not None:
                self._process.send_signal(number)

    def finish_starting(self) -> None:
        """Waits until the child exists, and tells it what to build."""
        if self._process is None:
            with self._raising_host_lost():
                self._process = psutil.Process(channel.receive(self.connection))
                for message in self._first_messages:
                    channel.send(self.connection, message)
            self.connection.settimeout(self._patience)

    def send(self, method: str, *arguments: Any) -> None:
        self._is_busy = True
        with self._raising_host_lost():
            channel.send(self.connection, (method, arguments))

    def receive(self) -> Any:
        with self._raising_host_lost():
            reply = channel.receive(self.connection)
        self._is_busy = isinstance(reply.value, Note)
        return reply.unwrap()

    def close(self) -> None:
        if not self._is_busy:  # an idle child gets to close its envs
            self.connection.settimeout(_CLOSE_SECONDS)
            with contextlib.suppress(Exception):
                self.send("close")
                self.receive()
        if self._process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*self._process.children(recursive=True), self._process]:
                    process.kill()
        self.connection.close()


class ProcessPlacement(Placement):
    def __init__(self, resolved: ResolvedJob, *, learns_in_driver: bool = True) -> None:
        super().__init__(resolved)
        self._learns_in_driver = learns_in_driver
        self._bundle = CodeBundle.pack(resolved)

    def _start(self, name: str, build: Callable[..., Any], arguments: tuple, **environment: str) -> Host:
        call = build_call(self._bundle, self.resolved.config.threads, build, *arguments)
        return ProcessHost(name, call, os.environ | environment, self.resolved.config.timeout_seconds)

    def start_worker(self, name: str, build: Callable[..., Any], *arguments: Any) -> Host:
        return self._start(name, build, arguments, CUDA_VISIBLE_DEVICES="")

    def start_learners(self, name: str, build: Callable[..., Any], scopes: list[str]) -> Host:
        is_alone = len(self.resolved.modules) == self.resolved.config.placed_learners == 1
        if is_alone and self._learns_in_driver:  # the driver would only wait for it
            return super().start_learners(name, build, scopes)
        return self._start(name, build, (scopes,))

    def start_assistant(self, name: str, build: Callable[..., Any], rank: int) -> Host:
        return self._start(name, build, (rank, rank))

    @contextlib.contextmanager
    def rendezvous(self) -> Iterator[FolderRendezvous]:
        with tempfile.TemporaryDirectory(prefix=scratch_prefix(), ignore_cleanup_errors=True) as folder:
            yield FolderRendezvous(Path(folder))

    def _spread_modules(self) -> list[list[str]]:
        return self._round_robin(list(self.resolved.modules), machine.usable_cores())

    def wait(self, hosts: Sequence[Any], seconds: float | None) -> list[Host]:
        remote = [host for host in hosts if isinstance(host, ProcessHost)]
        for host in remote:
            host.finish_starting()
        if len(remote) < len(hosts):
            return [host for host in hosts if host not in remote]
        with selectors.PollSelector() as selector:
            for host in remote:
                selector.register(host.connection, selectors.EVENT_READ, host)
            return [key.data for key, _ in selector.select(seconds)]

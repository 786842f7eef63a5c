"""The process placement: each worker in a child process, and a job's modules in a few more when it has several."""

import contextlib
import os
import selectors
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from parmod.runtime.config.resolved import ResolvedJob
from parmod.runtime.placements import channel
from parmod.runtime.placements.base import Host, Placement
from parmod.runtime.placements.fork_server import ForkServer
from parmod.runtime.placements.rpc import CodeBundle, Note, build_call
from parmod.system import machine
from parmod.utils.errors import HostLostError

_CLOSE_SECONDS = 3.0


class ProcessHost:
    shares_disk = True

    def __init__(self, name: str, build: tuple, environment: dict[str, str]) -> None:
        self.name = name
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
        return ProcessHost(name, call, os.environ | environment)

    def start_worker(self, name: str, build: Callable[..., Any], *arguments: Any) -> Host:
        return self._start(name, build, arguments, CUDA_VISIBLE_DEVICES="")

    def start_learners(self, name: str, build: Callable[..., Any], scopes: list[str]) -> Host:
        if len(self.resolved.modules) == 1 and self._learns_in_driver:  # the driver would only wait for it
            return super().start_learners(name, build, scopes)
        return self._start(name, build, (scopes,))

    def module_groups(self) -> list[list[str]]:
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

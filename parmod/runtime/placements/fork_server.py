"""A process that imports TensorFlow, never starts it, and forks the driver's children.

They share its memory and skip the import. It leads a session of its own, which a terminal's signals do not reach,
and it kills that whole session as soon as the driver is gone.
"""

import atexit
import contextlib
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback

from parmod.runtime.placements import channel
from parmod.system import fast_import, streams
from parmod.system.imports import absolute_sys_path, import_tensorflow
from parmod.system.signals import leave_stops_to_the_driver, let_children_be_terminated

_PRELOADED = (
    "parmod.runtime.workers.worker",
    "parmod.runtime.workers.learner",
    "parmod.graphs.fast",
    "tf2onnx",
    "onnxruntime",
)


class ForkServer:
    """The driver's handle on the server. One serves all of a process's jobs."""

    _current: "ForkServer | None" = None

    def __init__(self) -> None:
        self._connection, server_end = socket.socketpair()
        path = os.pathsep.join(absolute_sys_path())
        with server_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(server_end.fileno()), str(os.getpid())],
                pass_fds=[server_end.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": path},
                start_new_session=True,
            )
        atexit.register(self._close)

    @classmethod
    def shared(cls) -> "ForkServer":
        if cls._current is None or cls._current._process.poll() is not None:
            cls._current = cls()
        return cls._current

    def fork(self) -> socket.socket:
        """Returns the socket to a new child, without waiting for it."""
        driver_end, child_end = socket.socketpair()
        with child_end, contextlib.suppress(ConnectionError):  # a dead server shows as a dead child
            socket.send_fds(self._connection, [b"f"], [child_end.fileno(), 1, 2])
        return driver_end

    def _close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._connection.close()


def _serve(connection: socket.socket) -> None:
    from parmod.runtime.placements.rpc import DriverLine, Server

    channel.send(connection, os.getpid())
    name, folder, environment = channel.receive(connection)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    server, DriverLine.connection = Server(name), connection
    while True:
        DriverLine.send(server.call(*channel.receive(connection)))


def _run_child(descriptors: list[int]) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        let_children_be_terminated()
        os.dup2(descriptors[1], 1)
        os.dup2(descriptors[2], 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        _serve(socket.socket(fileno=descriptors[0]))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)


def _main(connection: socket.socket, driver: int) -> None:
    def end_if_orphaned(*_signal: object) -> None:
        if os.getppid() != driver:
            os.killpg(0, signal.SIGKILL)

    leave_stops_to_the_driver()
    streams.make_forgiving()
    signal.signal(signal.SIGALRM, end_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)  # children do not inherit timers
    fast_import.allow_lazy_modules()
    with fast_import.gc_paused():
        import_tensorflow()
        for name in _PRELOADED:
            importlib.import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    while descriptors := socket.recv_fds(connection, 1, 3)[1]:
        if os.fork() == 0:
            connection.close()
            _run_child(descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))

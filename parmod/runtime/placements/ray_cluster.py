"""Connects to Ray, and starts a local one when there is no address. The one place that imports Ray."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from parmod.system.signals import STOP_SIGNALS, shield_descendants
from parmod.utils import caller
from parmod.utils.errors import ParmodError, UsageError, import_extra


def import_ray(part: str = "ray") -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    return import_extra(part, "ray", "Ray")


def is_in_an_actor() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


@contextlib.contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """ray.init installs a SIGTERM handler that exits, where a job must write a checkpoint first."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def _local_ray(cpus: int) -> Iterator[str]:
    """Yield the address of a new Ray. The job's signals do not reach it, so it is still up for the last checkpoint."""
    command = [sys.executable, "-P", "-m", __name__, str(cpus)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=environment, start_new_session=True, **pipes) as head:
        assert head.stdout is not None
        address = next((line.split()[1] for line in head.stdout if line.startswith("address ")), None)
        if address is None:
            raise ParmodError("A local Ray failed to start; its own messages are above.")
        yield address


@contextlib.contextmanager
def connected(address: str | None, local_cpus: int) -> Iterator[Any]:
    """Yields the ray module. A connection that the caller already has is used and left open."""
    ray = import_ray()
    if ray.is_initialized():
        yield ray
        return
    with contextlib.ExitStack() as stack:
        if address is not None:
            _require_listener(address)
        address = address or stack.enter_context(_local_ray(local_cpus))
        try:
            with _keeping_signal_handlers():
                ray.init(address=address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"Cannot connect to Ray at {address}: {error}") from error
        stack.callback(ray.shutdown)
        yield ray


def _require_listener(address: str) -> None:
    """Refuse an address where nothing listens, which Ray would retry for many minutes."""
    advice = f"Check {caller.option('ray_address')}, or else RAY_ADDRESS."
    if address.startswith(("http://", "https://")):
        raise UsageError(f"{address} is Ray's dashboard, and parmod needs its head, as in HOST:6379. {advice}")
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if host and port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise UsageError(f"Cannot connect to Ray at {address}: {error}. {advice}") from error


def _run_head(cpus: int) -> None:
    """Runs until its standard input closes, which it does when the driver ends in any way."""
    shield_descendants()
    ray = import_ray()
    try:
        context = ray.init(
            address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
        )
        print("address", context.address_info["gcs_address"], flush=True)
        sys.stdin.read()
    except Exception:
        logging.exception("Ray's head failed.")
    for process in psutil.Process().children(recursive=True):  # ray.shutdown would ask them by SIGTERM
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _run_head(int(sys.argv[1]))

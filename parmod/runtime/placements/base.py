"""What a placement must offer, and the one that runs everything in this process."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from parmod.runtime.plan import Plan
from parmod.utils.errors import ParmodError


class HostLostError(ParmodError):
    """A worker or module died or hung. The job can roll back to its last checkpoint and go on."""


def timed_out(names: Sequence[str], seconds: float) -> HostLostError:
    return HostLostError(f"{' and '.join(names)} gave no answer within {seconds:g} s (see timeout_seconds)")


class Host(Protocol):
    """A Worker or a Learner, wherever it lives. It handles one call at a time."""

    name: str
    shares_disk: bool

    def send(self, method: str, *arguments: Any) -> None: ...

    def receive(self) -> Any: ...

    def close(self) -> None: ...


class InlineHost:
    shares_disk = True

    def __init__(self, name: str, build: Callable[..., Any], *arguments: Any) -> None:
        self.name = name
        self.target = build(*arguments)
        self._call: Callable[[], Any] = lambda: None

    def send(self, method: str, *arguments: Any) -> None:
        """The call runs in `receive`, so that hosts elsewhere have got their work by then."""
        self._call = lambda: getattr(self.target, method)(*arguments)

    def receive(self) -> Any:
        call, self._call = self._call, lambda: None
        try:
            return call()
        except SystemExit as error:
            raise ParmodError(f"{self.name} called sys.exit({error.code!r}).") from None
        except Exception as error:
            error.add_note(f"Raised in {self.name}.")
            raise

    def close(self) -> None:
        self.target.close()


class _TimeIsUp(BaseException):
    """No Exception, so that an env's `except Exception` lets it through."""


@contextlib.contextmanager
def alarm(name: str, seconds: float | None) -> Iterator[Callable[[], Any]]:
    """A time limit for code in this process. It needs the main thread, and yields to anyone else's use of SIGALRM.

    Calling what it yields starts the time afresh.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not (seconds and is_main and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL):
        yield lambda: None
        return

    has_rung = False

    def ring(*_signal: object) -> None:
        nonlocal has_rung
        has_rung = True
        raise _TimeIsUp

    def wind_up() -> None:
        if has_rung:
            raise _TimeIsUp
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # again and again, for a bare `except`

    signal.signal(signal.SIGALRM, ring)
    try:
        try:
            wind_up()
            yield wind_up
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _TimeIsUp:
        pass
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if has_rung:
        raise timed_out([name], seconds)


class Placement:
    """The inline placement. Others override where hosts are started and how to wait for them."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def start_worker(self, name: str, build: Callable[..., Any], *arguments: Any) -> Host:
        """The host owes one reply, which comes when it has been built."""
        return InlineHost(name, build, self.plan, *arguments)

    def start_learner(self, name: str, build: Callable[..., Any], scope: str) -> Host:
        return InlineHost(name, build, self.plan, scope)

    def wait(self, hosts: Sequence[Host], seconds: float | None) -> list[Host]:
        """Those of the hosts whose reply has come, as soon as there is one."""
        return list(hosts)

    def gather(self, hosts: Sequence[Host], seconds: float | None = None) -> list[Any]:
        """Each host's reply, in the order of `hosts`. A failure is raised as soon as it is known."""
        replies: dict[Host, Any] = {}
        began = time.monotonic()
        while waiting := [host for host in hosts if host not in replies]:
            ready = self.wait(waiting, seconds and max(began + seconds - time.monotonic(), 0.01))
            if seconds and not ready:
                raise timed_out([host.name for host in waiting], seconds)
            for host in ready:
                with alarm(host.name, seconds if isinstance(host, InlineHost) else None):
                    replies[host] = host.receive()
        return [replies[host] for host in hosts]

    def close(self) -> None:
        pass


def open_placement(plan: Plan) -> Placement:
    if plan.config.placement == "process" or (plan.config.placement, plan.config.mode) == ("inline", "async"):
        from parmod.runtime.placements.process import ProcessPlacement

        return ProcessPlacement(plan)
    if plan.config.placement == "ray":
        from parmod.runtime.placements.ray_actors import RayPlacement

        return RayPlacement(plan)
    return Placement(plan)

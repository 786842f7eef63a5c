"""What a placement must offer, and the one that runs everything in this process."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from parmod.runtime.config.resolved import ResolvedJob
from parmod.system import devices
from parmod.system.collectives import Rendezvous
from parmod.system.signals import alarm
from parmod.utils.errors import ParmodError, blamed, timed_out

_FEWEST_PROCESSES = 4  # more than a small machine has cores, so that its scheduler evens out unequal work


class Host(Protocol):
    """A Worker or a LearnerGroup, wherever it lives. It handles one call at a time."""

    name: str
    shares_disk: bool

    def send(self, method: str, *arguments: Any) -> None: ...

    def receive(self) -> Any: ...

    def close(self) -> None: ...


class InlineHost:
    """A host in this process. It works on the CPU, as a remote worker does, but a learner chooses its device."""

    shares_disk = True

    def __init__(self, name: str, build: Callable[..., Any], *arguments: Any) -> None:
        self.name = name
        with devices.on(devices.CPU):
            self.target = build(*arguments)
        self._call: Callable[[], Any] = lambda: None

    def send(self, method: str, *arguments: Any) -> None:
        """The call runs in `receive`, so that hosts elsewhere have got their work by then."""
        self._call = lambda: getattr(self.target, method)(*arguments)

    def receive(self) -> Any:
        call, self._call = self._call, lambda: None
        try:
            with devices.on(devices.CPU):
                return call()
        except SystemExit as error:
            raise ParmodError(f"{blamed(error, self.name)} called sys.exit({error.code!r}).") from None
        except Exception as error:
            error.add_note(f"Raised in {blamed(error, self.name)}.")
            raise

    def close(self) -> None:
        self.target.close()


class Placement:
    """The inline placement. Others override where hosts are started and how to wait for them."""

    def __init__(self, resolved: ResolvedJob) -> None:
        self.resolved = resolved

    def start_worker(self, name: str, build: Callable[..., Any], *arguments: Any) -> Host:
        """Start a worker. Its first reply, which the caller must receive, says that it has been built."""
        return InlineHost(name, build, self.resolved, *arguments)

    def start_learners(self, name: str, build: Callable[..., Any], scopes: list[str]) -> Host:
        return InlineHost(name, build, self.resolved, scopes)

    def start_assistant(self, name: str, build: Callable[..., Any], rank: int) -> Host:
        """A learner other than the first, which the inline placement never has."""
        raise NotImplementedError

    def rendezvous(self) -> AbstractContextManager[Rendezvous]:
        raise NotImplementedError

    def module_groups(self) -> list[list[str]]:
        """The scopes that share each host. Several learners share every module's update, and the first hosts all."""
        return [list(self.resolved.modules)] if self.resolved.config.placed_learners > 1 else self._spread_modules()

    def _spread_modules(self) -> list[list[str]]:
        return [list(self.resolved.modules)]

    def _round_robin(self, scopes: list[str], cores: int) -> list[list[str]]:
        """The scopes in groups, such that neighbours, whose work tends to be alike, train at the same time."""
        count = min(self.resolved.config.module_processes or max(cores, _FEWEST_PROCESSES), len(scopes))
        return [scopes[start::count] for start in range(count)]

    def wait(self, hosts: Sequence[Host], seconds: float | None) -> list[Host]:
        """The hosts whose reply has come, as soon as there is one."""
        return list(hosts)

    def gather(self, hosts: Sequence[Host], seconds: float | None = None, watched: Sequence[Host] = ()) -> list[Any]:
        """Each host's reply, in the order of `hosts`. Any failure, a `watched` host's too, is raised at once."""
        replies: dict[Host, Any] = {}
        began = time.monotonic()
        while waiting := [host for host in hosts if host not in replies]:
            ready = self.wait([*watched, *waiting], seconds and max(began + seconds - time.monotonic(), 0.01))
            if seconds and not ready:
                raise timed_out([host.name for host in waiting], seconds)
            for host in ready:
                with alarm(host.name, seconds if isinstance(host, InlineHost) else None):
                    replies[host] = host.receive()
        return [replies[host] for host in hosts]

    def close(self) -> None:
        pass

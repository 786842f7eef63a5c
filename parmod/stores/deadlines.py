"""Timeouts and retries for requests to a store."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextvars import ContextVar
from typing import Any, TypeVar

from parmod.utils.errors import ParmodError

T = TypeVar("T")
POLL_SECONDS = 0.1
FIRST_CONTACT_SECONDS, USUAL_SECONDS = 10.0, 300.0
_MIN_BYTES_PER_SECOND, _QUICK_SECONDS = 1e6, 1.0


class StoreError(ParmodError):
    """The store could not be reached, or refused a request. Trying again may help."""


class Patience:
    """A time budget for waiting on a store. Transferred bytes earn time back, so that a large transfer may go on.

    `seconds` may be a function, so that the budget can shrink during the wait.
    """

    def __init__(self, seconds: float | Callable[[], float]) -> None:
        self.seconds = seconds if callable(seconds) else lambda: seconds
        self._spent = 0.0

    @classmethod
    def for_transfer(cls, seconds: float, size: int) -> "Patience":
        """A budget for a transfer whose progress cannot be seen, with the time for its `size` added beforehand."""
        return cls(seconds + size / _MIN_BYTES_PER_SECOND)

    @property
    def left(self) -> float:
        return self.seconds() - self._spent

    def spend(self, seconds: float, moved_bytes: int = 0) -> None:
        self._spent = max(self._spent + seconds - moved_bytes / _MIN_BYTES_PER_SECOND, 0)

    def renew(self) -> None:
        self._spent = 0.0

    @contextlib.contextmanager
    def renewed_if_quick(self) -> Iterator[None]:
        """Surrounds one of many polls, so that the latencies of a distant but healthy store do not add up."""
        before = self._spent
        yield
        if self._spent - before < _QUICK_SECONDS:
            self.renew()

    @contextlib.contextmanager
    def for_all_requests(self) -> Iterator[None]:
        """Makes this thread's requests share the budget, so that many slow ones cannot outlast it."""
        token = shared_patience.set(self)
        try:
            yield
        finally:
            shared_patience.reset(token)


shared_patience: ContextVar[Patience | None] = ContextVar("patience", default=None)


def attempts(seconds: float, longest_pause: float = 0.2) -> Iterator[None]:
    """Yields at once, then after growing pauses, and a last time at the deadline."""
    deadline, pause = time.monotonic() + seconds, 0.001
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, longest_pause)
        yield


def through_outages(call: Callable[[], T], patience: float | Patience) -> T:
    """Retries `call` after a StoreError. Only time in requests and between tries counts against `patience`."""
    patience = patience if isinstance(patience, Patience) else Patience(patience)
    with patience.for_all_requests():
        pause = 0.01
        while True:
            try:
                return call()
            except StoreError:
                patience.spend(pause)
                if patience.left <= 0:
                    raise
            time.sleep(pause)
            pause = min(pause * 1.5, 1.0)


def within(patience: float | Patience, call: Callable[[], T], url: str) -> T:
    """Runs `call` in a thread, and gives up when `patience` runs out. The thread may then go on.

    A client library's timeout limits only each read, which a trickle of bytes outlasts.
    """
    patience = patience if isinstance(patience, Patience) else Patience(patience)
    result: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    # Counted in polls, since a job that a scheduler suspends has not been kept waiting by its store.
    while not futures.wait([result], POLL_SECONDS).done:
        _count_a_poll(patience, url)
    return result.result()


@contextlib.contextmanager
def holding(lock: Any, url: str) -> Iterator[None]:
    """Takes a lock that another thread may hold during its requests. The wait counts against the shared budget."""
    while not lock.acquire(timeout=POLL_SECONDS):
        if patience := shared_patience.get():
            _count_a_poll(patience, url)
    try:
        yield
    finally:
        lock.release()


def _count_a_poll(patience: Patience, url: str) -> None:
    patience.spend(POLL_SECONDS)
    if patience.left <= 0:
        raise StoreError(f"The store {url} was mute or too slow for {patience.seconds():.3g} s.")

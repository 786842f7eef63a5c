"""Collective operations on bytes among a job's learners, by Gloo. The one place that imports it.

TensorFlow's own collectives need its server, which listens on every interface and runs any graph that it is sent. They
also take three times as long (6.8 MB between two processes on one machine: 21 ms against 7).
"""

import datetime
import time
from typing import Any, Protocol

import numpy as np

from parmod.utils import limits
from parmod.utils.errors import HostLostError, import_extra

ALIGNMENT = 64  # TensorFlow copies an array that is not aligned like its own
_FIRST_BYTES = 65_536  # of a broadcast, which tell the length of the rest


class Rendezvous(Protocol):
    """Where the learners leave their addresses for each other."""

    def own_address(self) -> str: ...

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None: ...


def import_gloo() -> Any:
    return import_extra("xoscar.collective.xoscar_pygloo", "learners", "A job with several learners")


def aligned_bytes(count: int) -> np.ndarray:
    room = np.empty(count + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + count]


class Collective:
    """A learner's links to all others; by default it is alone. Arrays must be contiguous, and come back as bytes.

    No wait has a limit here: the driver has one for each call, and ends all learners when that has passed.
    """

    def __init__(self, rank: int = 0, size: int = 1, rendezvous: Rendezvous | None = None) -> None:
        self.rank, self.size = rank, size
        self.seconds = 0.0  # in transfers, and in waiting for the others
        if rendezvous:
            self._gloo = gloo = import_gloo()
            self._context = gloo.rendezvous.Context(rank, size)
            self._context.setTimeout(datetime.timedelta(seconds=limits.SECONDS))
            device = gloo.transport.tcp.CreateDevice(gloo.transport.tcp.attr(rendezvous.own_address()))
            self._waiting_in(self._context.connectFullMesh, gloo.rendezvous.CustomStore(_Store(rendezvous)), device)

    def all_to_all(self, rows: np.ndarray) -> np.ndarray:
        """Row k goes to learner k, and the result has a row from each."""
        result = aligned_bytes(rows.nbytes)
        self._transfer(self._gloo.all_to_all, rows.ctypes.data, result, rows.nbytes)
        return result

    def all_gather(self, array: np.ndarray) -> np.ndarray:
        result = aligned_bytes(self.size * array.nbytes)
        self._transfer(self._gloo.allgather, array.ctypes.data, result, array.nbytes)
        return result

    def scatter(self, whole: np.ndarray | None, count: int) -> np.ndarray:
        """Each learner gets its `count` bytes of the first learner's `whole`."""
        source, result = np.empty(0) if whole is None else np.ascontiguousarray(whole), aligned_bytes(count)
        starts = range(source.ctypes.data, source.ctypes.data + source.nbytes, count)
        self._transfer(self._gloo.scatter, list(starts), result, count)
        return result

    def broadcast(self, message: bytes) -> bytes:
        """Returns the first learner's message. A short one takes a single transfer."""
        framed = len(message).to_bytes(8) + message
        received = self._broadcast(framed[:_FIRST_BYTES], _FIRST_BYTES)
        end = 8 + int.from_bytes(received[:8])
        if end > _FIRST_BYTES:
            received += self._broadcast(framed[_FIRST_BYTES:], end - _FIRST_BYTES)
        return received[8:end]

    def _broadcast(self, data: bytes, count: int) -> bytes:
        buffer = np.zeros(count, np.uint8)
        buffer[: len(data)] = np.frombuffer(data, np.uint8)
        self._transfer(self._gloo.broadcast, buffer.ctypes.data, buffer, count)
        return buffer.tobytes()

    def _transfer(self, operation: Any, source: Any, result: np.ndarray, count: int) -> None:
        as_bytes = self._gloo.GlooDataType_t.glooUint8
        self._waiting_in(operation, self._context, source, result.ctypes.data, count, as_bytes)

    def _waiting_in(self, operation: Any, *arguments: Any) -> None:
        began = time.perf_counter()
        try:
            operation(*arguments)
        except RuntimeError as error:
            cause = str(error).rpartition("] ")[2].partition(". ")[0]  # after the place in Gloo's source
            raise HostLostError(f"The link between two learners broke ({cause})") from None
        self.seconds += time.perf_counter() - began


class _Store:
    """A rendezvous with the methods that the bindings call."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.set_tcp, self.get_tcp = rendezvous.put, rendezvous.get

    def wait(self, keys: list[str]) -> None:
        while any(self.get_tcp(key) is None for key in keys):
            time.sleep(0.01)

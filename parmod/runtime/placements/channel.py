"""Messages between a driver and its own children, over a private socket pair."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_SMALL_BYTES = 16_384


def send(connection: socket.socket, message: Any) -> None:
    """Pickle and send a message. Large arrays go into the socket without a copy."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) > _SMALL_BYTES:
            large.append(view)
        return len(view) <= _SMALL_BYTES

    body = pickle.dumps(message, 5, buffer_callback=is_small)
    sizes = [len(body), *map(len, large)]
    connection.sendall(struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes) + body)
    for view in large:
        connection.sendall(view)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises EOFError if the other end has gone."""
    [count] = struct.unpack("<Q", _read(connection, 8))
    body, *large = (_read(connection, size) for size in struct.unpack(f"<{count}Q", _read(connection, 8 * count)))
    return pickle.loads(body, buffers=large)


def _read(connection: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return whole

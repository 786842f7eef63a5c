"""A TCP proxy before one of our own servers, which can go mute, reset its connections or slow down."""

import contextlib
import socket
import struct
import threading
import time


class Proxy:
    """`fault` is None, "mute", "reset" or "slow". What a mute proxy has held back is delivered when the fault ends."""

    def __init__(self, server, delay=1.0):
        self.fault, self._delay, self._server = None, delay, server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def url(self, run):
        return self._server.url(run).replace(f"127.0.0.1:{self._server.port}", f"127.0.0.1:{self.port}")

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._server.port))
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for source, target in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=(source, target), daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError), source:
            try:
                while data := source.recv(1 << 16):
                    while self.fault == "mute":
                        time.sleep(0.01)
                    if self.fault == "reset":
                        source.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        return source.close()
                    if self.fault == "slow":
                        time.sleep(self._delay)
                    target.sendall(data)
            finally:
                target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.fault = "reset"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

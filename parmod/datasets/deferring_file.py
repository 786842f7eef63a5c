"""A file for HDF5 to write to. After a write that fails, HDF5 cannot close its file, and crashes the process."""

import io
import os
from pathlib import Path
from typing import Any


class DeferringFile(io.FileIO):
    """From a failed write on, it keeps the data in RAM. Raise `failure` once HDF5 has closed it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+")
        self.failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        start, content, written = self.tell(), memoryview(data).cast("B"), 0
        try:
            while written < len(content) and not self.failure:
                written += os.pwrite(self.fileno(), content[written:], start + written)
        except OSError as error:
            self.failure = error.with_traceback(None)  # whose frames would outlive HDF5's buffer
        if self.failure:
            self._unwritten.append((start, bytes(content)))
        self.seek(start + len(content))
        return len(content)

    def readinto(self, buffer: Any) -> int:
        start, content = self.tell(), memoryview(buffer).cast("B")
        content[:] = os.pread(self.fileno(), len(content), start).ljust(len(content), b"\0")
        for offset, data in self._unwritten:
            first, end = max(offset, start), min(offset + len(data), start + len(content))
            if first < end:
                content[first - start : end - start] = data[first - offset : end - offset]
        self.seek(start + len(content))
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0

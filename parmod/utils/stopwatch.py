"""Adds up the time that a job spends on each kind of work."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

Seconds = dict[str, float]  # by kind of work


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: Seconds = defaultdict(float)

    @contextlib.contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[kind] += time.perf_counter() - began

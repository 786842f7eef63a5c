"""Seeds derived from a job's one seed, and private copies of the process-wide RNGs."""

import _random
import ctypes
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random import mtrand


def derive_seed(seed: int, *path: int | str) -> int:
    """A 31-bit seed for the stream that `path` names, such as ("env", worker, env, episode)."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy, and Keras and TensorFlow if they are loaded."""
    if "keras" in sys.modules:
        sys.modules["keras"].utils.set_random_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _memory_of(generator: random.Random) -> memoryview:
    """The twister's words and its place among them. getstate and setstate make 625 Python numbers of those."""
    start, end = object.__basicsize__, _random.Random.__basicsize__
    words: Any = (ctypes.c_ubyte * (end - start)).from_address(id(generator) + start)
    return memoryview(words).cast("B")


_GLOBAL: Any = random._inst
_GLOBAL_MEMORY = _memory_of(_GLOBAL)


class GlobalStream:
    """While entered, `random` and `np.random` draw from this stream and from no one else's."""

    def __init__(self, seed: int) -> None:
        self._python: Any = random.Random(seed)
        self._memory = _memory_of(self._python)
        self._numpy: np.random.BitGenerator = np.random.MT19937(seed)

    def seed(self, seed: int) -> None:
        self.set_state(GlobalStream(seed).get_state())

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        python, numpy = _GLOBAL_MEMORY.tobytes(), mtrand.get_bit_generator()
        _GLOBAL_MEMORY[:], self._memory[:] = self._memory, python
        _GLOBAL.gauss_next, self._python.gauss_next = self._python.gauss_next, _GLOBAL.gauss_next
        mtrand.set_bit_generator(self._numpy)
        self._numpy = numpy

    def get_state(self) -> dict[str, Any]:
        return {"python": pack_python_rng(self._python.getstate()), "numpy": self._numpy.state}

    def set_state(self, state: dict[str, Any]) -> None:
        self._python.setstate(unpack_python_rng(state["python"]))
        self._numpy.state = state["numpy"]


def pack_python_rng(state: tuple) -> tuple:
    return state[0], np.array(state[1], np.uint32), state[2]


def unpack_python_rng(state: tuple) -> tuple:
    return state[0], tuple(state[1].tolist()), state[2]


@contextmanager
def preserved_globals() -> Iterator[None]:
    """For work such as tracing, which a resumed job repeats and an unbroken one does not."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

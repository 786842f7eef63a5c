"""Seeds derived from a job's one seed, and private copies of the process-wide RNGs."""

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


def reseed(generator: np.random.Generator, seed: int) -> None:
    """In place, so that whoever holds it draws from the new stream."""
    generator.bit_generator.state = type(generator.bit_generator)(seed).state


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy, and Keras and TensorFlow if they are loaded."""
    if "keras" in sys.modules:
        sys.modules["keras"].utils.set_random_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class GlobalStream:
    """While entered, `random` and `np.random` draw from this stream and from no one else's."""

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy: np.random.BitGenerator = np.random.MT19937(seed)

    def seed(self, seed: int) -> None:
        self.set_state(GlobalStream(seed).get_state())

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        python, numpy = random.getstate(), mtrand.get_bit_generator()
        random.setstate(self._python)
        mtrand.set_bit_generator(self._numpy)
        self._python, self._numpy = python, numpy

    def get_state(self) -> dict[str, Any]:
        return {"python": pack_python_rng(self._python), "numpy": self._numpy.state}

    def set_state(self, state: dict[str, Any]) -> None:
        self._python = unpack_python_rng(state["python"])
        self._numpy.state = state["numpy"]


def pack_python_rng(state: tuple) -> tuple:
    return state[0], np.array(state[1], np.uint32), state[2]


def unpack_python_rng(state: tuple) -> tuple:
    return state[0], tuple(state[1].tolist()), state[2]


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Undo any draws from the global RNGs, for work such as tracing that only a resumed job repeats."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

"""Copies folders out of release_2, and compares weights with those that were recorded for them."""

import shutil
from pathlib import Path

import numpy as np

from parmod.utils import archive

KEPT = Path(__file__).parent / "release_2"


def copy_of(name):
    """Copies a kept folder to the working folder, and returns what was recorded for it."""
    shutil.copytree(KEPT / name, name)
    return archive.read(KEPT / f"{name}.npz")


def assert_same_weights(actual, recorded):
    assert recorded
    for path, value in recorded.items():
        np.testing.assert_array_equal(actual[path], value, err_msg=path)


def assert_moved_alike(start, actual, recorded):
    """Another CPU rounds otherwise, so each array's error is measured against how far training moved it."""
    assert any(np.any(value != start[path]) for path, value in recorded.items())
    for path, value in recorded.items():
        assert np.linalg.norm(actual[path] - value) <= 0.01 * np.linalg.norm(value - start[path]) + 1e-6, path

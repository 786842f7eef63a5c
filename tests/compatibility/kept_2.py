"""Copies folders out of release_2, and compares weights with those that were recorded for them."""

import re
import shutil
from pathlib import Path

import numpy as np

from parmod.utils import archive

KEPT = Path(__file__).parent / "release_2"


def copy_of(name):
    """Copies a kept folder to the working folder, and returns what was recorded for it."""
    shutil.copytree(KEPT / name, name)
    return archive.read(KEPT / f"{name}.npz")


def migrated(recorded):
    """A variance now includes what was added to it where it was used, and `value_scale` holds the rewards' scale."""
    kept = {
        path: value for path, value in recorded.items() if not re.search("return_moments|carried_|reward_scale", path)
    }
    return kept | {path: kept[path] + np.float32(1e-8) for path in kept if re.search(r"normalizer/\d+/variance", path)}


def assert_same_weights(actual, recorded):
    assert recorded
    for path, value in migrated(recorded).items():
        np.testing.assert_array_equal(actual[path], value, err_msg=path)


def assert_moved_alike(start, actual, recorded):
    """Another CPU rounds otherwise, so each array's error is measured against how far training moved it."""
    assert any(np.any(value != start[path]) for path, value in recorded.items())
    for path, value in recorded.items():
        assert np.linalg.norm(actual[path] - value) <= 0.01 * np.linalg.norm(value - start[path]) + 1e-6, path

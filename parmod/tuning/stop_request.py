"""A search's request that its trials save and wait. It lies in Ray's own table of keys, which every node can read."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from parmod.runtime.placements.ray_cluster import import_ray


def _table() -> Any:
    return import_ray("ray.experimental.internal_kv")


def _key(trial_id: str = "") -> bytes:
    return f"parmod-stop/{import_ray().get_runtime_context().get_job_id()}/{trial_id}".encode()


def make() -> None:
    _table()._internal_kv_put(_key(), b"")


def is_made() -> bool:
    return "ray" in sys.modules and import_ray().is_initialized() and _table()._internal_kv_exists(_key())


def heed(trial_id: str) -> None:
    """Returns once the request is withdrawn, which is when Tune no longer listens."""
    _table()._internal_kv_put(_key(trial_id), b"")
    while is_made():
        time.sleep(0.1)


def is_heeded_by(trial_id: str) -> bool:
    return _table()._internal_kv_exists(_key(trial_id))


def withdraw(trial_ids: Iterable[str]) -> None:
    for trial_id in ("", *trial_ids):
        _table()._internal_kv_del(_key(trial_id))

"""Where a job's learners find each other's addresses. It is needed only while they connect."""

from pathlib import Path
from typing import Any, NamedTuple

from parmod.runtime.placements.ray_cluster import import_ray
from parmod.system.files import atomic_file

_LOOPBACK = "127.0.0.1"


class FolderRendezvous(NamedTuple):
    """For the processes of one machine."""

    folder: Path

    def own_address(self) -> str:
        return _LOOPBACK

    def put(self, key: str, value: bytes) -> None:
        with atomic_file(self.folder / key) as file:
            file.write(value)

    def get(self, key: str) -> bytes | None:
        return (self.folder / key).read_bytes() if (self.folder / key).exists() else None


class RayRendezvous(NamedTuple):
    """In the key-value store of Ray's head, as for Ray's own collectives."""

    prefix: str
    is_on_one_machine: bool

    def own_address(self) -> str:
        return _LOOPBACK if self.is_on_one_machine else import_ray().util.get_node_ip_address()

    def put(self, key: str, value: bytes) -> None:
        _store()._internal_kv_put(self.prefix + key, value)

    def get(self, key: str) -> bytes | None:
        return _store()._internal_kv_get(self.prefix + key)

    def clear(self) -> None:
        _store()._internal_kv_del(self.prefix, del_by_prefix=True)


def _store() -> Any:
    return import_ray("ray.experimental.internal_kv")

"""What DataStore does above the primitives, which is the same for every back end."""

import time
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.stores import DataStore, LeaseLostError

SERVERS = [pytest.param(kind, marks=pytest.mark.long) for kind in ("redis", "s3", "actor")]
pytestmark = pytest.mark.parametrize("store_url", ["folder", *SERVERS], indirect=True)


def test_a_paused_reader_gets_the_newest_of_ten_large_policies(trainer, reader, monkeypatch):
    trainer.save_policy(np.zeros(10**6))
    get = reader.backend.get

    def pausing(key):
        while "blobs" in key and trainer.policy_version < 10:  # between the pointer and its blobs
            trainer.save_policy(np.arange(1e6) + trainer.policy_version + 1)
        return get(key)

    monkeypatch.setattr(reader.backend, "get", pausing)
    assert (reader.load_policy(1) == np.arange(1e6) + 10).all() and reader.policy_version == 10
    assert len(trainer.backend.names("policy-blobs")) == 4  # this version's two and the last one's


def test_a_live_lease_is_refused_and_an_older_epoch_is_fenced(trainer, reader):
    trainer.save_policy("first")
    successor = DataStore(trainer.parameters)
    with pytest.raises(pm.UsageError, match="Another trainer is running"):
        successor.acquire()
    trainer.lease.stop_renewing()  # as if its machine had frozen
    began = time.monotonic()
    assert successor.acquire().epoch == 2 and time.monotonic() - began >= 1.5
    for stale in ("stale", "staler"):
        with pytest.raises(LeaseLostError):
            trainer.save_policy(stale)
    trainer.end_of_policies()
    assert reader.load_policy(1) == "first"
    successor.save_policy("second")
    assert (reader.load_policy(1), reader.policy_version, reader.get_info()["state"]) == ("second", 2, "ready")
    successor.end_of_policies()


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{here}/outside"])
def test_nothing_is_written_outside_the_folder(trainer, reader, name):
    trainer.acquire()
    bundle = trainer._bundles["files"]
    bundle.commit({name.format(here=Path.cwd()): bundle.write([b"x"])})
    reader.setup_checkpoint_dir("there")
    with pytest.raises(pm.ParmodError, match="points outside"):
        reader.load_from_store()
    assert not Path("outside").exists()


def test_nothing_is_unpickled(trainer, reader):
    np.savez("pickled.npz", value=np.array([Path("x")], object))
    trainer.acquire()
    bundle = trainer._bundles["policy"]
    bundle.commit({"value": bundle.write([Path("pickled.npz").read_bytes()])})
    with pytest.raises(pm.UsageError, match="allow_pickle=False"):
        reader.load_policy(1)

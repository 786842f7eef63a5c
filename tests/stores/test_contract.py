"""What every back end must do."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.stores import DataStore
from parmod.stores.bundles import BLOB_BYTES
from tests.support.jobs import contents

KINDS = ["memory", "folder", "redis", "s3", pytest.param("actor", marks=pytest.mark.long)]
pytestmark = pytest.mark.parametrize("store_url", KINDS, indirect=True)


def test_one_of_many_creates_wins(trainer):
    with ThreadPoolExecutor(6) as pool:
        wins = list(pool.map(lambda number: trainer.backend.create("race/key", bytes([number])), range(6)))
    assert sum(wins) == 1 and trainer.backend.get("race/key") == bytes([wins.index(True)])


def test_policies_and_markers(trainer, reader):
    assert reader.get_info()["state"] == "absent"
    with pytest.raises(TimeoutError):
        reader.load_policy(0.05)
    trainer.save_policy({"w": np.arange(3)})
    assert reader.get_info()["state"] == "ready"
    assert reader.load_policy(1)["w"].tolist() == [0, 1, 2] and reader.policy_version == 1
    trainer.save_policy("last")
    trainer.end_of_policies()
    assert [reader.load_policy(1), reader.load_policy(1)] == ["last", None]
    trainer.end_of_policies("failed")
    with pytest.raises(pm.ParmodError, match="has failed"):
        reader.load_policy(1)


def test_runs_never_see_each_other(trainer, store_url):
    others = [DataStore(store_url(run)) for run in ("run2", "run/inner", "ru*")]
    trainer.save_policy(0)
    for number, other in enumerate(others):
        assert other.get_info()["state"] == "absent"
        other.save_policy(number)
        other.end_of_policies()
    others.pop().undeploy()
    assert trainer.get_info()["state"] == "ready"
    trainer.undeploy()
    assert trainer.get_info()["state"] == "absent" and trainer.get_info()["policy_version"] == 0
    assert [DataStore(other.parameters).load_policy(1) for other in others] == [0, 1]


def test_files_are_sent_once_pruned_and_checked(trainer, reader, monkeypatch):
    trainer.setup_checkpoint_dir("here")
    reader.setup_checkpoint_dir("there")
    Path("here/a b").mkdir()
    for name, data in {"a b/é": b"one", "empty": b"", "gone": b"two"}.items():
        Path("here", name).write_bytes(data)
    trainer.save_to_store()
    Path("here/gone").unlink()
    Path("here/new").write_bytes(b"three")
    put, sent = trainer.backend.put, []
    monkeypatch.setattr(
        trainer.backend, "put", lambda key, data: (sent.append(data) if "blobs" in key else 0, put(key, data))
    )
    trainer.save_to_store()
    assert sent == [b"three"] and len(trainer.backend.names("files-blobs")) == 3
    assert reader.load_from_store() == []
    assert sorted(contents("there").values()) == [b"", b"one", b"three"] and Path("there/a b/é").exists()
    Path("there/new").write_bytes(b"local")
    for name in trainer.backend.names("files-blobs"):
        put(f"files-blobs/{name}", b"rot")
    assert reader.load_from_store() == ["new"] and Path("there/new").read_bytes() == b"local"


def test_shared_storage(trainer, reader):
    learner, first, second = pm.SharedStorage(trainer), pm.SharedStorage(reader), pm.SharedStorage(reader)
    assert first.get_start_signal() is None and first.get_weights() is None
    learner.set_weights([1.0]), learner.set_weights([2.0]), learner.set_target_weights([0.5])
    learner.set_start_signal({"env": "x"})
    assert first.get_start_signal() == {"env": "x"}
    assert (first.get_weights(), first.get_weights(2), first.get_target_weights()) == ((2, [2.0]), None, (1, [0.5]))
    first.incr_counter(2), second.incr_counter(), first.incr_counter(4)
    first.set_data_worker_logs([7], [1.5], [1], temperature=0.5)
    second.set_evaluation_logs({"return": 3})
    assert (learner.get_counter(), learner.get_counter("evaluations")) == (7, 1)
    logs = {"episode_length": 7, "raw_return": 1.5, "clipped_return": 1, "temperature": 0.5}
    assert dict(learner.drain_data_worker_logs()) == logs and learner.drain_data_worker_logs() == []
    assert learner.drain_evaluation_logs() == [("return", 3)]
    learner.push("tasks", "a"), learner.push("tasks", "b")
    assert [first.claim("tasks"), second.claim("tasks"), first.claim("tasks")] == ["a", "b", None]


def test_a_file_of_several_blobs_comes_back_whole(trainer, reader):
    data = np.arange(BLOB_BYTES // 4 + 1).tobytes()
    trainer.setup_checkpoint_dir("here"), reader.setup_checkpoint_dir("there")
    Path("here/large").write_bytes(data)
    trainer.save_to_store()
    assert len(trainer.backend.names("files-blobs")) == 3
    assert reader.load_from_store() == [] and Path("there/large").read_bytes() == data

"""A trial's own side, without a cluster."""

from pathlib import Path

import pytest
from ray.train._internal.storage import StorageContext

import parmod as pm
from parmod.buffers import ReplayBuffer
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.tuning import stop_request
from parmod.tuning.storage import SearchStorage
from tests.support.envs import images
from tests.support.jobs import small_job
from tests.support.modules import Linear


class Hoarding(Linear):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.buffers = [ReplayBuffer(100), ReplayBuffer(100)]

    def store_transitions(self, batch, info):
        self.buffers[info.round > 1].add(batch)  # so the first one's segment never changes again


@pytest.fixture(autouse=True)
def _stay_out_of_tunes_folders(monkeypatch, tmp_path):
    monkeypatch.setattr("ray.train._internal.storage._get_ray_train_session_dir", lambda: str(tmp_path))


def trial_of(job, place, report_every):
    storage = SearchStorage(place, 60)
    context = StorageContext(storage.root, "trials", storage_filesystem=storage.filesystem, trial_dir_name="one")
    return pm.as_trainable(job, report_every=report_every)({}, storage=context), storage


@pytest.mark.parametrize("store_url", ["folder", "s3"], indirect=True)
def test_a_segment_is_sent_once_and_each_checkpoint_is_whole(store_url, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "")  # so that they are taken out again
    trial, storage = trial_of(small_job(lambda: images((4, 4, 1)), Hoarding), store_url(), 10)
    sent, persist = [], StorageContext.persist_current_checkpoint

    def noting(context, checkpoint):
        sent.append({path.name for path in Path(checkpoint.path).glob("segments/*")})
        return persist(context, checkpoint)

    monkeypatch.setattr(StorageContext, "persist_current_checkpoint", noting)
    for _ in range(3):
        trial.train()
        saved = trial.save()
    trial.stop()
    assert list(map(len, sent)) == [4, 2, 2]  # a buffer has two kinds
    storage.fetch(saved.checkpoint, Path("fetched").absolute())
    checkpoints = JobFolder("fetched").checkpoints
    [whole] = map(checkpoints.verify, checkpoints.newest_first())
    assert not whole.problems and len(whole.manifest["segments"]) == 4


def test_a_stop_between_two_reports_changes_no_result(monkeypatch):
    unbroken, _ = trial_of(small_job(), "unbroken", 100)
    expected = unbroken.step()
    unbroken.stop()

    answers = iter([False] * 15 + [True])
    monkeypatch.setattr("parmod.tuning.trainable._LISTEN_SECONDS", -1)
    monkeypatch.setattr(stop_request, "is_made", lambda: next(answers, False))
    first, _ = trial_of(small_job(), "stopped", 100)
    early = first.step()
    saved = first.save()
    first.stop()
    assert (early["env_steps"], early["should_checkpoint"]) == (0, True)
    second, _ = trial_of(small_job(), "stopped", 100)
    second.restore(saved)
    assert second.step() == expected and JobFolder(saved.checkpoint.path).summary().env_steps == 70
    second.stop()


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({}, None),
        ({"device": "gpu"}, {"CPU": 1, "GPU": 1}),
        ({"gpus": {"agent": 0.25}, "cpus.agent": 3}, {"CPU": 3, "GPU": 0.25}),
        ({"gpus.workers": 0.25, "workers": 2, "threads": 2}, {"CPU": 2, "GPU": 0.5}),
        ({"device": "gpu", "placement": "ray"}, {"CPU": 1}),
    ],
)
def test_a_trial_asks_for_its_jobs_gpus(settings, asked):
    request = pm.as_trainable(small_job(**settings)).default_resource_request({})
    assert (request and request.required_resources) == asked

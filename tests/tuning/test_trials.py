"""A trial's own side, without a cluster."""

import sys
from pathlib import Path

import pytest
from ray.train._internal.storage import StorageContext
from ray.tune import Checkpoint

import parmod as pm
from parmod.buffers import ReplayBuffer
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.tuning import stop_request
from parmod.tuning.resources import search_resources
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
def _leave_no_trace(monkeypatch, tmp_path):
    monkeypatch.setattr("ray.train._internal.storage._get_ray_train_session_dir", lambda: str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "")  # so that they are taken out again


def trial_of(job, place, report_every):
    storage = SearchStorage(place, 60)
    context = StorageContext(storage.root, "trials", storage_filesystem=storage.filesystem, trial_dir_name="one")
    return pm.as_trainable(job, report_every=report_every)({}, storage=context), storage


@pytest.mark.parametrize("store_url", ["folder", "s3"], indirect=True)
def test_a_segment_is_sent_once_and_each_checkpoint_is_whole(store_url, monkeypatch):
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


def test_a_search_on_s3_needs_only_the_ray_extra(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    storage = SearchStorage(f"{s3.url()}&region=eu-west-1&anon=false", 60)
    assert (storage.filesystem.region, storage.definition({"a": 1})) == ("eu-west-1", {"a": 1})
    with pytest.raises(pm.UsageError, match="Unknown option of an S3 URL: 'use_ssl'"):
        SearchStorage(f"{s3.url()}&use_ssl=false", 60)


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


def test_a_store_that_fails_for_a_moment_costs_no_checkpoint_and_no_number(s3, monkeypatch):
    def failing_twice(owner, name):
        real, failures = getattr(owner, name), [OSError("down")] * 2

        def call(*arguments):
            if failures:
                raise failures.pop()
            return real(*arguments)

        monkeypatch.setattr(owner, name, call)

    failing_twice(StorageContext, "persist_current_checkpoint"), failing_twice(Checkpoint, "as_directory")
    trial, _ = trial_of(small_job(), s3.url(), 10)
    trial.train()
    saved = trial.save()
    trial.restore(saved)
    assert saved.checkpoint.path.endswith("checkpoint_000000") and trial.train()["env_steps"] == 20
    trial.stop()


@pytest.mark.parametrize(
    ("settings", "space", "cpus", "gpus"),
    [
        ({}, {}, 1, 0),
        ({"device": "gpu"}, {}, 1, 1),
        ({"gpus": {"agent": 0.25}, "cpus.agent": 3}, {}, 3, 0.25),
        ({"gpus.workers": 0.25, "workers": 2, "threads": 2}, {}, 2, 0.5),
        ({"device": "gpu", "placement": "ray"}, {}, 1, 0),
        ({}, {"device": ["cpu", "gpu"], "cpus.agent": [4, 2]}, 4, 1),
    ],
)
def test_a_searchs_trials_ask_for_what_their_job_does(settings, space, cpus, gpus):
    assert search_resources(small_job(**{"threads": 1} | settings), space) == {"cpu": cpus, "gpu": gpus}


def test_with_tunes_own_api_a_device_asks_for_its_gpu():
    jobs = small_job(device="gpu", gpus={"agent": 0.5}), small_job(gpus={"agent": 1})
    asked, left_to_tune = (pm.as_trainable(job).default_resource_request({}) for job in jobs)
    assert (asked.required_resources, left_to_tune) == ({"CPU": 1, "GPU": 0.5}, None)

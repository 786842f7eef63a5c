"""A trial's own side, without a cluster."""

import math
import sys
from pathlib import Path

import pytest
from ray.train._internal.storage import StorageContext
from ray.tune import Checkpoint

import parmod as pm
from parmod.buffers import ReplayBuffer
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.loop.session import StartOptions
from parmod.runtime.placements.rpc import CodeBundle
from parmod.tuning.resources import search_resources
from parmod.tuning.storage import SearchStorage
from parmod.tuning.trial_actor import SearchTrial, TrialSetup
from parmod.tuning.trials import Criterion, Trial
from tests.support.envs import Walk, images
from tests.support.jobs import contents, metrics, small_job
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


def trial_of(job, place, report_every):
    storage = SearchStorage(place, 60)
    context = StorageContext(storage.root, "trials", storage_filesystem=storage.filesystem, trial_dir_name="one")
    return pm.as_trainable(job, report_every=report_every)({}, storage=context), storage


@pytest.mark.parametrize("store_url", ["folder", "s3"], indirect=True)
def test_a_segment_is_sent_once_and_each_checkpoint_is_whole(store_url, monkeypatch):
    trial, _ = trial_of(small_job(lambda: images((4, 4, 1)), Hoarding), store_url(), 10)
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
    saved.checkpoint.to_directory("fetched")
    checkpoints = JobFolder("fetched").checkpoints
    [whole] = map(checkpoints.verify, checkpoints.newest_first())
    assert not whole.problems and len(whole.manifest["segments"]) == 4


def test_a_search_on_s3_needs_only_the_ray_extra(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    storage = SearchStorage(f"{s3.url()}&region=eu-west-1&anon=false", 60)
    storage.write("a", b"1")
    assert (storage.filesystem.region, storage.read("a"), storage.read("b")) == ("eu-west-1", b"1", None)
    with pytest.raises(pm.UsageError, match="Unknown option of an S3 URL: 'use_ssl'"):
        SearchStorage(f"{s3.url()}&use_ssl=false", 60)


def search_trial(job, storage, report_every, metric="episode_return"):
    options = StartOptions(allow_changes=True)
    return SearchTrial(TrialSetup(CodeBundle.pack(job), options, report_every, Criterion(metric, "max"), storage))


def to_next_checkpoint(runner, trial, rung=math.inf):
    while (reply := runner.take_turn(trial, {}, rung)) == trial:
        pass
    return reply


@pytest.mark.parametrize("store_url", ["folder", "s3"], indirect=True)
def test_a_searchs_trial_sends_a_segment_once_and_a_copy_is_whole(store_url, monkeypatch):
    storage, sent, upload = SearchStorage(store_url(), 60), [], SearchStorage._upload
    if storage.is_local:
        Path(storage.root).mkdir(parents=True)
    monkeypatch.setattr(SearchStorage, "_upload", lambda *given: (sent.append(given[2]), upload(*given)))
    runner, trial = search_trial(small_job(lambda: images((4, 4, 1)), Hoarding), storage, 10), Trial("a_00000", {}, 0)
    for _ in range(3):
        trial = to_next_checkpoint(runner, trial)
    runner.close()
    assert [sum(f"checkpoint_00000{number}/segments" in name for name in sent) for number in range(3)] == [4, 2, 2]
    storage.copy_job(trial.saved_at, "copy")
    storage.delete("trials")
    storage.fetch_job("copy", Path("fetched"))
    checkpoints = JobFolder("fetched").checkpoints
    [whole] = map(checkpoints.verify, checkpoints.newest_first())
    assert not whole.problems and len(whole.manifest["segments"]) == 4 and not storage.names_in("trials")


def test_a_stop_between_two_reports_changes_no_result(monkeypatch):
    storage = SearchStorage(".", 60)
    monkeypatch.setattr("parmod.tuning.trial_actor._TURN_SECONDS", -1)  # so a turn is one round
    runner, trial = search_trial(small_job(), storage, 100), Trial("stopped_00000", {}, 0)
    expected = to_next_checkpoint(runner, Trial("unbroken_00000", {}, 0))
    for _ in range(14):
        assert runner.take_turn(trial, {}, math.inf) == trial
    early = runner.take_turn(trial, {}, math.inf, is_last=True)
    runner.close()
    assert (early.env_steps, early.score, JobFolder(early.saved_at).summary().env_steps) == (70, None, 70)
    resumed = to_next_checkpoint(runner, early)
    runner.close()
    assert (resumed.status, resumed.score) == ("finished", expected.score)
    assert JobFolder(resumed.saved_at).summary().digest == JobFolder(expected.saved_at).summary().digest


def test_a_trial_goes_on_with_its_secret_and_its_error_hides_it():
    def env(api_key):
        assert api_key == "hunter2-key" and not Path("expired").exists(), f"{api_key} has expired"
        return Walk()

    runner = search_trial(small_job(env, env_kwargs={"api_key": "hunter2-key"}), SearchStorage(".", 60), 10)
    trial = Trial("a_00000", {}, 0)
    for _ in range(2):
        trial = to_next_checkpoint(runner, trial)
        runner.close()
    Path("expired").touch()
    failed = to_next_checkpoint(runner, trial)
    assert (trial.env_steps, failed.status) == (20, "failed") and "<secret> has expired" in failed.error
    assert "hunter2" not in repr([failed, contents("trials")])


def test_at_a_rung_a_trial_is_evaluated_and_its_digest_stays():
    job = small_job(eval_every=40, threads=1)
    runner = search_trial(job, SearchStorage(".", 60), 100, "eval_return")
    at_rung = to_next_checkpoint(runner, Trial("a_00000", {}, 0), rung=55)
    at_end = to_next_checkpoint(runner, at_rung)
    runner.close()
    scores = {line["env_steps"]: line["eval_return"] for line in metrics(job.run("often", eval_every=5))}
    assert (at_rung.env_steps, at_rung.score, at_end.score) == (55, scores[55], scores[100]) and scores[55] != scores[
        40
    ]
    assert JobFolder(at_end.saved_at).summary().digest == job.run("plain").digest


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


def test_tunes_own_api_is_not_given_a_secret_to_pickle():
    with pytest.raises(pm.UsageError, match=r"env_kwargs\.api_key is secret"):
        pm.as_trainable(small_job(env_kwargs={"api_key": "made-up"}))

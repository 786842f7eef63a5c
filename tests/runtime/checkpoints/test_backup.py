import json
import shutil
from pathlib import Path

import pytest

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.stores import DataStore, Mirror
from tests.support.envs import Walk
from tests.support.forking import exit_status, start, wait_until
from tests.support.jobs import contents, metrics, small_job
from tests.support.modules import Replaying
from tests.support.servers import PASSWORD, Redis, require

JOB = small_job(agent=Replaying, checkpoint_every=20, lease_seconds=1)


def uploaded_steps(url):
    about = DataStore(url).about_files()
    return about["manifests"][0]["env_steps"] if about else 0


@pytest.mark.slow
@pytest.mark.parametrize("store_url", ["folder", "redis", "s3"], indirect=True)
def test_a_killed_job_goes_on_from_its_store_on_an_empty_disk(cli, store_url):
    url = store_url()
    process = start(JOB, "--jobdir", "job", "--store", url, "--steps", "1e9")
    wait_until(lambda: uploaded_steps(url), pause=0.05)
    status, _, errors = cli("--jobdir", "second", "--store", url, job=JOB)
    assert status == 2 and "Another trainer is running" in errors and not Path("second").exists()
    process.kill()
    exit_status(process)
    shutil.rmtree("job")
    steps = uploaded_steps(url) + 100
    resumed = JOB.run("job", store=url, steps=steps)
    assert resumed.resumed_from[0] > 0 and resumed.digest == JOB.run("unbroken", steps=steps).digest
    assert metrics("job") == metrics("unbroken")
    facts = json.loads(cli("inspect", url, "--json")[1])
    assert (facts["status"], facts["digest"], facts["checkpoints"]) == ("finished", resumed.digest, resumed.checkpoints)
    written = [*contents("job").values(), Path("output.txt").read_bytes(), json.dumps(facts).encode()]
    assert not any(PASSWORD.encode() in data for data in written)


def test_resume_by_url_mending_and_another_jobs_store(cli):
    pm.register_module("replaying", Replaying)
    pm.register_env("walk", Walk)
    JOB.run("job", store="store", steps=60)
    assert cli("resume", "store", "--steps", 80)[0] == 0
    for path in Path("runs").glob("*/[cs]*/**/*.*"):
        path.write_bytes(b"rot")
    mended = JOB.run(steps=100)
    assert mended.resumed_from == [60, 80] and mended.digest == JOB.run("unbroken").digest
    with pytest.raises(pm.UsageError, match="store belongs to another job: seed 0, not 1"):
        JOB.run("other", store="store", seed=1)
    assert not Path("other").exists()
    assert JOB.run("job", store="store").env_steps == 100  # the store is ahead, so its `steps` hold
    with pytest.raises(pm.UsageError, match="store holds another job"):
        JOB.run("unbroken", store="store")


def test_a_store_that_loses_its_data_in_mid_run_is_filled_again():
    def lose_blobs(line):
        if line["env_steps"] == 90:
            wait_until(lambda: uploaded_steps("store") == 80)
            Path("store/parmod-store/files-blobs").rename("lost")

    small_job(agent=Replaying, checkpoint_every=20, callbacks=[lose_blobs]).run("job", store="store")
    assert JOB.run("elsewhere", store="store").checkpoints == [60, 80, 100]
    saved = JobFolder("elsewhere").checkpoints
    assert not any(saved.verify(one).problems for one in saved.newest_first())


@pytest.mark.slow
def test_training_goes_on_through_an_outage_and_uploads_catch_up(tmp_path, caplog):
    server = Redis(tmp_path)
    url, seen = server.url(), []

    def outage(line):
        if line["env_steps"] == 40:
            server.stop()
        if line["env_steps"] == 160:
            wait_until(lambda: "Training goes on" in caplog.text)
            server.start()
            seen.append(uploaded_steps(url))

    try:
        job = JOB.with_settings(store=url, steps=200)
        job.callbacks = (outage,)
        assert job.run("job").status == "finished" and seen[0] < 200 == uploaded_steps(url)
        job.callbacks = (lambda line: server.stop(),)
        with pytest.raises(pm.ParmodError, match="only on this disk"):
            job.run("job", steps=220, store_timeout=2)
        assert JobFolder("job").summary().status == "failed"
        server.start()
        assert job.run("job", steps=220).status == "finished" and uploaded_steps(url) == 220
    finally:
        server.stop()


def test_a_mirror_follows_the_folder_and_brings_it_back(cli):
    require("rsync")
    target = "a b; touch $(echo pwned) {source}'"
    flags = ["--jobdir", "my job", "--mirror", target, "--delete-command", "rm -rf {target}"]
    for steps in (40, 100):
        assert cli(*flags, "--steps", steps, job=JOB)[0] == 0
        assert JobFolder(target).summary().checkpoints == JobFolder("my job").summary().checkpoints
        shutil.rmtree("my job")
    mirrored = JobFolder(target).summary()
    assert (mirrored.status, mirrored.resumed_from, mirrored.digest) == ("finished", [40], JOB.run("unbroken").digest)
    assert {path.name for path in Path().iterdir()} == {target, "unbroken"}
    assert cli("--jobdir", "unbroken", "--mirror", target, job=JOB)[0] == 2
    assert b"rm -rf" not in b"".join(contents(target).values())


def test_a_mirror_that_fails_never_starts_afresh(cli):
    status, _, errors = cli("--jobdir", "job", "--mirror", "x", "--sync-command", "false {source} {target}", job=JOB)
    assert status == 2 and "false failed with status 1" in errors and not Path("job").exists()
    with pytest.raises(pm.UsageError, match="must contain"):
        Mirror("x", "rsync {source}")

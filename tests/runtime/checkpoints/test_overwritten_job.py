"""--overwrite keeps the old job until the new one has saved a trained round."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from parmod.runtime.checkpoints import overwritten_job
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.envs import Walk
from tests.support.forking import exit_status, start
from tests.support.jobs import contents, small_job


class Broken(Walk):
    def step(self, action):
        raise RuntimeError("no licence")


class Killed(Walk):
    def step(self, action):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def old():
    small_job().run("job")
    Path("job/export").mkdir(), Path("job/export/policy.json").write_text('{"inputs": {}, "outputs": []}')
    return contents("job")


def test_a_new_job_that_fails_leaves_the_old_one(cli, old):
    status, _, errors = cli("--overwrite", job=small_job(Broken, jobdir="job"))
    assert status == 1 and "no licence" in errors and contents("job") == old


@pytest.mark.parametrize("nth", range(1, 16, 2))
def test_a_failed_write_leaves_one_of_the_two_jobs(cli, old, monkeypatch, nth):
    calls, sync = itertools.count(1), os.fsync

    def full(descriptor):
        if next(calls) == nth:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    status, _, errors = cli("--overwrite", job=small_job(jobdir="job", seed=1))
    assert status == 1 and "No space left" in errors and "Traceback" not in errors
    assert contents("job") == old


@pytest.mark.slow
def test_after_a_kill_the_old_job_is_whole_until_a_new_one_has_trained(cli, old):
    digest = JobFolder("job").summary().digest
    for _ in range(2):
        assert exit_status(start(small_job(Killed, jobdir="job"), "--overwrite")) == -signal.SIGKILL
        assert JobFolder("job/.replaced").summary().digest == digest
        assert cli("inspect", "job/.replaced", "--verify")[0] == 0
    assert "Move it out" in cli("resume", "job/.replaced", job=small_job())[2]
    assert cli("--overwrite", job=small_job(jobdir="job", seed=1))[0] == 0
    assert JobFolder("job").summary().digest == small_job(seed=1).run("alone").digest
    assert not Path("job/.replaced").exists() and not Path("job/export").exists()


def test_a_kill_between_any_two_moves_is_undone(old, monkeypatch):
    shutil.copytree("job", "saved")
    rename = Path.rename
    for nth in itertools.count():
        calls = itertools.count()

        def dying(path, target, calls=calls, nth=nth):
            if next(calls) == nth:
                raise SystemExit
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", dying)
            try:
                overwritten_job.set_aside(JobFolder("job"))
                overwritten_job.settle(JobFolder("job"), has_failed=True)
                break
            except SystemExit:
                pass
        overwritten_job.settle(JobFolder("job"))
        assert contents("job") == old
    assert nth > 8 and contents("job") == old


def test_the_advice_after_a_stop_goes_on_with_the_new_job(cli, old):
    job = small_job(
        jobdir="job", seed=1, callbacks=[lambda line: line["round"] == 2 and signal.raise_signal(signal.SIGTERM)]
    )
    status, _, errors = cli("--overwrite", job=job)
    assert status == 75 and "Run it again, without --overwrite, to go on." in errors
    assert cli(job=job)[0] == 0 and JobFolder("job").summary().resumed_from == [10]


def test_a_requeued_job_overwrites_once_even_if_its_first_start_never_began(cli, old, monkeypatch):
    monkeypatch.setenv("PARMOD_OVERWRITE_ONCE", "7")
    assert [cli("--steps", steps, job=small_job(jobdir="job"))[0] for steps in (20, 40)] == [0, 0]
    assert JobFolder("job").summary().resumed_from == [20]

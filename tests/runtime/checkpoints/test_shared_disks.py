"""What others do to a running job's folder."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.checkpoints.format import Checkpoints
from parmod.stores import DataStore
from tests.support.jobs import contents, metrics, small_job
from tests.support.modules import Replaying


def job_that(act, at=50, **settings):
    callbacks = [lambda line: act() and None if line["env_steps"] == at else None]
    return small_job(agent=Replaying, callbacks=callbacks, **{"checkpoint_every": 20} | settings)


@pytest.fixture
def nfs(monkeypatch):
    """A file in the returned set is open. As NFS's client does, it is renamed in place of being deleted."""
    opened, unlink = set(), os.unlink

    def silly_rename(path, *, dir_fd=None):
        inode = os.stat(path, dir_fd=dir_fd).st_ino
        if inode not in opened:
            return unlink(path, dir_fd=dir_fd)
        if Path(path).name.startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        os.rename(path, Path(path).with_name(f".nfs{inode}"), src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", silly_rename)
    return opened


def test_files_that_are_open_on_nfs_are_pruned_later(nfs):
    def open_everything():
        nfs.update(path.stat().st_ino for path in Path("job").glob("[cs]*/**/*.*") if path.is_file())

    job = job_that(open_everything, keep_checkpoints=1)
    assert job.run("job", steps=200).checkpoints == [200]
    assert list(Path("job/segments").glob(".nfs*")) and list(Path("job/checkpoints").glob("*/.nfs*"))
    nfs.clear()
    job.run("job", steps=220)
    assert not [*Path("job").rglob(".nfs*"), *Path("job").rglob(".tmp-*")]


def test_a_store_on_nfs_is_pruned_past_a_reader(nfs):
    store = DataStore("store")
    store.save_policy(0)
    nfs.update(path.stat().st_ino for path in Path("store").glob("*/policy-blobs/*"))
    assert [store.save_policy(value) for value in (1, 2, 3)] == [2, 3, 4]
    store.undeploy()


@pytest.mark.parametrize("moment", ["between saves", "before a save", "inside a save", "its parent"])
def test_a_job_whose_folder_is_moved_saves_there_and_leaves_no_stub(cli, monkeypatch, moment):
    old, new = ("runs", "moved") if moment == "its parent" else ("runs/job", "moved/job")
    Path(new).parent.mkdir(exist_ok=True)
    write = Checkpoints._write_segment

    def move_and_write(*arguments):
        monkeypatch.setattr(Checkpoints, "_write_segment", write)
        Path(old).rename(new)
        return write(*arguments)

    def act():
        if moment == "inside a save":
            return monkeypatch.setattr(Checkpoints, "_write_segment", move_and_write)
        return Path(old).rename(new)

    steps = 60 if "a save" in moment else 50
    status, _, errors = cli("--jobdir", "runs/job", "--store", "store", job=job_that(act, steps))
    assert status == 1 and f"was moved to {Path('moved/job').absolute()}" in errors and "Traceback" not in errors
    summary = JobFolder("moved/job").summary()
    assert (summary.status, summary.env_steps) == ("stopped", steps) and not Path(old).exists()
    plain = job_that(None, at=None)
    assert plain.run("moved/job").digest == plain.run("unbroken").digest and metrics("moved/job") == metrics("unbroken")


def test_a_job_whose_folder_is_deleted_says_so(cli):
    status, _, errors = cli("--jobdir", "job", job=job_that(lambda: shutil.rmtree("job")))
    assert status == 1 and "was deleted" in errors and "Traceback" not in errors and not Path("job").exists()


def test_a_store_holds_no_path_of_this_machine():
    job = small_job(agent=Replaying, store="store", policy_store="weights")
    job.run("job", steps=40)
    assert small_job(agent=Replaying).run("job", steps=60).settings["job"]["store"] == str(Path("store").absolute())
    assert DataStore("store").about_files()["manifests"][0]["env_steps"] == 60
    assert not any(os.fsencode(Path.cwd()) in data for data in contents("store").values())

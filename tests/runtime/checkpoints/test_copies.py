"""A copy of a job's folder that goes its own way is another job."""

import shutil
from pathlib import Path

import pytest

from parmod.runtime.checkpoints import format
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.jobs import contents, small_job


def id_of(folder):
    return JobFolder(folder).require_record()["id"]


@pytest.mark.parametrize("place", [["--store", "shared"], ["--mirror", "shared"]], ids=["store", "mirror"])
@pytest.mark.parametrize("is_on_another_machine", [False, True])
def test_a_copy_never_writes_where_its_original_does(cli, place, is_on_another_machine):
    job = small_job(checkpoint_every=20)
    assert cli("--jobdir", "job", "--steps", 40, *place, job=job)[0] == 0
    shutil.copytree("job", "copy")
    original = Path("job").rename("far") if is_on_another_machine else "job"
    shared, changed = contents("shared"), ["--jobdir", "copy", "--steps", 80, "--set", "lr=0.5", "--allow-changes"]
    status, _, errors = cli(*changed, *place, job=job)
    assert status == 2 and "are copies that go their own ways" in errors and contents("shared") == shared
    assert cli(*changed, "--set", "store=none", job=job)[0] == 0
    assert id_of("copy") != id_of(original) and JobFolder("copy").summary().resumed_from == [40]
    assert cli("--jobdir", original, "--steps", 100, *place, job=job)[0] == 0
    assert JobFolder(original).summary().digest == job.run("unbroken").digest


def test_a_copy_is_not_replaced_by_an_original_that_went_another_way(cli):
    job = small_job(store="store", keep_checkpoints=1)
    job.run("job", steps=40)
    shutil.copytree("job", "copy")
    job.run("job", lr=0.5, steps=100, allow_changes=True)
    shutil.rmtree("job")
    kept = contents("copy")
    assert cli("resume", "copy", "--steps", 200, job=job)[0] == 2 and contents("copy") == kept


def test_a_folder_is_not_replaced_by_what_another_has_made_of_its_store(cli):
    job = small_job(store="store")
    job.run("job", steps=40)
    job.run("other", lr=0.5, steps=100, allow_changes=True)
    kept = contents("job")
    assert cli("resume", "job", "--steps", 200, job=job)[0] == 2 and contents("job") == kept


@pytest.mark.parametrize("move", [Path.rename, lambda old, new: (shutil.copytree(old, new), shutil.rmtree(old))])
def test_a_moved_folder_keeps_its_id_and_its_store(move):
    job = small_job(store="store")
    job.run("job", steps=40)
    first = id_of("job")
    move(Path("job"), "moved")
    job.run("moved", steps=60)
    assert job.run("moved", lr=0.5, steps=80, allow_changes=True).env_steps == 80 and id_of("moved") == first


def test_an_unchanged_copy_beside_its_original_has_its_own_id_for_trackers():
    small_job().run("job", steps=40)
    shutil.copytree("job", "copy")
    digests = {small_job().run(folder, steps=60).digest for folder in ("copy", "job")}
    assert len(digests) == 1 and id_of("copy") != id_of("job")
    assert JobFolder("copy").require_record()["copied_from"] == id_of("job")


def test_pruning_reads_each_manifest_a_few_times_however_many_are_kept(cli, monkeypatch):
    read, reads = format.read_checkpoint, []
    monkeypatch.setattr(format, "read_checkpoint", lambda folder: reads.append(folder) or read(folder))
    assert cli("--checkpoint-every", 5, "--set", "keep_checkpoints=30", job=small_job(jobdir="job", steps=200))[0] == 0
    assert JobFolder("job").summary().checkpoints == list(range(55, 205, 5)) and len(reads) < 4 * 41

"""A study that is overwritten, edited or given secrets, through the command line."""

import json
import sys
from pathlib import Path

import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.tuning.run_names import labels_of
from tests.support.envs import Ledger, Walk
from tests.support.forking import start, wait_until
from tests.support.jobs import contents, small_job

SEEDS = "--seeds", "0-2", "--parallel", 1


class Waiting(Walk):
    """Once the study's first run has been replaced, it waits for as long as there is a file named closed."""

    def step(self, action):
        if Path("closed").exists() and rates()[0] == 0.5 and JobFolder("study/seed=0").summary().status == "finished":
            Path("waiting").touch()
            wait_until(lambda: not Path("closed").exists())
        return super().step(action)


def rates():
    records = [JobFolder(f"study/seed={seed}").read_record() for seed in range(3)]
    return [record and record["settings"]["modules"]["agent"]["config"]["lr"] for record in records]


def finished_study(job):
    return [job.run(f"study/seed={seed}", seed=seed).digest for seed in range(3)]


def digests():
    return [JobFolder(f"study/seed={seed}").summary().digest for seed in range(3)]


@pytest.mark.slow
def test_a_killed_overwrite_keeps_the_old_runs_apart_and_goes_on_without_the_flag(cli):
    job = small_job(Waiting, jobdir="study", steps=20)
    old = finished_study(job)
    Path("closed").touch()
    process = start(job, *SEEDS, "--set", "lr=0.5", "--overwrite")
    wait_until(Path("waiting").exists)
    process.kill()
    wait_until(lambda: not JobFolder("study/seed=1").is_in_use())
    Path("closed").unlink()
    assert [JobFolder(place).summary().digest for place in ("study/seed=1/.replaced", "study/seed=2")] == old[1:]
    [group] = json.loads(cli("compare", "study", "--json")[1])["groups"]
    assert [Path(folder).name for folder in group["folders"]] == ["seed=0"]

    first = contents("study/seed=0")
    assert cli(*SEEDS, "--set", "lr=0.5", job=job)[0] == 0 and contents("study/seed=0") == first
    assert digests() == [job.run(f"new/{seed}", seed=seed, lr=0.5).digest for seed in range(3)]
    assert not [*Path("study").glob(".study*"), *Path("study").glob("*/.replaced")]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "expected"), [(("--set", "lr=0.5"), 0.5), ((), 0.1)])
def test_after_an_overwrite_that_never_began_the_next_command_gets_what_it_asks_for(cli, flags, expected):
    job = small_job(jobdir="study", steps=20)
    old, ids = finished_study(job), [JobFolder(f"study/seed={seed}").read_record()["id"] for seed in range(3)]
    status, output, _ = cli(*SEEDS, "--set", "lr=0.5", "--overwrite", "--max-minutes", 1e-9, job=job)
    assert status == 75 and "again without --overwrite" in output and digests() == old
    assert cli(*SEEDS, *flags, job=job)[0] == 0 and rates() == [expected] * 3
    assert [JobFolder(f"study/seed={seed}").read_record()["id"] in ids for seed in range(3)] == [not flags] * 3


@pytest.mark.slow
def test_edited_code_is_refused_and_once_allowed_is_a_group_of_its_own(cli):
    small_job(lambda: Ledger(1), steps=20).run("study/seed=0")
    edited, before = small_job(lambda: Ledger(2), jobdir="study", steps=20), contents("study")
    for flags, message in [(["0-1"], "the code or data of lambda"), (["0", "--allow-changes"], "has finished")]:
        status, _, errors = cli("--seeds", *flags, job=edited)
        assert status == 2 and message in errors and contents("study") == before
    assert cli("--seeds", "0-1", "--allow-changes", job=edited)[0] == 0
    assert [group["runs"] for group in json.loads(cli("compare", "study", "--json")[1])["groups"]] == [1, 1]


@pytest.mark.slow
def test_a_varied_secret_is_in_no_name_file_or_message(cli):
    def env(api_key):
        assert api_key.endswith("one"), f"{api_key} has expired"
        return Walk()

    status, *printed = cli("--vary", "env_kwargs.api_key=hunter2-one,hunter2-two", job=small_job(env, jobdir="study"))
    assert status == 1 and "has expired" in printed[1] and Path("study/env_kwargs.api_key=secret1,seed=0").is_dir()
    assert "hunter2" not in repr([printed, contents("study"), cli("compare", "study", "--json")])


PAYING = """
from tests.support.envs import Walk
PAY = 1.0
class Paying(Walk):
    def reward(self, action):
        return PAY
"""


@pytest.mark.slow
def test_a_value_that_does_not_reach_the_runs_fails_them_before_they_train(cli, monkeypatch):
    Path("paying_env.py").write_text(PAYING)
    monkeypatch.syspath_prepend(Path.cwd())
    module = __import__("paying_env")
    monkeypatch.setitem(sys.modules, "paying_env", sys.modules.pop("paying_env"))  # so that it goes afterwards
    module.PAY = 2.0
    status, _, errors = cli("--seeds", 0, job=small_job(module.Paying, jobdir="study"))
    assert status == 1 and "is not what the command began with" in errors and not Path("study/seed=0").exists()


def test_only_secrets_are_left_out_of_names():
    assert labels_of("env_kwargs.max_tokens", ["64", "128"]) == ["64", "128"]
    assert labels_of("env_kwargs.url", ["http://me:pw@a", "http://me:pw@b"]) == [
        "http://me:secret@a",
        "http://me:secret@b",
    ]

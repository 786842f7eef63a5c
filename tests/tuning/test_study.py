import json
import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.tuning.run_names import run_name
from tests.support.envs import Ledger, Walk
from tests.support.forking import exit_status, start, wait_until
from tests.support.jobs import contents, metrics, small_job
from tests.support.modules import Messy
from tests.support.open_agents import tiny_job


def summaries(folder):
    return {path.parent.name: JobFolder(path.parent).summary() for path in sorted(Path(folder).glob("*/job.json"))}


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", Messy])
def test_each_run_has_the_digest_that_it_has_alone(cli, agent):
    job = tiny_job(agent, steps=20) if agent == "ppo" else small_job(agent=agent, steps=10)
    assert cli("--seeds", "0-1", "--vary", "lr=1e-2,0.1", "--parallel", 1, "--jobdir", "study", job=job)[0] == 0
    digests = {name: run.digest for name, run in summaries("study").items()}
    assert len(set(digests.values())) == 4
    for lr, seed in [(0.1, 0), (0.1, 1)]:  # the second and the last in their process
        assert digests[f"lr={lr},seed={seed}"] == job.run(f"alone/{seed}", lr=lr, seed=seed).digest


def test_a_run_resumes_alone_and_a_study_grows(cli):
    job = small_job(jobdir="study")
    assert cli("--seeds", "0-1", "--vary", "lr=1e-2,0.1", "--parallel", 1, job=job)[0] == 0
    assert job.run("study/lr=0.1,seed=1", lr=0.1, seed=1, steps=120).exact
    before = contents("study/lr=0.01,seed=0")
    assert cli("--vary", "lr=0.01", "--seeds", "0,2", job=job)[0] == 0
    assert contents("study/lr=0.01,seed=0") == before and len(summaries("study")) == 5
    groups = json.loads(cli("compare", "--at", 100, "--json", job=job)[1])["groups"]
    assert [group["runs"] for group in groups] == [3, 2]


def say(line):
    print(f"reached {line['env_steps']}")


class Gated(Walk):
    """Waits in its 40th step for as long as there is a file named closed."""

    transient = ("steps",)
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40 and Path("closed").exists():
            Path(f"waiting-{os.getpid()}").touch()
            wait_until(lambda: not Path("closed").exists())
        return super().step(action)


@pytest.mark.slow
def test_a_study_that_is_killed_or_stopped_goes_on_to_the_same_digests(cli):
    job, flags = (
        small_job(Gated, jobdir="study", checkpoint_every=15, callbacks=[say]),
        ["--seeds", "0-2", "--parallel", 2],
    )
    Path("closed").touch()
    process = start(job, *flags)
    waiting = wait_until(lambda: len(found := list(Path().glob("waiting-*"))) == 2 and found)
    process.kill()
    wait_until(lambda: not any(JobFolder(run).is_in_use() for run in summaries("study").values()))
    assert [run.env_steps for run in summaries("study").values()] == [30, 30]
    for path in waiting:
        path.unlink()

    process = start(job, *flags, "--steps", "1e9")
    wait_until(lambda: len(list(Path().glob("waiting-*"))) == 2)
    process.terminate()
    Path("closed").unlink()
    assert exit_status(process) == 75 and "3 stopped" in Path("output.txt").read_text()
    assert Path("output.txt").read_text().count("reached 40\n") == 2
    steps = max(run.env_steps for run in summaries("study").values()) + 5

    assert cli(*flags, "--steps", steps, job=job)[0] == 0
    for seed, run in enumerate(summaries("study").values()):
        assert (run.digest, run.exact) == (job.run(f"{seed}", seed=seed, steps=steps).digest, True)
        assert len(run.resumed_from) == (2, 2, 0)[seed] and metrics(run.jobdir)[:3] == metrics(f"{seed}")[:3]


class Fragile(Ledger):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        assert fault != "build"

    def step(self, action):
        if self.fault == "crash":
            if not os.fork():  # a simulator, which holds the connection open
                wait_until(Path("over").exists, 600, 0.1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        assert self.fault != "step", "the step broke"
        return super().step(action)


@pytest.mark.slow
def test_one_runs_failure_stops_no_other(cli):
    job = small_job(Fragile, jobdir="study", log_info="paiid")
    status, output, errors = cli("--vary", "env_kwargs.fault=build,crash,step,a,b", "--parallel", 1, job=job)
    Path("over").touch()
    assert status == 1 and "3 failed, 2 finished" in output and "the step broke" in errors, errors
    assert "fault=crash,seed=0 failed: Its process died" in errors and errors.count("did you mean 'paid'") == 1
    statuses = {name[17:-7]: run.status for name, run in summaries("study").items() if "crash" not in name}
    assert statuses == {"a": "finished", "b": "finished", "step": "failed"}
    wait_until(lambda: not JobFolder("study/env_kwargs.fault=crash,seed=0").is_in_use())  # by its simulator
    compared = json.loads(cli("compare", "study", "--json")[1])
    assert (compared["failed"], len(compared["failures"]), len(compared["groups"])) == (3, 3, 2)


@pytest.mark.slow
def test_a_scripts_globals_stay_fresh_and_finished_runs_stay_finished(cli):
    rng = np.random.default_rng(0)
    job = small_job(lambda: Ledger(rng.random()), jobdir="study")
    assert cli("--vary", "lr=0.1,0.2", "--parallel", 1, job=job)[0] == 0
    rng = np.random.default_rng(0)
    assert summaries("study")["lr=0.2,seed=0"].digest == job.run("alone", lr=0.2).digest
    before = contents("study")
    assert cli("--vary", "lr=0.1,0.2", "--max-minutes", 1e-9, job=job)[0] == 0
    status, output, _ = cli("--vary", "lr=0.1,0.2", "--overwrite", "--init-from", "typo", job=job)
    assert status == 1 and "the old ones stay" in output and contents("study") == before


USERS_FILE = """
import gymnasium as gym, numpy as np, parmod as pm
from tests.support.envs import Walk
from tests.support.modules import Linear
rng = np.random.default_rng(0)
class Shared(Walk):
    def reward(self, action):
        return rng.random()
gym.register("Shared-v0", Shared)
pm.register_module("linear", Linear)
"""


@pytest.mark.slow
def test_envs_and_agents_vary_a_store_is_shared_out_and_globals_start_afresh(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(gym.registry, "Shared-v0", None)  # so that it goes afterwards
    del gym.registry["Shared-v0"]
    Path("users_file.py").write_text(USERS_FILE)
    flags = ["train", "--import", "users_file.py", "--seeds", "0,1", "--parallel", 1, "--jobdir", "study"]
    flags += ["--vary", "agent=linear", "--vary", "env=Shared-v0,Lock"]
    assert cli(*flags, "--store", "store", "--mirror", "mirror")[0] == 0 and len(summaries("mirror")) == 4
    assert cli("train", "linear", "Shared-v0", "--seed", 1, "--jobdir", "alone")[0] == 0
    name = "agent=linear,env=Shared-v0,seed=1"
    assert json.loads(cli("inspect", f"store/{name}", "--json")[1])["digest"] == JobFolder("alone").summary().digest
    assert cli(*flags, "--overwrite", "--steps", 10)[0] == 0
    assert [run.env_steps for run in summaries("study").values()] == [10] * 4
    assert "leaves 2 runs" in cli(*flags[:-1], "env=Lock", "--overwrite", "--steps", 5)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary lr=0.1,-1", "lr=-1,seed=0: lr must be above 0"),
        ("--vary lrr=1,2", "Did you mean 'lr'"),
        ("--vary lr=1e-3,0.001", "two runs would be lr=0.001,seed=0"),
        ("--vary lr=1 --vary lr=2", "lr is given twice"),
        ("--vary lr=1,2 --set lr=3", "lr is given twice"),
        ("--vary lr=1,2 --set agent.lr=3", "lr is given twice"),
        ("--seeds 0,1 --seed 2", "seed is given twice"),
        ("--vary lr", "--vary takes KEY=VALUE"),
        ("--vary lr=1,,2", "values between commas"),
        ("--vary lr=[1,2", "values between commas"),
        ("--seeds a", "whole numbers and ranges"),
        ("--seeds 3-1", "must rise"),
        ("--seeds 0-999999999999", "10,000 runs"),
        ("--seeds 0-9999 --vary lr=1,2", "not 20,000"),
        ("--parallel 2", "is for a study"),
        ("--seeds 0 --parallel 0", "at least 1"),
        ("--vary agent=pop --jobdir runs", "Unknown agent"),
    ],
)
def test_bad_input_starts_nothing(cli, flags, message):
    status, _, errors = cli(*flags.split(), job=small_job())
    assert status == 2 and message in errors and not list(Path().iterdir())


def test_a_study_keeps_out_of_a_job_and_off_changed_runs(cli):
    job = small_job(steps=5)
    job.run("study/seed=0", lr=0.3)
    assert "needs a folder of its own" in cli("--seeds", "0", "--jobdir", "study/seed=0", job=job)[2]
    assert "lr from 0.3 to 0.2" in cli("--seeds", "0,1", "--set", "lr=0.2", "--jobdir", "study", job=job)[2]
    assert cli("--seeds", "0", "--set", "lr=-1", "--overwrite", "--jobdir", "study", job=job)[0] == 2
    assert "holds a study" in cli("--jobdir", "study", "--overwrite", job=job)[2]
    assert [path.name for path in Path("study").iterdir()] == list(summaries("study")) == ["seed=0"]


def test_folder_names_are_plain_short_and_distinct():
    assert (
        run_name({"seed": 3, "lr": "1e-3", "hidden": "[64, 64]", "steps": "1e5"})
        == "hidden=64x64,lr=0.001,steps=100000,seed=3"
    )
    texts = ["../a", ".._a", "..:a", "$(a)", "é" * 300, "é" * 301]
    names = {run_name({"seed": 0, "env_kwargs.path": text}) for text in texts}
    assert len(names) == len(texts) and all(len(name.encode()) < 200 and not set("/:$( ") & set(name) for name in names)

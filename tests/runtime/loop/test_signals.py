import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import pytest

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.system import signals
from tests.support.chaos import logged_steps, run_chaos
from tests.support.envs import Restarting, Walk
from tests.support.forking import exit_status, signal_every_process, start, wait_until
from tests.support.jobs import metrics, small_job
from tests.support.modules import Replaying

pytestmark = pytest.mark.slow


def test_kills():
    """tests/long/test_kills.py does this to each built-in agent."""
    assert run_chaos(small_job(agent=Replaying, rollout_steps=20), "chaos", kills=4, interval=400) > 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_ends_in_a_checkpoint_of_the_last_round(number, monkeypatch):
    monkeypatch.setattr("parmod.runtime.checkpoints.folder._LOCK_PATIENCE_S", 0)
    job = small_job(jobdir="job", log_every=5)
    process = start(job, "--steps", "1e9")
    wait_until(lambda: logged_steps("job"))
    assert JobFolder("job").summary().status == "running"
    with pytest.raises(pm.UsageError, match="Another job is running"):
        job.run()
    os.killpg(process.pid, number)
    assert exit_status(process) == 75
    stopped = JobFolder("job").summary()
    assert stopped.status == "stopped" and stopped.env_steps == metrics("job")[-1]["env_steps"]
    assert job.run(steps=stopped.env_steps + 10).digest == job.run("unbroken", steps=stopped.env_steps + 10).digest


def test_max_minutes(cli):
    assert cli("--steps", "1e9", "--max-minutes", 0.01, job=small_job(jobdir="job"))[0] == 75
    assert JobFolder("job").summary().status == "stopped"


class Stuck(Walk):
    """Once told to, it blocks where Python's signal handlers cannot run."""

    def step(self, action):
        if Path("hang").exists():
            signals._UNWIND_S = 0.2  # which the job would wait in vain
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
            Path("hanging").touch()
            time.sleep(600)
        return super().step(action)


@pytest.mark.parametrize(("numbers", "grace"), [([signal.SIGINT] * 2, 600), ([signal.SIGTERM], 0.5)])
def test_a_second_ctrl_c_or_the_grace_time_leaves_at_once(numbers, grace):
    job = small_job(Stuck, jobdir="job", checkpoint_every=50, grace_seconds=grace)
    process = start(job, "--steps", "1e9")
    wait_until(lambda: logged_steps("job") > 50)
    Path("hang").touch()
    wait_until(Path("hanging").exists)
    for number in numbers:
        os.kill(process.pid, number)
        time.sleep(0.3)
    assert exit_status(process, 60) == 75
    Path("hang").unlink()
    stopped = JobFolder("job").summary()
    assert stopped.status == "stopped" and job.run(steps=stopped.env_steps + 5).exact


@pytest.mark.parametrize("placement", ["inline", "process"])
def test_an_env_may_end_its_own_child_and_that_does_not_stop_the_job(placement):
    assert small_job(Restarting, placement=placement, steps=30, grace_seconds=0.01).run("job").status == "finished"


def test_a_signal_that_also_ends_the_envs_processes_is_no_failure():
    def walks(num_envs):
        return gym.vector.AsyncVectorEnv([Walk] * num_envs, context="fork")

    job = small_job(walks, jobdir="job", vector=True, envs_per_worker=2, checkpoint_every=50, placement="process")
    process = start(job, "--steps", "1e9")
    wait_until(lambda: logged_steps("job") > 100)
    signal_every_process(process, signal.SIGTERM)
    assert exit_status(process) == 75, Path("output.txt").read_text()
    stopped = JobFolder("job").summary()
    assert (stopped.status, stopped.error) == ("stopped", None)
    own = {"steps": stopped.env_steps + 50, "placement": "inline"}
    assert job.run(**own).digest == job.run("unbroken", **own).digest

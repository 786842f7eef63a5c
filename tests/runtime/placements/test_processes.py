import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import tensorflow as tf

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.chaos import logged_steps
from tests.support.datasets import numbered, write_flat
from tests.support.envs import Walk
from tests.support.forking import exit_status, forked_python, start, wait_until
from tests.support.jobs import metrics, small_job
from tests.support.modules import Linear, Messy, Mortal, MortalEnv, Replaying, recorder
from tests.support.placements import JOBS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "lag"), [("dqn", 1), ("three modules", 0), ("fused rounds", 0)])
def test_one_digest_also_across_a_change_of_placement(name, lag):
    job = JOBS[name].with_settings(lag=lag)
    job.run("moved", steps=120, placement="process")
    assert job.run("moved", placement="inline").digest == job.run("inline").digest


def test_a_job_with_a_memory_goes_on_in_other_processes(trained):
    trained("ppo with memory").assert_resumes_exactly(placement="process")


def test_a_dataset_reaches_modules_in_other_processes():
    write_flat("a.npz", numbered([5] * 9))
    job = small_job(None, Replaying, {"other": Replaying}, dataset="a.npz", steps=20, eval_every=10)
    job.run("moved", steps=10, placement="process")
    assert job.run("moved", placement="inline").digest == job.run("inline").digest
    assert metrics("moved") == metrics("inline") and not list(Path("moved").glob("segments/*"))


class CountsThreads(Linear):
    """It acts in TensorFlow, and reports the threads that it had there and in training."""

    @pm.fast(onnx=False)
    def doubled(self, obs):
        return 2 * obs

    def act(self, obs, ctx):
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        return super().act(self.doubled(obs), ctx) | {"threads": np.full(len(obs), threads)}

    def store_transitions(self, batch, info):
        self.acting = int(batch["threads"].max())

    def train(self):
        return {"acting": self.acting, "training": tf.config.threading.get_intra_op_parallelism_threads()}


def test_every_process_has_the_jobs_threads():
    """tests/long/test_digests.py compares the bits of convolutions, which depend on them."""
    job = small_job(agent=CountsThreads, steps=10)
    process = start(job, "--threads", 3, "--placement", "process", "--jobdir", "job")
    assert exit_status(process) == 0, Path("output.txt").read_text()
    assert (metrics("job")[-1]["agent/acting"], metrics("job")[-1]["agent/training"]) == (3, 3)


def test_lag_acts_with_the_weights_of_one_round_before():
    seen = []
    small_job(others={"log": recorder(seen)}, lag=1, steps=20).run("job")
    assert [info.weights_version for _, info in seen] == [0, 0, 1, 2]


@pytest.mark.parametrize(("victim", "agent"), [("worker", Linear), ("module", Messy)])
def test_the_digest_survives_a_killed_process(victim, agent):
    job = small_job(MortalEnv, agent, {"other": Mortal}, workers=2, checkpoint_every=30, lag=1)
    unbroken = job.run("unbroken")
    job.callbacks = (lambda line: Path(f"kill-{victim}").touch() if line["env_steps"] == 40 else None,)
    broken = job.run("broken", placement="process")
    assert (broken.digest, broken.resumed_from, broken.exact) == (unbroken.digest, [30], True)
    assert metrics("broken") == metrics("unbroken")


class Faulty(Walk):
    def __init__(self, fault):
        self.fault = fault

    def step(self, action):
        if self.fault == "hang":
            time.sleep(600)
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("no such joint")


@pytest.mark.parametrize(
    ("fault", "placement", "messages"),
    [
        ("raise", "process", ["worker 0 raised", 'raise KeyError("no such joint")']),
        ("die", "process", ["worker 0 died", "max_restarts=1 is used up"]),
        ("hang", "process", ["worker 0 gave no answer within 2 s"]),
        ("hang", "inline", ["worker 0 gave no answer within 2 s"]),
    ],
)
def test_faults_are_named(cli, fault, placement, messages):
    limits = {"timeout_seconds": 2, "max_restarts": 0} if fault == "hang" else {"max_restarts": 1}
    status, _, errors = cli(
        job=small_job(Faulty, jobdir="job", env_kwargs={"fault": fault}, placement=placement, **limits)
    )
    assert status == 1 and all(message in errors for message in messages)
    assert JobFolder("job").summary().status == "failed"


def are_gone(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


@pytest.mark.parametrize(
    ("placement", "number"),
    [
        ("process", signal.SIGKILL),
        ("process", signal.SIGTERM),
        pytest.param("ray", signal.SIGKILL, marks=pytest.mark.long),
    ],
)
def test_signals_to_the_group_and_no_child_outlives_the_driver(placement, number):
    job = small_job(agent=Replaying, jobdir="job", log_every=5, placement=placement)
    driver = start(job, "--steps", "1e9")
    wait_until(lambda: logged_steps("job"))
    children = psutil.Process(driver.pid).children(recursive=True)
    os.killpg(driver.pid, number)
    if (placement, number) == ("process", signal.SIGTERM):  # SLURM signals every process, whatever its group
        for child in children:
            child.send_signal(number)
    assert exit_status(driver) == (75 if number == signal.SIGTERM else -9)
    assert len(children) >= 2 and wait_until(lambda: are_gone(children), 10, 0.1)
    if number == signal.SIGTERM:
        assert JobFolder("job").summary().env_steps == logged_steps("job")


SCRIPT = """
import dataclasses, os, gymnasium, numpy as np, tensorflow as tf, parmod as pm

SCALE = 3.0

class Mine(pm.Agent):
    @dataclasses.dataclass(frozen=True)
    class Config:
        lr: float = pm.setting(0.1, "step")

    def __init__(self, scope, spec, config):
        super().__init__(scope, spec, config)
        self.w = tf.Variable(1.0)
        pm.lookup("env", "mine")

    @pm.fast
    def score(self, obs):
        if self.w > 0:  # only AutoGraph can trace this
            return obs[:, 2] * SCALE
        return obs[:, 2]

    def act(self, obs, ctx):
        return {"action": (self.score(obs) > 0).astype(int)}

    def store_transitions(self, batch, info):
        self.w.assign_add(self.config.lr * batch["obs"].sum())

    def train(self):
        self._logger.info("trained")

class Mirrored(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return -obs

pm.register_env("mine", lambda: Mirrored(gymnasium.make("CartPole-v1")))
job = pm.Job("mine", {"agent": Mine, "twin": Mine}, steps=128, eval_every=0)
os.remove(__file__)
print(job.run("inline").digest == job.run("process", placement="process").digest)
"""


def test_a_deleted_scripts_classes_lambdas_and_names_reach_the_children():
    Path("script.py").write_text(SCRIPT)
    done = forked_python("script.py")
    assert done.stdout == "True\n", done.stderr
    assert Path("process/job.log").read_text().count("trained") == 4


def test_code_that_cannot_travel_is_refused():
    numbers = (number for number in range(3))
    with pytest.raises(pm.UsageError, match="cannot be sent"):
        small_job(lambda: numbers and Walk(), placement="process").run("job")


class Reporting(pm.ParallelModule):
    def store_transitions(self, batch, info):
        self.has_failed = self._scope == "m3" and info.round > 1

    def train(self):
        if self.has_failed:
            raise KeyError("broken")
        return {"pid": os.getpid()}


def test_modules_share_a_few_processes_and_a_failure_names_its_module():
    job = small_job(others={f"m{index}": Reporting for index in range(7)}, placement="process", log_every=1)
    with pytest.raises(pm.ParmodError, match=r"^module m3 raised"):
        job.run("job", module_processes=3)
    pids = [metrics("job")[0][f"m{index}/pid"] for index in range(7)]
    assert len({*pids, os.getpid()}) == 4 and pids[:4] == pids[3:]


@pytest.mark.parametrize("way", ["id", "factory"])
def test_a_vector_env_id_that_the_script_registered_is_known_in_workers(monkeypatch, way):
    def walks(num_envs):
        return gym.vector.SyncVectorEnv([Walk] * num_envs)

    monkeypatch.setitem(gym.registry, "Walks-v0", gym.envs.registration.EnvSpec("Walks-v0", vector_entry_point=walks))
    env = "Walks-v0" if way == "id" else lambda num_envs: gym.make_vec("Walks-v0", num_envs)
    job = small_job(env, vector=True, envs_per_worker=2)
    assert job.run("process", placement="process").digest == job.run("inline").digest

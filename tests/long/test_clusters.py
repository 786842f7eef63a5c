"""Signals to every process of a job, lost nodes and moved folders, on real Rays. With -s it prints the times."""

import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import fsspec
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.chaos import logged_steps
from tests.support.forking import exit_status, launch, signal_every_process, start, wait_until
from tests.support.jobs import small_job
from tests.support.modules import Messy, Replaying
from tests.support.servers import PASSWORD

pytestmark = pytest.mark.long
GRACE = 20
SENDERS = {"group": lambda process, number: os.killpg(process.pid, number), "everyone": signal_every_process}
PPO = {"workers": 2, "epochs": 1, "eval_every": 0, "log_every": 1, "threads": 1}


def stop(process, send, name):
    began = time.monotonic()
    descendants = psutil.Process(process.pid).children(recursive=True)
    send(process, signal.SIGTERM)
    assert exit_status(process) == 75, Path("output.txt").read_text()
    print(f"{name}: exit 75 after {(seconds := time.monotonic() - began):.1f} s")
    wait_until(lambda: not any(map(is_alive, descendants)), 10)
    return seconds


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@contextlib.contextmanager
def cluster_of_two(cpus):
    """The head has no CPUs, so all work is on the node that is returned."""
    health = {"initial_delay_ms": 0, "period_ms": 1000, "failure_threshold": 5}
    notice_soon = {f"health_check_{name}": value for name, value in health.items()}
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": notice_soon}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        yield cluster, cluster.add_node(num_cpus=cpus)
    finally:
        cluster.shutdown()


@pytest.mark.parametrize("whom", SENDERS)
@pytest.mark.parametrize("placement", ["inline", "process", "ray"])
def test_train_saves_its_last_round(placement, whom):
    job = small_job("CartPole-v1", "ppo", grace_seconds=GRACE, **PPO)
    process = start(job, "--jobdir", "job", "--placement", placement, "--steps", "1e9")
    wait_until(lambda: logged_steps("job") > 300)
    assert stop(process, SENDERS[whom], f"train, {placement}, {whom}") < GRACE
    assert "Traceback" not in Path("output.txt").read_text()
    steps = JobFolder("job").summary().env_steps
    assert steps == logged_steps("job")
    rerun = job.run("job", steps=steps + 2000, placement=placement)
    assert rerun.exact and rerun.digest == job.run("unbroken", steps=steps + 2000).digest


def search_of_two(tmp_path, steps):
    """The job, its search's file, and a function that tells each trial's steps."""

    def note(line):
        with (tmp_path / f"rounds-{line['agent/lr']}").open("a") as file:
            print(line["env_steps"], file=file)
        time.sleep(0.05)

    Path("s.toml").write_text(f"report_every = {steps // 2}\n[space]\nlr = [0.1, 0.2]")
    job = small_job(agent=Replaying, steps=steps, callbacks=[note], grace_seconds=GRACE, threads=1)
    return job, lambda: [list(map(int, path.read_text().split())) for path in sorted(tmp_path.glob("rounds-*"))]


def assert_trials_are_unbroken(job):
    trials = [JobFolder.to_read(path).summary() for path in Path("runs/s/trials").glob("*_0000?")]
    job.callbacks = ()
    assert {trial.digest for trial in trials} == {job.run(f"unbroken-{lr}", lr=lr).digest for lr in (0.1, 0.2)}


@pytest.mark.parametrize("whom", SENDERS)
def test_tune_saves_every_trial(whom, tmp_path):
    job, rounds = search_of_two(tmp_path, 3000)
    process = launch(job, "tune", "s.toml")
    wait_until(lambda: len(rounds()) == 2)
    assert stop(process, SENDERS[whom], f"tune, {whom}") < GRACE
    assert exit_status(launch(job, "tune", "s.toml")) == 0, Path("output.txt").read_text()
    assert rounds() == [list(range(10, 3001, 10))] * 2  # none is repeated
    assert_trials_are_unbroken(job)


@pytest.mark.parametrize("verb", ["train", "tune"])
def test_a_signal_that_also_ends_a_clusters_ray(verb, tmp_path):
    job, rounds = search_of_two(tmp_path, 1000)
    job = job.with_settings(checkpoint_every=100)
    argv = ["tune", "s.toml"] if verb == "tune" else ["train", "--jobdir", "job", "--placement", "ray"]
    with cluster_of_two(2) as (cluster, _):
        process = launch(job, *argv, environment={"RAY_ADDRESS": cluster.address})
        wait_until(lambda: any(own[-1:] > [600] for own in rounds()))

        def send(process, number):
            for node in cluster.list_all_nodes():
                for started in (one for kind in node.all_processes.values() for one in kind):
                    signal_every_process(started.process, number)
            signal_every_process(process, number)

        assert stop(process, send, f"{verb} with its cluster") < GRACE
    assert exit_status(launch(job, *argv)) == 0, Path("output.txt").read_text()
    if verb == "tune":
        return assert_trials_are_unbroken(job)
    assert JobFolder("job").summary().digest == job.run("unbroken").digest


def test_a_search_whose_folder_is_moved(tmp_path):
    job, rounds = search_of_two(tmp_path, 2000)
    Path("elsewhere").mkdir()
    process = launch(job, "tune", "s.toml", "--jobdir", "elsewhere/s")
    wait_until(lambda: any(own[-1:] > [1300] for own in rounds()))
    Path("runs").mkdir(), Path("elsewhere/s").rename("runs/s")
    assert exit_status(process) == 1 and "was moved" in Path("output.txt").read_text()
    assert not Path("elsewhere/s").exists() and exit_status(launch(job, "tune", "s.toml")) == 0
    assert_trials_are_unbroken(job)


def test_losing_the_node_of_a_learner():
    job = small_job(agent=Messy, others={"other": Replaying}, checkpoint_every=30, cpus={"agent": 2})
    unbroken = job.run("unbroken")
    with cluster_of_two(4) as (cluster, node):
        doomed = [node]

        def replace_node(line):
            if line["env_steps"] == 40 and doomed:
                assert ray.available_resources().get("CPU", 0) == 0
                cluster.remove_node(doomed.pop(), allow_graceful=False)
                cluster.add_node(num_cpus=4)

        job.callbacks = (replace_node,)
        broken = job.run("broken", placement="ray", ray_address=cluster.address)
    assert (broken.digest, broken.resumed_from) == (unbroken.digest, [30])


def test_losing_the_node_of_a_trial(tmp_path):
    job, rounds = search_of_two(tmp_path, 2000)
    with cluster_of_two(2) as (cluster, node):
        process = launch(job, "tune", "s.toml", environment={"RAY_ADDRESS": cluster.address})
        wait_until(lambda: any(own[-1:] > [1100] for own in rounds()))
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=2)
        assert exit_status(process, 300) == 0, Path("output.txt").read_text()
    assert "was lost" in Path("output.txt").read_text()
    assert max(own.count(1010) for own in rounds()) == 2 and min(own.count(10) for own in rounds()) == 1
    assert_trials_are_unbroken(job)


def test_trials_leave_room_for_their_own_actors():
    job = small_job(agent=Replaying, threads=1)
    Path("s.toml").write_text('placement = "ray"\n[space]\nlr = [0.1, 0.2]')
    assert exit_status(launch(job, "tune", "s.toml"), 300) == 0, Path("output.txt").read_text()
    assert_trials_are_unbroken(job)


def test_a_killed_search_resumes_from_minio_and_repeats_no_finished_trial(s3, tmp_path):
    log, resumed = tmp_path / "rounds", tmp_path / "resumed"

    def note(line):
        with log.open("a") as file:
            print(line["agent/lr"], line["env_steps"], file=file)
        if (line["agent/lr"], line["env_steps"]) == (0.2, 90):
            wait_until(resumed.exists, 300, 0.05)

    def saved_trials():
        files = fsspec.filesystem(
            "s3", key="tester", secret=PASSWORD, endpoint_url=f"http://127.0.0.1:{s3.port}", use_listings_cache=False
        )
        trials = [json.loads(files.cat_file(path)) for path in files.glob("bucket/killed/trials/*/trial.json")]
        return [(trial["status"], trial["env_steps"]) for trial in trials]

    job = small_job(callbacks=[note])
    Path("search.toml").write_text("parallel = 1\nreport_every = 50\n[space]\nlr = [0.1, 0.2]")
    argv = ["tune", "search.toml", "--jobdir", "search", "--store", s3.url("killed")]
    process = launch(job, *argv)
    wait_until(lambda: not process.is_alive() or (log.exists() and "0.2 90" in log.read_text()), 300, 0.05)
    assert process.is_alive(), Path("output.txt").read_text()
    wait_until(lambda: saved_trials() == [("finished", 100), ("unfinished", 50)], 120, 0.2)
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    resumed.touch()
    shutil.rmtree("search", ignore_errors=True)
    assert exit_status(launch(job, *argv), 300) == 0, Path("output.txt").read_text()
    rounds = log.read_text().splitlines()
    assert rounds.count("0.1 100") == rounds.count("0.2 10") == 1 and rounds[-1] == "0.2 100"
    assert Path("search/best.toml").exists()

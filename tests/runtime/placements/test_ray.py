import os
import signal
import socket
from pathlib import Path

import pytest
import ray

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.chaos import logged_steps
from tests.support.envs import Restarting
from tests.support.forking import exit_status, signal_every_process, start, wait_until
from tests.support.jobs import assert_holds_the_ledger, ledger_job, small_job
from tests.support.open_agents import tiny_job
from tests.support.trained import unbroken_run

pytestmark = pytest.mark.slow


def test_one_digest_also_across_a_change_of_placement(ray_address):
    unbroken_run(tiny_job("dqn", lag=1)).assert_resumes_exactly(placement="ray", ray_address=ray_address)
    assert not ray.is_initialized()


@pytest.mark.long
def test_a_signal_to_every_process_saves_the_last_round():
    class Looking(Restarting):
        def step(self, action):
            Path(f"saw {os.environ.get('CUDA_VISIBLE_DEVICES')!r}").touch()
            return super().step(action)

    process = start(small_job(Looking, log_every=1), "--jobdir", "job", "--placement", "ray", "--steps", "1e9")
    wait_until(lambda: logged_steps("job"), 300)
    everyone = signal_every_process(process, signal.SIGTERM)
    assert exit_status(process) == 75 and len(everyone) > 5, Path("output.txt").read_text()
    assert JobFolder("job").summary().env_steps == logged_steps("job") and Path("saw ''").exists()


@pytest.mark.parametrize(
    ("address", "message"), [("127.0.0.1:{}", "Cannot connect"), ("http://127.0.0.1:{}", "dashboard")]
)
def test_ray_address_comes_from_the_environment(monkeypatch, address, message):
    with socket.socket() as closed, pytest.raises(pm.UsageError, match=message):
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address.format(closed.getsockname()[1]))
        small_job(placement="ray").run("job")


@pytest.mark.long
def test_a_studys_run_may_use_ray_and_logs_its_info(cli):
    assert cli("--seeds", 0, "--placement", "ray", "--jobdir", "study", job=ledger_job())[0] == 0
    assert JobFolder("study/seed=0").summary().digest == ledger_job().run("alone").digest
    assert_holds_the_ledger("study/seed=0")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"cpus": {"agnet": 1}}, "Did you mean 'agent'"), ({"ray_address": "127.0.0.1:{}"}, "Cannot connect")],
)
def test_bad_input(settings, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        settings = {
            key: value.format(closed.getsockname()[1]) if key == "ray_address" else value
            for key, value in settings.items()
        }
        with pytest.raises(pm.UsageError, match=message):
            small_job(placement="ray", **settings).run("job")
    assert not Path("job").exists()

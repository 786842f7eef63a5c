import socket
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.jobs import assert_holds_the_ledger, ledger_job, small_job
from tests.support.modules import Messy, Replaying
from tests.support.placements import JOBS

pytestmark = pytest.mark.slow


def test_one_digest_also_across_a_change_of_placement():
    job = JOBS["dqn"].with_settings(lag=1)
    job.run("moved", steps=120)
    assert job.run("moved", placement="ray").digest == job.run("inline").digest
    assert not ray.is_initialized()


def test_a_studys_run_may_use_ray_and_logs_its_info(cli):
    assert cli("--seeds", 0, "--placement", "ray", "--jobdir", "study", job=ledger_job())[0] == 0
    assert JobFolder("study/seed=0").summary().digest == ledger_job().run("alone").digest
    assert_holds_the_ledger("study/seed=0")


def test_the_digest_survives_the_removal_of_a_node():
    job = small_job(agent=Messy, others={"other": Replaying}, checkpoint_every=30, cpus={"agent": 2})
    unbroken = job.run("unbroken")
    notice_soon = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "health_check_failure_threshold": 3,
    }
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": notice_soon}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        doomed = [cluster.add_node(num_cpus=4)]

        def replace_node(line):
            if line["env_steps"] == 40 and doomed:
                assert ray.available_resources().get("CPU", 0) == 0
                cluster.remove_node(doomed.pop(), allow_graceful=False)
                cluster.add_node(num_cpus=4)

        job.callbacks = (replace_node,)
        broken = job.run("broken", placement="ray", ray_address=cluster.address)
    finally:
        cluster.shutdown()
    assert (broken.digest, broken.resumed_from) == (unbroken.digest, [30])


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

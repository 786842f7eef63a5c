"""Sharded jobs on any number of learners, and on a Ray whose machines share only a network. With -s it prints times."""

import os
import sys
import time

import pytest

from benchmarks.network import Network
from parmod.runtime.checkpoints.folder import JobFolder
from tests.support.chaos import logged_steps
from tests.support.forking import forked_parmod, wait_until
from tests.support.sharded import SHARDED

pytestmark = pytest.mark.long
TIMEOUT = 20
TRAIN = ["train", "dqn", "CartPole-v1", "--jobdir", "job", "--steps", 3000, "--threads", 1, "--shards", 4]
TRAIN += ["--checkpoint-every", 500, "--eval-every", 0, "--set", "prioritized=true", "--set", "warmup_steps=200"]
TRAIN += ["--set", "log_every=1", "--set", "updates_per_step=0.25", "--set", f"timeout_seconds={TIMEOUT}"]


@pytest.fixture(scope="module")
def large_ray():
    from parmod.runtime.placements.ray_cluster import connected

    with connected(None, 6):
        yield


@pytest.mark.parametrize("name", SHARDED)
def test_one_digest_for_1_2_and_4_learners(name, large_ray):
    job = SHARDED[name]
    places = [(where, count) for where in ("inline", "process", "ray") for count in (1, 2, 4)]
    places = places if name in ("ppo", "crossq", "a user's agent") else places[:1]
    digests = {job.run(f"{where}-{count}", placement=where, learners=count).digest for where, count in places}
    job.run("moved", steps=120, placement="ray", learners=4)
    moved = job.run("moved", placement="process", learners=2)
    assert moved.exact and digests == {moved.digest}


def kill_a_node(network):
    network.nodes[0].kill()
    network.add_node()


def cut_a_link(network, seconds=TIMEOUT + 3):
    network.nodes[0].is_cut = True
    began, log = time.monotonic(), network.head.disk / "job/job.log"
    wait_until(lambda: "goes back to its last checkpoint" in log.read_text(), TIMEOUT + 15, 0.1)
    print(f"The job gave up the learners after {time.monotonic() - began:.0f} s")
    time.sleep(max(began + seconds - time.monotonic(), 0))
    network.nodes[0].is_cut = False


def cut_it_for_long(network):
    """Ray then gives the node up."""
    cut_a_link(network, 80)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="network namespaces need root on Linux")
@pytest.mark.parametrize(
    ("fault", "node"),
    [(None, 0), *((fault, node) for fault in (kill_a_node, cut_a_link, cut_it_for_long) for node in (0, 1))],
)
def test_across_a_network(fault, node):
    """Each node has room for one learner, so one of them has the first, with the module and its buffer."""
    assert forked_parmod(*TRAIN).returncode == 0
    with Network(2, delay=0.002, bits_per_second=1e9) as network:
        address, folder = network.start_ray(cpus=3), network.head.disk / "job"
        on_ray = ["--placement", "ray", "--ray-address", address, "--learners", 2, "--set", "cpus.agent=2"]
        driver = network.head.start(sys.executable, "-m", "parmod", *TRAIN, *on_ray)
        wait_until(lambda: logged_steps(folder) > 1200 or driver.poll() is not None, 300, 0.05)
        first, second = (machine.address for machine in network.nodes)
        assert min(network.traffic[first, second], network.traffic[second, first]) > 10e6, network.head.output()
        # In a fixed order of roles, so that the two cases strike different learners.
        network.nodes.sort(key=lambda one: network.traffic[one.address, network.head.address], reverse=not node)
        began = time.monotonic()
        if fault:
            fault(network)
        assert driver.wait(600) == 0, network.head.output()
        print(f"{time.monotonic() - began:.0f} s to the end\n{(folder / 'job.log').read_text()}")
        summary = JobFolder(folder).summary()
        assert (summary.digest, summary.exact) == (JobFolder("job").summary().digest, True)
        assert bool(summary.resumed_from) == bool(fault) and 0 not in summary.resumed_from
        assert not any(machine.disk.joinpath("job").exists() for machine in network.nodes[1:])

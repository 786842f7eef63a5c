import math
import sys
from pathlib import Path

import pytest

import parmod as pm
from parmod.system import libraries, machine, quotas

V1, V2 = "- cgroup cgroup rw", "- cgroup2 cgroup2 rw"
# The lines of /proc/self/cgroup, the mounts as (root, folder, kind), the files in those, and the cores and bytes.
LAYOUTS = {
    "SLURM on v2": (
        ["0::/slurm/job_7/step_0/task_0"],
        [("/", "v2", V2)],
        {
            "v2/slurm/job_7/memory.max": "4000000",
            "v2/slurm/job_7/cpu.max": "250000 100000",
            "v2/slurm/job_7/step_0/task_0/memory.max": "max",
            "v2/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
            "v2/slurm/job_8/memory.max": "1",
        },
        (2.5, 4_000_000),
    ),
    "Docker on v1": (
        ["4:memory:/docker/abc", "3:cpuset:/other", "2:cpu,cpuacct:/docker/abc"],
        [("/docker/abc", "memory", f"{V1},memory"), ("/docker/abc", "cpu", f"{V1},cpu,cpuacct")],
        {"memory/memory.limit_in_bytes": "3000000", "cpu/cpu.cfs_quota_us": "25000", "cpu/cpu.cfs_period_us": "50000"},
        (0.5, 3_000_000),
    ),
    "a pod with a namespace": (["0::/"], [("/", "v2", V2)], {"v2/cpu.max": "100000 100000"}, (1, math.inf)),
    "no limits": (
        ["1:cpu:/"],
        [("/", "cpu", f"{V1},cpu")],
        {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        (math.inf, math.inf),
    ),
}


@pytest.fixture
def lay_out(monkeypatch):
    def write(name):
        groups, mounts, files, expected = LAYOUTS[name]
        lines = [f"30 20 0:25 {root} {Path(folder).absolute()} rw shared:4 {kind}" for root, folder, kind in mounts]
        own = {"proc/cgroup": "\n".join(groups), "proc/mountinfo": "\n".join(["1 1 8:1 / / rw - ext4  rw", *lines])}
        for path, text in (files | own).items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text + "\n")
        monkeypatch.setattr(quotas, "_PROCESS", Path("proc"))
        return expected

    return write


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_tightest_limit_of_the_group_and_those_above_it(lay_out, name):
    expected = lay_out(name)
    assert (quotas.cores(), quotas.memory_bytes()) == expected


def test_threads_and_buffers_go_by_the_quota(lay_out, monkeypatch):
    lay_out("SLURM on v2")
    monkeypatch.setattr(machine, "visible_cores", lambda: 64)
    with monkeypatch.context() as fresh:
        fresh.delitem(sys.modules, "tensorflow")
        assert libraries.default_threads() == 3
    with pytest.raises(pm.UsageError, match="memory quota"):
        pm.Job("CartPole-v1", {"agent": "dqn"}, buffer_size=10**6).run("job")

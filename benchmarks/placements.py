"""One digest under inline, process and ray, with lag 0 and 1, and across a stop that changes the placement.

Each job runs in one process with no cache of graphs, in a second with an empty one, and in a third with a warm one.

python -m benchmarks.placements [NAME...]
"""

import os
import subprocess
import sys
import tempfile

from parmod.runtime.placements.ray_cluster import connected
from tests.support.datasets import dataset_jobs
from tests.support.placements import JOBS


def check(name):
    with tempfile.TemporaryDirectory() as folder, connected(None, 6):
        found, lags = set(), (0, 1) if name in JOBS else (0,)  # a dataset has no workers to lag behind
        for lag in lags:
            job = (JOBS | dataset_jobs(folder))[name].with_settings(
                lag=lag, **({} if name == "images" else {"threads": 1})
            )
            digests = {
                job.run(f"{folder}/{lag}-{where}", placement=where).digest for where in ("inline", "process", "ray")
            }
            job.run(f"{folder}/{lag}-moved", steps=120, placement=("ray", "process")[lag])
            digests.add(job.run(f"{folder}/{lag}-moved", placement=("process", "inline")[lag]).digest)
            assert len(digests) == 1, (name, lag, digests)
            found |= digests
            print(f"{name}, lag {lag}: one digest, {digests.pop()[:12]}", flush=True)
        assert len(found) == len(lags), f"{name} acts alike on old and new weights, so it would not show stale ones"


def check_with_each_cache(name):
    """A process has one thread count, and compiles each graph once."""
    argv, said = [sys.executable, "-m", "benchmarks.placements", "--here", name], set()
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("off", folder, folder):
            done = subprocess.run(argv, check=True, stdout=subprocess.PIPE, env=os.environ | {"PARMOD_CACHE": cache})
            said.add(b"\n".join(line for line in done.stdout.splitlines() if b"one digest" in line).decode())
    assert len(said) == 1, said
    print(*said, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        check(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            names = sys.argv[1:] or [*JOBS, *dataset_jobs(scratch)]
        for name in names:
            check_with_each_cache(name)

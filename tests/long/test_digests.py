"""One digest under inline, process and ray, with lag 0 and 1, and across a stop that changes the placement."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from parmod.runtime.placements.ray_cluster import connected
from tests.support.datasets import DATASET_JOBS, dataset_jobs
from tests.support.forking import forked_python
from tests.support.placements import JOBS
from tests.support.streams import COMBINATIONS, job_with

pytestmark = pytest.mark.long


def digest_of(name, lag):
    job = (JOBS | dataset_jobs(Path.cwd())).get(name) or job_with(COMBINATIONS[name], workers=2, steps=240)
    job = job.with_settings(lag=lag)
    job = job if name.endswith("images") else job.with_settings(threads=1)
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    digests = {job.run(folder / where, placement=where).digest for where in ("inline", "process", "ray")}
    job.run(folder / "moved", steps=120, placement=("ray", "process")[lag])
    [digest] = digests | {job.run(folder / "moved", placement=("process", "inline")[lag]).digest}
    return digest


@pytest.mark.parametrize("name", [*JOBS, *DATASET_JOBS, *COMBINATIONS])
def test_one_digest_without_a_cache_of_graphs_and_with_an_empty_and_a_warm_one(name, tmp_path):
    """Each needs a new process, since a process compiles each graph once."""
    lags, found = (0,) if "dataset" in name else (0, 1), set()  # a dataset has no workers to lag behind
    for cache in ("off", tmp_path / "cache", tmp_path / "cache"):
        done = forked_python(__file__, name, *lags, env=os.environ | {"PARMOD_CACHE": str(cache)})
        assert done.returncode == 0, done.stderr
        found.add(done.stdout.splitlines()[-1])
    [digests] = found
    if name not in COMBINATIONS:  # whose masks leave them little choice
        assert len(set(digests.split())) == len(lags), "it acts alike on old and new weights, so it shows no stale ones"


if __name__ == "__main__":
    with connected(None, 6):
        print(*(digest_of(sys.argv[1], int(lag)) for lag in sys.argv[2:]))

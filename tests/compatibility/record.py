"""Writes the kept folders with whichever parmod is installed: python -m tests.compatibility.record FOLDER

It is for a new format. Never run it on a folder that is already kept.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import parmod as pm
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import archive, nest
from tests.compatibility.jobs import CHANGED, RESUMED_TO, SEARCH, UNCHANGED


def weights(folder, job):
    modules = Trained.open(folder, job=job).modules
    return np.concatenate([np.ravel(value) for module in modules.values() for value in floats(module)])


def floats(module):
    return [value for _, value in sorted(module.get_params()[1].items()) if value.dtype.kind == "f"]


def record_job(name, job):
    job.run(name)
    trained = Trained.open(name, job=job)
    space = trained.plan.spec.observation_space
    space.seed(0)
    obs = nest.map_nest(
        lambda leaf, values: leaf.from_env(values),
        trained.plan.spec.obs,
        nest.stack([space.sample() for _ in range(32)]),
    )
    expected = {"obs": obs, "acted": trained.agent.act(obs, pm.Context(greedy=True)), "scores": trained.evaluate(4)}
    shutil.copytree(name, "resumed")
    job.run("resumed", steps=RESUMED_TO)
    with Path(f"{name}.npz").open("wb") as file:
        archive.write(file, expected | {"resumed": weights("resumed", job)}, compress=True)
    shutil.rmtree("resumed")


def record_search():
    """It is interrupted once its first trial is over, so that a resume has trials left to start."""
    Path("search.toml").write_text(SEARCH)
    process = subprocess.Popen([sys.executable, "-m", "parmod", "tune", "search.toml", "--jobdir", "search"])
    while len(list(Path("search/trials").glob("*/checkpoint_*"))) < 3:
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 75


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for name, job in (UNCHANGED | CHANGED).items():
        record_job(name, job)
    UNCHANGED["dqn"].run("stored", store="store")
    shutil.rmtree("stored")
    record_search()
    for leftover in [*Path().rglob("job.log"), *Path().rglob(".lock")]:
        leftover.unlink()

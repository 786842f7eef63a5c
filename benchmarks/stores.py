"""Async DQN over Redis with separately started workers, one killed and replaced, and a 30 s outage of each server.

python -m benchmarks.stores [async] [outage]
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import parmod as pm
from parmod.runtime.trained.trained_job import Trained
from parmod.stores import DataStore
from tests.support.chaos import logged_steps
from tests.support.forking import exit_status, launch, start, wait_until
from tests.support.jobs import small_job
from tests.support.modules import Replaying
from tests.support.servers import Minio, Redis


def async_dqn(folder):
    server = Redis(folder)
    try:
        url, jobdir, log = server.url(), folder / "job", folder / "output.txt"
        job = pm.Job("CartPole-v1", {"agent": "dqn"}, mode="async", workers=2, local_workers=0, rollout_steps=32)
        trainer = start(job, "--jobdir", jobdir, "--store", url, log=log)
        workers = [launch(job, "worker", url, log=log) for _ in range(2)]
        for steps in (15_000, 45_000):
            wait_until(lambda steps=steps: logged_steps(jobdir) >= steps, 900, 0.1)
            pids = {"learner": trainer.pid, "a worker": workers[1].pid, "Redis": server.process.pid}
            print(
                f"at {steps} steps, MB:",
                {name: psutil.Process(pid).memory_info().rss >> 20 for name, pid in pids.items()},
            )
            if steps == 15_000:
                workers[0].kill()
                workers[0] = launch(job, "worker", url, log=log)
        print("exit statuses:", [exit_status(process, 900) for process in (trainer, *workers)])
    finally:
        server.stop()
    print("best checkpoint:", Trained.open(jobdir, best=True).evaluate(20))


def outage(folder):
    for kind in (Redis, Minio):
        (folder / kind.program).mkdir()
        server, steps = kind(folder / kind.program), {}

        def interrupt(line, server=server, steps=steps):
            time.sleep(0.1)
            if line["env_steps"] == 100:
                server.stop()
                threading.Timer(30, lambda: (steps.update(back=steps["now"]), server.start())).start()
            steps["now"] = line["env_steps"]

        try:
            url = server.url()
            job = small_job(agent=Replaying, callbacks=[interrupt], checkpoint_every=50, steps=3500, store=url)
            status = job.run(folder / f"{kind.program}-job").status
            uploaded = DataStore(url).about_files()["manifests"][0]["env_steps"]
        finally:
            server.stop()
        print(f"{kind.program}: down from 100 to {steps['back']} steps; {status}, with {uploaded} steps in the store")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["async", "outage"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"async": async_dqn, "outage": outage}[part](Path(scratch))

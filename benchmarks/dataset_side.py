"""One library's side of benchmarks/datasets.py. Each needs only its own venv.

python dataset_side.py parmod|d3rlpy FILE THREADS AGENT   prints the updates a second for each line of input
python dataset_side.py start FILE FOLDER                  prints the seconds to a job's first update, and peak memory
python dataset_side.py judge TABLE FOLDER                 prints the same for a function's verdict
"""

import sys
import tempfile
import time
from pathlib import Path

UPDATES = 400
COLUMNS = {"obs": "x*,weather", "action": "order", "reward": "profit", "episode": "shop", "order": "day"}
COLUMNS |= {"probability": "chance"}


def parmod_turns(file, threads, agent):
    """A whole job, with its logs and its batches for other modules."""
    import parmod as pm
    from parmod.runtime.loop.session import Session, StartOptions

    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": 10**9, "threads": threads, "holdout": 0, "eval_every": 0}
        session = Session(pm.Job(None, {"agent": agent}, dataset=file, jobdir=folder, **settings), StartOptions())
        session.open()
        while True:
            until = session.trainer.progress.env_steps + UPDATES
            while session.trainer.progress.env_steps < until:
                session.trainer.advance()
            yield


def d3rlpy_turns(file, threads, agent):
    """Both sides have two layers of 256, and minibatches of 256."""
    import d3rlpy
    import numpy as np
    import torch

    torch.set_num_threads(threads)
    columns = np.load(file)
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    arrays = [columns[name] if name == "actions" else columns[name].astype(np.float32) for name in names]
    dataset = d3rlpy.dataset.MDPDataset(*arrays)
    config = {"td3bc": d3rlpy.algos.TD3PlusBCConfig, "cql": d3rlpy.algos.DiscreteCQLConfig}[agent]
    algorithm = config(batch_size=256, observation_scaler=d3rlpy.preprocessing.StandardObservationScaler())
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False, "save_interval": 10**9}
    return algorithm.create().fitter(dataset, UPDATES * 10**6, UPDATES, **quiet)


def start(file, folder):
    import parmod as pm

    began, times = time.perf_counter(), []
    agent, settings = ("cql", {"columns": COLUMNS}) if file.endswith((".csv", ".parquet")) else ("td3bc", {})
    job = pm.Job(None, {"agent": agent}, dataset=file, callbacks=[lambda _: times.append(time.perf_counter())])
    job.run(folder, steps=200, holdout=0.01, log_every=20, threads=1, quiet=True, **settings)
    print(times[0] - began, peak_bytes())


def judge(file, _folder):
    import parmod as pm

    began = time.perf_counter()
    pm.evaluate(lambda row: int(row["x0"] > 100), dataset=file, columns=COLUMNS)
    print(time.perf_counter() - began, peak_bytes())


def peak_bytes():
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(peak.split()[1]) * 1024


def serve(library, file, threads, agent):
    replies, sys.stdout = sys.stdout, sys.stderr  # d3rlpy logs to standard output
    turns = {"parmod": parmod_turns, "d3rlpy": d3rlpy_turns}[library](file, int(threads), agent)
    for _ in sys.stdin:
        began = time.perf_counter()
        next(turns)
        print(UPDATES / (time.perf_counter() - began), file=replies, flush=True)


if __name__ == "__main__":
    once = {"start": start, "judge": judge}.get(sys.argv[1])
    once(*sys.argv[2:]) if once else serve(*sys.argv[1:])

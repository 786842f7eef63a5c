"""One library's side of benchmarks/datasets.py. Each needs only its own venv.

python dataset_side.py parmod|d3rlpy FILE THREADS    prints TD3+BC's updates a second for each line of input
python dataset_side.py start FILE FOLDER             prints the seconds to a job's first update, and its peak memory
"""

import sys
import tempfile
import time
from pathlib import Path

UPDATES = 400


def parmod_turns(file, threads):
    """A whole job, with its logs and its batches for other modules."""
    import parmod as pm
    from parmod.runtime.loop.session import Session, StartOptions

    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": 10**9, "threads": threads, "holdout": 0, "eval_every": 0}
        session = Session(pm.Job(None, {"agent": "td3bc"}, dataset=file, jobdir=folder, **settings), StartOptions())
        session.open()
        while True:
            until = session.trainer.progress.env_steps + UPDATES
            while session.trainer.progress.env_steps < until:
                session.trainer.advance()
            yield


def d3rlpy_turns(file, threads):
    """Its defaults are the paper's, as parmod's are."""
    import d3rlpy
    import numpy as np
    import torch

    torch.set_num_threads(threads)
    columns = np.load(file)
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    dataset = d3rlpy.dataset.MDPDataset(*(columns[name].astype(np.float32) for name in names))
    algorithm = d3rlpy.algos.TD3PlusBCConfig(observation_scaler=d3rlpy.preprocessing.StandardObservationScaler())
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False, "save_interval": 10**9}
    return algorithm.create().fitter(dataset, UPDATES * 10**6, UPDATES, **quiet)


def start(file, folder):
    import parmod as pm

    began, times = time.perf_counter(), []
    job = pm.Job(None, {"agent": "td3bc"}, dataset=file, callbacks=[lambda _: times.append(time.perf_counter())])
    job.run(folder, steps=200, holdout=0.01, log_every=20, threads=1, quiet=True)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(times[0] - began, int(peak.split()[1]) * 1024)


def serve(library, file, threads):
    replies, sys.stdout = sys.stdout, sys.stderr  # d3rlpy logs to standard output
    turns = {"parmod": parmod_turns, "d3rlpy": d3rlpy_turns}[library](file, int(threads))
    for _ in sys.stdin:
        began = time.perf_counter()
        next(turns)
        print(UPDATES / (time.perf_counter() - began), file=replies, flush=True)


if __name__ == "__main__":
    start(*sys.argv[2:]) if sys.argv[1] == "start" else serve(*sys.argv[1:])

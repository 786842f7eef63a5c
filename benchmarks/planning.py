"""MuZero's checkpoints from learning.py, acting with and without search; and async self-play on Ray.

python benchmarks/planning.py search [DIR] | async
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import parmod as pm
from parmod.runtime.trained.trained_job import Trained


def search(folder="runs/learning"):
    for jobdir in sorted(Path(folder).glob("muzero-*")):
        trained = Trained.open(jobdir, best=True)
        planned, scores = trained.resolved.modules["agent"], []
        for searches in (True, False):
            config = dataclasses.replace(planned.config, eval_search=searches)
            trained.resolved.modules["agent"] = dataclasses.replace(planned, config=config)
            scores.append(trained.evaluate(20)["mean_return"])
        lines = [json.loads(line) for line in (jobdir / "metrics.jsonl").read_text().splitlines()]
        first = next((line["env_steps"] for line in lines if line.get("eval_return", 0) >= 450), None)
        minutes = lines[-1]["wall_s"] / 60
        print(f"{jobdir.name}: {scores[0]:.0f} with search, {scores[1]:.0f} without; 450 at {first}; {minutes:.1f} min")


def self_play():
    job = pm.Job("CartPole-v1", {"agent": "muzero"}, callbacks=[lambda line: line.get("eval_return", 0) >= 475])
    with tempfile.TemporaryDirectory() as folder:
        job.run(folder, mode="async", placement="ray", helpers=1, threads=1)
        print(Trained.open(folder, best=True).evaluate(20))


if __name__ == "__main__":
    {"search": search, "async": self_play}[sys.argv[1]](*sys.argv[2:])

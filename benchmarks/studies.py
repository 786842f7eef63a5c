"""Six short PPO runs as one study, against six commands one after the other. The two take turns.

python benchmarks/studies.py [TURNS]
"""

import statistics
import subprocess
import sys
import tempfile
import time

from parmod.runtime.checkpoints.folder import JobFolder

TRAIN = [sys.executable, "-m", "parmod", "train", "ppo", "CartPole-v1", "--steps", "20k", "--quiet"]
SEEDS, RATES = ("0", "1", "2"), ("0.001", "0.002")
RUNS = {f"lr={lr},seed={seed}": ["--seed", seed, "--set", f"lr={lr}"] for seed in SEEDS for lr in RATES}


def seconds(*commands):
    began = time.perf_counter()
    for flags in commands:
        subprocess.run([*TRAIN, *flags], check=True, capture_output=True)
    return time.perf_counter() - began


def turn():
    with tempfile.TemporaryDirectory() as folder:
        study = ["--seeds", ",".join(SEEDS), "--vary", f"lr={','.join(RATES)}", "--jobdir", f"{folder}/study"]
        together = seconds(study)
        apart = seconds(*([*flags, "--jobdir", f"{folder}/apart/{name}"] for name, flags in RUNS.items()))
        for name in RUNS:
            digests = {JobFolder(f"{folder}/{way}/{name}").summary().digest for way in ("study", "apart")}
            assert len(digests) == 1, name
    print(f"study {together:.1f} s, six commands {apart:.1f} s, ratio {together / apart:.2f}", flush=True)
    return together / apart


if __name__ == "__main__":
    ratios = [turn() for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
    print(f"Median ratio {statistics.median(ratios):.2f}, and every run has its digest both ways.")

"""Clones a policy that needs a memory, and a team, from recorded episodes, over three seeds.

python -m benchmarks.cloning [--out FOLDER]

Finished jobs and datasets in the folder are used again.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from benchmarks.learning import parmod

POLE, SPREAD = "parmod/CartPoleNoVelocity", "mpe2.simple_spread_v3:parallel_env"
TEACHERS = {POLE: "--set memory=gru", SPREAD: ""}
RECORDINGS = {POLE: "--episodes 100 --noise 0.1", SPREAD: "--episodes 2000"}
EPISODES, UPDATES = 100, {POLE: 10_000, SPREAD: 40_000}
WITH_MEMORY, WITHOUT_MEMORY, TEAM_SHARE = 450, 100, 0.8


def mean_return(job: Path, *flags: str) -> float:
    scores = parmod("eval", job, "--episodes", EPISODES, "--json", "--set", "seed=1000", *flags)
    return json.loads(scores)["mean_return"]


def record(env: str, out: Path) -> Path:
    """Returns the teacher's folder, which has the dataset `data-v0` beside it."""
    teacher = out / "teacher"
    if not (out / "data-v0").exists():
        parmod(
            "train", "ppo", env, *TEACHERS[env].split(), "--seed", 100, "--threads", 1, "--jobdir", teacher, "--quiet"
        )
        parmod("collect", teacher, "--out", out / "data-v0", *RECORDINGS[env].split())
    return teacher


def clone(env: str, memory: str, seed: int, out: Path) -> float:
    folder = out / f"{memory}-seed{seed}"
    flags = ["--steps", UPDATES[env], "--set", f"memory={memory}", "--seed", seed, "--threads", 1, "--jobdir", folder]
    parmod("train", "bc", env, "--dataset", out / "data-v0", *flags, "--quiet")
    return mean_return(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/cloning"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    folders = {POLE: arguments.out / "pole", SPREAD: arguments.out / "spread"}
    with ThreadPoolExecutor(2) as pool:
        pole_teacher, team_teacher = pool.map(record, folders, folders.values())
        runs = {
            (env, memory): [pool.submit(clone, env, memory, seed, folders[env]) for seed in arguments.seeds]
            for env, memory in ((POLE, "gru"), (POLE, "none"), (SPREAD, "none"))
        }
    scores = {case: [run.result() for run in of_seeds] for case, of_seeds in runs.items()}
    for (env, memory), returns in scores.items():
        print(f"{env}, memory={memory}: {', '.join(f'{value:.2f}' for value in returns)}")
    teacher, random = mean_return(team_teacher), mean_return(team_teacher, "--set", "policies.*=random")
    shares = [(value - random) / (teacher - random) for value in scores[SPREAD, "none"]]
    print(f"Teachers: {mean_return(pole_teacher):.1f} and {teacher:.2f}. Random play on simple_spread: {random:.2f}.")
    print(f"The team closes {', '.join(f'{share:.0%}' for share in shares)} of the distance.")
    has_needed_memory = fmean(scores[POLE, "gru"]) >= WITH_MEMORY and fmean(scores[POLE, "none"]) < WITHOUT_MEMORY
    return not (has_needed_memory and fmean(shares) >= TEAM_SHARE)


if __name__ == "__main__":
    sys.exit(main())

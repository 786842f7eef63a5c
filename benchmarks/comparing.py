"""The CPU time of `parmod compare` as the groups grow. Each group is three seeds, copied from one short job.

python benchmarks/comparing.py [GROUPS...]
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PARMOD = [sys.executable, "-m", "parmod"]
SEEDS = 3


def fill(study, template, groups):
    record = json.loads((template / "job.json").read_text())
    for group in range(groups):
        for seed in range(SEEDS):
            run = shutil.copytree(
                template, study / f"lr={group},seed={seed}", ignore=shutil.ignore_patterns("*.npz", "tensorboard")
            )
            record["settings"]["job"]["seed"] = seed
            record["settings"]["modules"]["agent"]["config"]["lr"] = 1e-4 * (group + 1)
            (run / "job.json").write_text(json.dumps(record))
            (run / "metrics.jsonl").write_text(json.dumps({"env_steps": 64, "eval_return": group % 7 + seed}) + "\n")


def cpu_seconds(study, groups):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*PARMOD, "compare", study, "--json"], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert [group["runs"] for group in json.loads(done.stdout)["groups"]] == [SEEDS] * groups
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        train = ["train", "ppo", "CartPole-v1", "--steps", "64", "--eval-every", "0", "--jobdir", job]
        subprocess.run([*PARMOD, *train], check=True, capture_output=True)
        for count in map(int, sys.argv[1:] or (100, 1000, 2000)):
            fill(Path(folder, str(count)), job, count)
            seconds = cpu_seconds(Path(folder, str(count)), count)
            print(f"{count:,} groups: {seconds:.1f} s of CPU, {1000 * seconds / count:.1f} ms a group", flush=True)

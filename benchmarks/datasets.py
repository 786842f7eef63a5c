"""TD3+BC's and CQL's speed beside d3rlpy's, and the time and memory that large datasets take. Needs an idle machine.

python -m benchmarks.datasets speed PYTHON_WITH_D3RLPY [td3bc|cql]
python -m benchmarks.datasets size
python -m benchmarks.datasets tables
"""

import operator
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
from gymnasium import spaces

from tests.support.datasets import write_flat, write_minari

SIDE = Path(__file__).with_name("dataset_side.py").absolute()
TURNS, THREADS, LEAST_RATIO = 15, (1, 2), {"td3bc": 1.5, "cql": 2.0}
EPISODE, MOST_GROWTH, MOST_TIMES = 1_000, 1.5, 12


def hopper_sized(steps):
    rng = np.random.default_rng(0)
    return {
        "observations": rng.standard_normal((steps, 11), np.float32),
        "actions": 2 * rng.random((steps, 3), np.float32) - 1,
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % EPISODE == EPISODE - 1,
    }


def speed(peer, folder, agent="td3bc"):
    choices = {"actions": np.random.default_rng(0).integers(11, size=10**6)} if agent == "cql" else {}
    file, pythons = (
        write_flat(folder / "a.npz", hopper_sized(10**6) | choices),
        {"parmod": sys.executable, "d3rlpy": peer},
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    sides = {
        (name, n): subprocess.Popen([python, SIDE, name, file, str(n), agent], cwd=folder, **pipes)
        for name, python in pythons.items()
        for n in THREADS
    }
    rates = {key: [] for key in sides}
    for turn in range(-2, TURNS):  # the first two warm up
        for key, side in sides.items():
            print(file=side.stdin, flush=True)
            rates[key] += [float(side.stdout.readline())][: turn >= 0]
    for side in sides.values():
        side.communicate()
    for (name, n), own in rates.items():
        print(f"{name}, {n} threads: {statistics.median(own):,.0f} updates/s ({min(own):,.0f} to {max(own):,.0f})")
    best = [max((rates[name, n] for n in THREADS), key=statistics.median) for name in pythons]
    ratios = list(map(operator.truediv, *best))
    print(f"{statistics.median(ratios):.2f}x d3rlpy ({min(ratios):.2f} to {max(ratios):.2f})")
    return statistics.median(ratios) >= LEAST_RATIO[agent]


def write(kind, steps, folder):
    """Returns its path, and the bytes of its arrays."""
    columns = hopper_sized(steps)
    if kind == "hdf5":
        columns["next_observations"] = np.roll(columns["observations"], -1, 0)
    size = sum(own.nbytes for own in columns.values())
    if kind != "minari":
        return write_flat(folder / f"a.{kind}", columns), size
    names = {"actions": "actions", "rewards": "rewards", "terminations": "terminals", "truncations": "timeouts"}
    episodes = (
        {"observations": columns["observations"].take(range(at, at + EPISODE + 1), 0, mode="wrap")}
        | {name: columns[own][at : at + EPISODE] for name, own in names.items()}
        for at in range(0, steps, EPISODE)
    )
    return write_minari("a-v0", episodes, spaces.Box(-np.inf, np.inf, (11,)), spaces.Box(-1, 1, (3,)), folder), size


def started(kind, steps):
    with tempfile.TemporaryDirectory() as folder:
        path, size = write(kind, steps, Path(folder))
        runs = []
        for _ in range(3):
            shutil.rmtree(job := Path(folder, "job"), ignore_errors=True)
            said = subprocess.run([sys.executable, SIDE, "start", path, job], capture_output=True, check=True).stdout
            runs.append(list(map(float, said.split())))
        saved = sum(file.stat().st_size for file in max(job.glob("checkpoints/*")).iterdir())
        return *np.median(runs, 0), size, saved + sum(file.stat().st_size for file in job.glob("segments/*"))


def size():
    growths = []
    for kind in ("hdf5", "npz", "minari"):
        seconds, least, _, _ = started(kind, 10 * EPISODE)
        print(f"{kind}, 10k steps: {seconds:.1f} s to the first update, peak {least / 1e6:,.0f} MB", flush=True)
        for steps in (10**6, 10**7):
            seconds, peak, data, saved = started(kind, steps)
            growths.append((peak - least) / data)
            print(
                f"{kind}, {steps:,} steps, {data / 1e6:,.0f} MB: {seconds:.1f} s, {(peak - least) / 1e6:,.0f} MB more "
                f"({growths[-1]:.2f}x the data), a checkpoint of {saved / 1e6:.1f} MB",
                flush=True,
            )
    return max(growths) <= MOST_GROWTH


def shop_days(rows):
    """Shuffled episodes of 50 steps, with five columns of numbers and one of text."""
    rng, step = np.random.default_rng(0), np.random.default_rng(1).permutation(rows)
    table = {"shop": step // 50, "day": step % 50} | {
        f"x{index}": rng.normal(100, 30, rows).round(2) for index in range(5)
    }
    table |= {
        "weather": pd.Categorical.from_codes(step % 3, ["sun", "rain", "snow"]),
        "order": rng.integers(5, size=rows),
    }
    return pd.DataFrame(table | {"profit": rng.normal(0, 500, rows).round(2), "chance": 0.2})


def tables():
    """A job's start, and the verdict of a function, each in a new process."""
    is_met = True
    for suffix, parts in (("csv", ("start", "judge")), ("parquet", ("start",))):
        measured = {part: [] for part in parts}
        for rows in (10**6, 10**7):
            with tempfile.TemporaryDirectory() as folder:
                write_table = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
                write_table(pyarrow.Table.from_pandas(shop_days(rows)), path := f"{folder}/log.{suffix}")
                for part in parts:
                    command = [sys.executable, SIDE, part, path, Path(folder, "job")]
                    seconds, peak = map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())
                    measured[part].append((seconds, peak))
                    size = Path(path).stat().st_size
                    print(
                        f"{suffix}, {rows:,} rows, {size / 1e6:,.0f} MB: {part} {seconds:.1f} s, {peak / 1e6:,.0f} MB",
                        flush=True,
                    )
        is_met &= all((np.divide(large, small) <= MOST_TIMES).all() for small, large in measured.values())
    return is_met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "speed":
            is_met = speed(Path(sys.argv[2]).absolute(), Path(scratch), *sys.argv[3:])
        else:
            is_met = {"size": size, "tables": tables}[sys.argv[1]]()
    sys.exit(not is_met)

"""parmod against its peers, in turns. Needs an idle machine; `make bench` sets it up.

python -m benchmarks.speed --peers PYTHON [PART...]

The parts are throughput, memory, compiled, seeds, breakout, batched, images, bfloat16, profile, cartpole, pendulum,
cheetah, startup and growth.
"""

import argparse
import operator
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks import solving
from benchmarks.sides import LIBRARIES, command, seconds_to_run

CEILINGS = {"sac": ["rltools"]}
THREADS, REPEATS = (1, 2), 3
TURNS, SECONDS = 21, 0.6  # many short turns, because the machine's speed drifts within seconds
WARM_UP = {"ppo": 4096, "dqn": 1024, "dqn-short": 1024, "sac": 60}
RECURRENT = ("ppo-lstm", "ppo-lstm-long")
COMPILED = ("ppo-tensor", "ppo-tensor-wide")
WARM_UP |= dict.fromkeys(RECURRENT, 2048) | dict.fromkeys(COMPILED, 16_384)
IMAGES = ("ppo-pong", "dqn-pong")
WARM_UP |= {"ppo-pong": 1024, "dqn-pong": 400}
RIVALS = dict.fromkeys(RECURRENT, ("sb3_contrib",)) | dict.fromkeys(COMPILED, ("rejax",))
RIVALS |= dict.fromkeys(IMAGES, ("stable_baselines3",))


def throughput(peers, workloads=("ppo", "dqn", "dqn-short", "sac")):
    for workload in workloads:
        rivals = RIVALS.get(workload, LIBRARIES[1:])
        libraries = ["parmod", *rivals, *CEILINGS.get(workload, ())]
        rates = rates_in_turns(peers, workload, libraries)
        best = {}
        for name in libraries:
            threads = max(THREADS, key=lambda n, name=name: statistics.median(rates[name, n]))
            timed = best[name] = rates[name, threads]
            print(
                f"{workload} {name}: {statistics.median(timed):,.0f} steps/s ({min(timed):,.0f} to {max(timed):,.0f})",
                f"on {threads} threads",
            )
        # Turn by turn, so that both sides of each ratio saw the same machine.
        ratios = {name: statistics.median(map(operator.truediv, best["parmod"], best[name])) for name in libraries}
        ceilings = [f"{ratios[name]:.2f}x {name}" for name in CEILINGS.get(workload, ())]
        ratio = min(ratios[name] for name in rivals)
        print(f"{workload}: {ratio:.2f}x the faster peer", *ceilings, sep=", ", flush=True)


def rates_in_turns(peers, workload, libraries):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    sides = {
        (name, n): subprocess.Popen(command(peers, "serve", name, n), **pipes) for name in libraries for n in THREADS
    }

    def ask(side, steps):
        print(workload, max(int(steps), 1), file=sides[side].stdin, flush=True)

    def answer(side):
        return next(float(line.split()[1]) for line in sides[side].stdout if line.startswith("rate"))

    for _ in range(2):  # the first compiles, and the second gives a rough rate
        for side in sides:
            ask(side, WARM_UP[workload])
        rates = {side: [answer(side)] for side in sides}
    for _ in range(TURNS + 1):
        for side in sides:
            ask(side, rates[side][-1] * SECONDS)
            rates[side].append(answer(side))
    for process in sides.values():
        process.communicate()
    return {side: own[2:] for side, own in rates.items()}


FIRST_STEP = """
import os, sys, parmod as pm
job = pm.Job("CartPole-v1", {"agent": "ppo"}, callbacks=[lambda line: os._exit(0)])
job.run(sys.argv[1], log_every=1, quiet=True)
"""


def startup(_peers):
    python, parmod = [sys.executable, "-c"], [sys.executable, "-m", "parmod"]
    with tempfile.TemporaryDirectory() as folder:
        times = {}
        for turn in range(REPEATS):
            for name, argv in {
                "import tensorflow": [*python, "import tensorflow, os; os._exit(0)"],
                "first update done, empty cache": [*python, FIRST_STEP, f"{folder}/{turn}"],
                "first update done, warm cache": [*python, FIRST_STEP, f"{folder}/{turn}-again"],
                "import numpy, gymnasium": [*python, "import numpy, gymnasium"],
                "--help": [*parmod, "--help"],
                "inspect": [*parmod, "inspect", f"{folder}/{turn}"],
            }.items():
                times.setdefault(name, []).append(seconds_to_run(argv, PARMOD_CACHE=f"{folder}/cache-{turn}"))
    base = 1.0
    for name, values in times.items():
        seconds = statistics.median(values)
        base = seconds if name.startswith("import") else base
        print(f"{name}: {seconds:.2f} s, {seconds / base:.2f}x")


def main():
    parts = {"throughput": throughput, "startup": startup, "cheetah": solving.cheetah}
    parts |= {"memory": partial(throughput, workloads=RECURRENT)}
    parts |= {"compiled": partial(throughput, workloads=COMPILED), "images": partial(throughput, workloads=IMAGES)}
    parts |= {"seeds": solving.seeds, "breakout": solving.breakout}
    parts |= {"cartpole": partial(solving.in_turns, task=solving.CARTPOLE)}
    parts |= {"pendulum": partial(solving.in_turns, task=solving.PENDULUM)}
    parts |= {
        verb: lambda peers, verb=verb: subprocess.run(command(peers, verb, "parmod", 2), check=True)
        for verb in ("batched", "bfloat16", "profile", "growth")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has the peers installed")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    groups = {"solving": ["cartpole", "pendulum"]}
    for part in [own for name in arguments.parts for own in groups.get(name, [name])]:
        parts[part](arguments.peers)


if __name__ == "__main__":
    main()

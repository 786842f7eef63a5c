"""parmod against Stable-Baselines3 and SBX, in turns. Needs an idle machine; `make bench` sets it up.

python -m benchmarks.speed --peers PYTHON [throughput] [profile] [solving] [startup] [growth]
"""

import argparse
import itertools
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
LIBRARIES = ("parmod", "stable_baselines3", "sbx")
CEILINGS = {"ppo": ["rejax"], "sac": ["rltools"]}
THREADS, REPEATS, SEEDS = (1, 2), 3, range(5)
TURNS, SECONDS = 11, 1.5  # many short turns, because the machine's speed drifts within seconds
WARM_UP = {"ppo": 4096, "dqn": 1024, "dqn-short": 1024, "sac": 60}
# env: (bar, env steps between evaluations of 10 episodes, parmod's agent, the peers' agents, likeliest first)
TASKS = {"CartPole-v1": (475, 2048, "ppo", ("PPO", "DQN")), "Pendulum-v1": (-200, 512, "sac", ("PPO", "SAC"))}


def command(peers, verb, library, threads, *rest):
    theirs = "peer_side.py" if library in LIBRARIES else "ceiling_side.py"
    program = [sys.executable, HERE / "our_side.py"] if library == "parmod" else [peers, HERE / theirs]
    return list(map(str, [*program, verb, library, threads, *rest]))


def throughput(peers, workloads=tuple(WARM_UP)):
    for workload in workloads:
        libraries = [*LIBRARIES, *CEILINGS.get(workload, ())]
        rates = rates_in_turns(peers, workload, libraries)
        best = {}
        for name in libraries:
            threads = max(THREADS, key=lambda n, name=name: statistics.median(rates[name, n]))
            timed = rates[name, threads]
            best[name] = statistics.median(timed)
            print(
                f"{workload} {name}: {best[name]:,.0f} steps/s ({min(timed):,.0f} to {max(timed):,.0f})",
                f"on {threads} threads",
            )
        ceilings = [f"{best['parmod'] / best[name]:.2f}x {name}" for name in CEILINGS.get(workload, ())]
        ratio = best["parmod"] / max(best[name] for name in LIBRARIES[1:])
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


def seconds_to_run(argv, limit=None):
    began = time.perf_counter()
    try:
        done = subprocess.run(argv, capture_output=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        return math.inf
    if b"Traceback" in done.stderr:
        raise RuntimeError(done.stderr.decode())
    return math.inf if done.returncode else time.perf_counter() - began


def seconds_to_solve(peers, env, side, seed, limit=120):
    (library, agent), (bar, every, *_) = side, TASKS[env]
    threads = 2 if library == "sbx" else 1
    return seconds_to_run(command(peers, "solve", library, threads, agent, env, seed, bar, every), limit)


def report(env, side, times):
    print(env, *side, ", ".join(f"{t:.1f} s" if t < math.inf else "cut off" for t in times), flush=True)
    return statistics.median(times)


def best_peer(peers, env, agents):
    """A seed is cut off at the best median so far, and after three of those its own median cannot be lower."""
    medians = {}
    for side in [(library, agent) for agent in agents for library in LIBRARIES[1:]]:
        times = []
        for seed in SEEDS:
            if times.count(math.inf) <= len(SEEDS) // 2:
                times.append(seconds_to_solve(peers, env, side, seed, min([120, *medians.values()])))
        medians[side] = report(env, side, times)
    return min(medians, key=medians.get)


def solving(peers):
    for env, (*_, our_agent, their_agents) in TASKS.items():
        sides = ("parmod", our_agent), best_peer(peers, env, their_agents)
        print(f"{env} in turns, each seed the median of {REPEATS} runs:")
        runs = {side: [[] for _ in SEEDS] for side in sides}
        for _, seed, side in itertools.product(range(REPEATS), SEEDS, sides):
            runs[side][seed].append(seconds_to_solve(peers, env, side, seed))
        ours, theirs = (report(env, side, list(map(statistics.median, runs[side]))) for side in sides)
        print(f"{env}: parmod {ours:.1f} s, the best peer {theirs:.1f} s: {theirs / ours:.2f}x sooner", flush=True)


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
                "first update done": [*python, FIRST_STEP, f"{folder}/{turn}"],
                "import numpy, gymnasium": [*python, "import numpy, gymnasium"],
                "--help": [*parmod, "--help"],
                "inspect": [*parmod, "inspect", f"{folder}/{turn}"],
            }.items():
                times.setdefault(name, []).append(seconds_to_run(argv))
    base = 1.0
    for name, values in times.items():
        seconds = statistics.median(values)
        base = seconds if name.startswith("import") else base
        print(f"{name}: {seconds:.2f} s, {seconds / base:.2f}x")


def main():
    parts = {"throughput": throughput, "solving": solving, "startup": startup}
    parts |= {
        verb: lambda peers, verb=verb: subprocess.run(command(peers, verb, "parmod", 2), check=True)
        for verb in ("profile", "growth")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has the peers installed")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.peers)


if __name__ == "__main__":
    main()

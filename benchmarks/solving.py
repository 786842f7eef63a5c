"""The parts of speed.py that time a whole process, from its start until it has solved a task and left."""

import itertools
import math
import statistics
import tempfile
from typing import NamedTuple

from benchmarks.sides import LIBRARIES, command, seconds_to_run
from parmod.runtime.checkpoints.folder import JobFolder

LONGEST = 120


class Task(NamedTuple):
    env: str
    bar: float
    every: int  # env steps between evaluations of 10 episodes
    agent: str
    peers: list[tuple[str, str]]  # library and agent, the likeliest first
    seeds: int = 5
    repeats: int = 1


def in_both(*agents):
    return [(library, agent) for agent in agents for library in LIBRARIES[1:]]


CARTPOLE = Task("CartPole-v1", 475, 2048, "ppo", in_both("PPO", "DQN"), repeats=3)
PENDULUM = Task("Pendulum-v1", -200, 512, "sac", in_both("PPO", "SAC"))
CHEETAH_PEERS = [("sbx", agent) for agent in ("CrossQ-256", "SAC", "TQC", "CrossQ")]
CHEETAH = Task("HalfCheetah-v5", 5000, 4096, "lean_crossq", CHEETAH_PEERS, seeds=3)
CHEETAH_PATIENCE = 2  # times parmod's median
BREAKOUT = Task("gymnax/Breakout-MinAtar", 20, 51_200, "ppo", [("rejax", "ppo")], seeds=3)
STUDY_SEEDS, STUDY_STEPS = 16, 512_000


def seconds_to_solve(peers, task, side, seed, limit=LONGEST, cache=None):
    """parmod starts with an empty cache unless it is given one."""
    library, agent = side
    argv = command(
        peers, "solve", library, 2 if library in ("sbx", "rejax") else 1, agent, task.env, seed, task.bar, task.every
    )
    with tempfile.TemporaryDirectory() as empty:
        return seconds_to_run(argv, limit, PARMOD_CACHE=cache or empty, PYTHONUNBUFFERED="1")


def report(task, label, times):
    print(task.env, label, ", ".join(f"{t:.1f} s" if t < math.inf else "cut off" for t in times), flush=True)
    return statistics.median(times)


def peers_medians(peers, task, longest):
    """A seed is cut off at the best median so far. Once most have been, the peer's own median cannot be lower."""
    medians = {}
    for side in task.peers:
        times = []
        for seed in range(task.seeds):
            if times.count(math.inf) <= task.seeds // 2:
                times.append(seconds_to_solve(peers, task, side, seed, min([longest, *medians.values()])))
        medians[side] = report(task, " ".join(side), times)
    return medians


def in_turns(peers, task):
    medians = peers_medians(peers, task, LONGEST)
    best, ours = min(medians, key=medians.get), ("parmod", task.agent)
    with tempfile.TemporaryDirectory() as warm:
        seconds_to_solve(peers, task, ours, task.seeds, cache=warm)
        sides = {" ".join(best): (best, None), "parmod, empty cache": (ours, None), "parmod, warm cache": (ours, warm)}
        print(f"{task.env} in turns, each seed the median of {task.repeats}:")
        runs = {label: [[] for _ in range(task.seeds)] for label in sides}
        for _, seed, label in itertools.product(range(task.repeats), range(task.seeds), sides):
            side, cache = sides[label]
            runs[label][seed].append(seconds_to_solve(peers, task, side, seed, cache=cache))
    theirs, cold, warm = (report(task, label, list(map(statistics.median, own))) for label, own in runs.items())
    print(
        f"{task.env}: the best peer {theirs:.1f} s; parmod {cold:.1f} s with an empty cache, {theirs / cold:.2f}x",
        f"sooner, and {warm:.1f} s with a warm one, {theirs / warm:.2f}x",
        flush=True,
    )


def cheetah(peers):
    """The peers take many minutes, so they are cut off at a multiple of parmod's time."""
    times = [seconds_to_solve(peers, CHEETAH, ("parmod", CHEETAH.agent), seed, 600) for seed in range(CHEETAH.seeds)]
    ours = report(CHEETAH, f"parmod {CHEETAH.agent}", times)
    theirs = min(peers_medians(peers, CHEETAH, CHEETAH_PATIENCE * min(ours, 600)).values())
    ratio = f"{theirs / ours:.2f}x" if theirs < math.inf else f"over {CHEETAH_PATIENCE}x"
    print(f"{CHEETAH.env}: parmod {ours:.1f} s, {ratio} sooner than the best peer", flush=True)
    peers_medians(peers, CHEETAH._replace(peers=[("sbx", "CrossQ-lean")]), LONGEST)


def breakout(peers):
    for side in [("parmod", BREAKOUT.agent), *BREAKOUT.peers]:
        times = [seconds_to_solve(peers, BREAKOUT, side, seed, 300) for seed in range(BREAKOUT.seeds)]
        report(BREAKOUT, " ".join(side), times)


def seeds(peers):
    """A study against Rejax's vmap, both on two cores and without a cache."""
    with tempfile.TemporaryDirectory() as folder:

        def seconds(library, count, *jobdir):
            argv = command(peers, "seeds", library, 2, count, STUDY_STEPS, *jobdir)
            return seconds_to_run(argv, PARMOD_CACHE=f"{folder}/cache-{count}")

        ours, theirs = seconds("parmod", STUDY_SEEDS, f"{folder}/study"), seconds("rejax", STUDY_SEEDS)
        seconds("parmod", 1, f"{folder}/alone")
        assert JobFolder(f"{folder}/alone").summary().digest == JobFolder(f"{folder}/study/seed=0").summary().digest
    print(f"{STUDY_SEEDS} seeds: parmod {ours:.1f} s, Rejax {theirs:.1f} s, {theirs / ours:.2f}x sooner")

"""Trains agents with their defaults on tasks that have no preset, and rewrites the tables of docs/defaults.md.

A run that the scores file holds is not made again, so the command resumes. To measure changed code, name a new file.
"""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box, Discrete

from benchmarks.untuned import held_out_tasks, peer, scores, tuning_tasks
from benchmarks.untuned.task import Task, floor_and_expert, mean_return

TASKS = {task.__name__: task for task in (*tuning_tasks.TASKS, *held_out_tasks.TASKS)}
STEPS = {"ppo": 200_000, "pqn": 200_000, "dqn": 50_000} | dict.fromkeys(("sac", "td3", "tqc", "crossq"), 20_000)
ACTIONS = {"ppo": (Box, Discrete), "pqn": Discrete, "dqn": Discrete}  # the others are scored on Boxes


def train(task: type[Task], agent: str, steps: int, seed: int) -> Callable[[Any], Any]:
    import parmod as pm

    with tempfile.TemporaryDirectory() as folder:
        job = pm.Job(task, {"agent": agent}, steps=steps, seed=seed, threads=1, eval_every=0, tensorboard=False)
        job.run(folder, quiet=True)
        return pm.load(folder, job=job).predict


TRAINERS: dict[str, Callable[..., Any]] = {
    "parmod": train,
    "sb3": functools.partial(peer.train, normalized=False),
    "sb3-vecnormalize": functools.partial(peer.train, normalized=True),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.untuned", description=__doc__)
    parser.add_argument("--agents", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="tune on 10 and up")
    parser.add_argument("--library", choices=TRAINERS, default="parmod")
    parser.add_argument("--scores", type=Path, default=scores.PUBLISHED, help="a CSV file to add to")
    return parser.parse_args()


def main() -> int:
    given = parse()
    for name in given.tasks:
        task, bounds = TASKS[name], None
        agents = [agent for agent in given.agents if isinstance(task().action_space, ACTIONS.get(agent, Box))]
        runs = [scores.Run(given.library, agent, name, seed) for agent in agents for seed in given.seeds]
        for run in runs:
            if run in scores.read(given.scores) or (run.agent == "pqn" and run.library != "parmod"):
                continue
            floor, expert = bounds = bounds or floor_and_expert(task())
            policy = TRAINERS[run.library](task, run.agent, STEPS[run.agent], run.seed)
            score = (mean_return(task(), policy) - floor) / (expert - floor)
            scores.add(given.scores, run, score)
            print(*run, f"{score:.2f}", flush=True)
    if given.scores == scores.PUBLISHED:
        scores.rewrite_page(list(STEPS))
    missed = scores.shortfalls(scores.read(given.scores))
    for line in missed:
        print(line, file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())

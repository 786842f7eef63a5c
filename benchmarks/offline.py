"""Records expert and mixed data on Pendulum and Hopper, and trains the offline agents on it, over three seeds.

python -m benchmarks.offline [PATTERN...] [--out FOLDER]

A pattern is such as 'hopper-mixed-*'. Finished jobs and datasets in the folder are used again.
"""

import argparse
import fnmatch
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import gymnasium as gym
import minari

from benchmarks.learning import parmod

EPISODES, EXPERT_SHARE = 50, 0.9


class Data(NamedTuple):
    env: str
    teacher: str  # the agent and the flags of the job that it comes from
    collect: str
    agents: tuple[str, ...]
    updates: int


MIXED = ("bc", "td3bc", "iql")
DATA = {
    "pendulum-expert": Data("Pendulum-v1", "sac", "--episodes 100 --noise 0.1", ("bc",), 20_000),
    "pendulum-mixed": Data("Pendulum-v1", "sac --steps 40k --set updates_per_step=0.025", "--replay", MIXED, 20_000),
    "hopper-expert": Data("Hopper-v5", "ppo", "--episodes 100 --noise 0.03", ("bc",), 50_000),
    "hopper-mixed": Data("Hopper-v5", "sac --steps 50k", "--replay", MIXED, 25_000),
}


def mean_return(job: Path) -> float:
    return json.loads(parmod("eval", job, "--episodes", EPISODES, "--json", "--set", "seed=1000"))["mean_return"]


def random_return(name: str) -> float:
    env, total = gym.make(name), 0.0
    env.action_space.seed(0)
    for seed in range(EPISODES):
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, is_over = total + reward, terminated or truncated
    return total / EPISODES


def record(name: str, out: Path) -> None:
    data, teacher = DATA[name], out / f"{name}-teacher"
    if not (out / name).exists():
        agent, *flags = data.teacher.split()
        parmod("train", agent, data.env, *flags, "--seed", 100, "--threads", 1, "--jobdir", teacher, "--quiet")
        parmod("collect", teacher, "--out", out / name, *data.collect.split())


def score(name: str, agent: str, seed: int, out: Path) -> float:
    data, folder = DATA[name], out / f"{name}-{agent}-seed{seed}"
    flags = ["--dataset", out / name, "--steps", data.updates, "--seed", seed, "--threads", 1, "--jobdir", folder]
    parmod("train", agent, data.env, *flags, "--quiet")
    return mean_return(folder)


def report(name: str, scores: dict[str, list[float]], out: Path) -> bool:
    """Returns whether every bar is met, by the means over the seeds."""
    dataset = minari.MinariDataset(out / name / "data")
    of_data = fmean(episode.rewards.sum() for episode in dataset)
    print(f"{name}: {dataset.total_episodes} episodes, {dataset.total_steps:,} steps, mean return {of_data:.0f}")
    for agent, own in scores.items():
        print(f"  {agent}: {', '.join(f'{value:.0f}' for value in own)}; mean {fmean(own):.0f}", flush=True)
    if name.endswith("mixed"):
        bar = max(of_data, fmean(scores.get("bc", [of_data])))
        return all(fmean(own) > bar for agent, own in scores.items() if agent != "bc")
    expert, random = mean_return(out / f"{name}-teacher"), random_return(DATA[name].env)
    shares = [(value - random) / (expert - random) for value in scores["bc"]]
    print(f"  expert {expert:.0f}, random {random:.0f}; normalised {', '.join(f'{share:.1%}' for share in shares)}")
    return fmean(shares) >= EXPERT_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--out", type=Path, default=Path("runs/offline"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--parallel", type=int, default=2)
    arguments = parser.parse_args()
    out, runs = arguments.out, {}
    cases = [(name, agent) for name, data in DATA.items() for agent in data.agents]
    cases = [case for case in cases if any(fnmatch.fnmatch("-".join(case), own) for own in arguments.patterns)]
    with ThreadPoolExecutor(arguments.parallel) as pool:
        list(pool.map(lambda name: record(name, out), dict(cases)))
        for name, agent in cases:
            runs.setdefault(name, {})[agent] = [pool.submit(score, name, agent, seed, out) for seed in arguments.seeds]
        met = [
            report(name, {agent: [run.result() for run in own] for agent, own in by_agent.items()}, out)
            for name, by_agent in runs.items()
        ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())

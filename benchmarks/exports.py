"""Exports trained policies to LiteRT, and measures them in a Python that has only NumPy and ai-edge-litert.

python -m venv /tmp/bare && /tmp/bare/bin/pip install ai-edge-litert
python -m benchmarks.exports FOLDER --python /tmp/bare/bin/python
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import parmod as pm
from benchmarks.untuned.tuning_tasks import Stock
from parmod.cli.main import run
from parmod.utils import nest

OBSERVATIONS = 5_000
JOBS = {
    "Stock, PPO": (Stock, "ppo", 200_000),
    "Stock, DQN": (Stock, "dqn", 50_000),
    "CartPole, PPO": ("CartPole-v1", "ppo", 100_000),
    "CartPole, DQN": ("CartPole-v1", "dqn", 50_000),
    "Pendulum, SAC": ("Pendulum-v1", "sac", 20_000),
}
IN_BARE_PYTHON = """
import importlib.util, json, sys, timeit
import numpy as np
from ai_edge_litert.interpreter import Interpreter

assert not (importlib.util.find_spec("tensorflow") or importlib.util.find_spec("parmod"))
inputs = dict(np.load(sys.argv[2]))
expected, policy = inputs.pop("action"), Interpreter(sys.argv[1]).get_signature_runner()
interpreter = Interpreter(sys.argv[1])
interpreter.allocate_tensors()
rows = [{name: column[[row]] for name, column in inputs.items()} for row in range(len(expected))]
actions = np.concatenate([policy(**row)["action"] for row in rows])
step, invoke = (min(timeit.repeat(call, number=2000)) * 500 for call in (lambda: policy(**rows[0]), interpreter.invoke))
print(json.dumps([np.isclose(actions, expected, 0, 1e-4).mean(), step, invoke]))
"""


def save_steps(env, policy, path):
    """Of the policy's own episodes, by the export's names."""
    seen, obs = [], env.reset(seed=0)[0]
    while len(seen) < OBSERVATIONS:
        seen.append({"obs": obs, "action": policy.predict(obs)})
        obs, _, *ends, _ = env.step(seen[-1]["action"])
        obs = env.reset()[0] if any(ends) else obs
    columns = {name.replace("/", "_"): column for name, column in nest.named_leaves(nest.stack(seen))}
    np.savez(path, **{name: x.astype(np.int32) if x.dtype == np.int64 else x for name, x in columns.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", required=True)
    arguments, rows, passes = parser.parse_args(), [], True
    for index, (name, (env, agent, steps)) in enumerate(JOBS.items()):
        folder = arguments.folder / str(index)
        job = pm.Job(env, {"agent": agent}, jobdir=folder, steps=steps, threads=1, tensorboard=False)
        save_steps(
            gym.make(env) if isinstance(env, str) else env(), pm.load(job.run(), best=True), folder / "steps.npz"
        )
        for kind, flag in {"float": "--format=litert", "int8": "--int8"}.items():
            if run(["export", "--best", flag, "--out", str(out := folder / kind)], job):
                rows.append(f"| {name} | {kind} | refused |")
                passes = False
                continue
            command = [arguments.python, "-I", "-c", IN_BARE_PYTHON, out / "policy.tflite", folder / "steps.npz"]
            same, step, invoke = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            measured = json.loads((out / "policy.json").read_text())["formats"]["litert"]
            quality = (
                f"{same:.2%} | " if kind == "float" else f"{measured['agreement']:.1%} | {measured['return_kept']:.1%}"
            )
            size = (out / "policy.tflite").stat().st_size / 1000
            rows.append(f"| {name} | {kind} | {quality} | {size:.1f} | {invoke:.1f} | {step:.1f} |")
            passes &= kind == "int8" or same >= 0.999
    print(
        "| Policy | Type | Agreement | Return kept | kB | µs in invoke | µs a step |", "|---" * 7 + "|", *rows, sep="\n"
    )
    sys.exit(not passes)


if __name__ == "__main__":
    main()

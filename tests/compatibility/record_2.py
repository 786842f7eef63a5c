"""Writes release_2 with whichever parmod is installed: python -m tests.compatibility.record_2 FOLDER [NAME...]

Never run it on a folder that is already kept. Tune stores the host's name, and the paths of the folder, of parmod and
of Python, so choose neutral ones.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import parmod as pm
from parmod.runtime.trained.trained_job import Trained
from parmod.utils import archive
from tests.compatibility.jobs_2 import DATASET, JOBS, RESUMED_TO
from tests.compatibility.searches_2 import PBT, PBT_FILE, STUDY

PARMOD = [sys.executable, "-m", "parmod"]


def weights(folder, job=None):
    """The float weights of all modules, by scope and attribute path."""
    return {
        f"{scope}/{path}": value
        for scope, module in Trained.open(folder, job=job, needs_env=False).modules.items()
        for path, value in module.get_params()[1].items()
        if value.dtype.kind == "f"
    }


def policies(name):
    return ["red", "blue"] if name == "rivals" else ["agent"]


def greedy_actions(name, obs):
    """Each policy's, for `obs` of shape [time, envs, ...] as one episode, so that a hidden state counts."""
    actions = {}
    for scope in policies(name):
        policy, ctx = pm.load(name, job=JOBS[name], policy=scope if name == "rivals" else None), pm.Context()
        if name == "normalized":  # `act` takes what the wrapper gives, and `returns` covers the wrapper's statistics
            actions[scope] = np.stack([policy.act(step, pm.Context(greedy=True))["action"] for step in obs])
        else:
            actions[scope] = np.stack([policy.predict(step, ctx=ctx) for step in obs])
    return actions


def estimates(name, obs):
    """For the jobs whose greedy action is nearly always the same, and so says little."""
    if name not in ("gru", "partial", "closure"):
        return []
    policy, ctx, found = pm.load(name, job=JOBS[name]), pm.Context(), []
    for step in obs:
        found.append((policy.probabilities if name == "gru" else policy.q_values)(step, ctx=ctx))
        policy.predict(step, ctx=ctx)  # advances the hidden state
    return found


def returns(name):
    """Of four greedy episodes. The job without an env plays the one that its data came from."""
    env = {"env": "Pendulum-v1"} if name == "bc" else {}
    return np.array(pm.evaluate(name, job=JOBS[name], episodes=4, **env)["returns"])


def write_expected(name, expected):
    with Path(f"{name}.npz").open("wb") as file:
        archive.write(file, expected, compress=True)


def record_dataset():
    env, rng, rows = gym.make("Pendulum-v1", max_episode_steps=20), np.random.default_rng(0), []
    for seed in range(10):
        obs, timeout = env.reset(seed=seed)[0], False
        while not timeout:
            action = np.clip(rng.normal(-0.5 * obs[2:], 0.5), -2, 2).astype(np.float32)
            next_obs, reward, terminal, timeout, _ = env.step(action)
            rows.append((obs, action, np.float32(reward), next_obs, terminal, timeout))
            obs = next_obs
    columns = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    np.savez(DATASET, **dict(zip(columns, zip(*rows, strict=True), strict=True)))


def record_job(name):
    job = JOBS[name]
    job.run(name)
    shape = Trained.open(name, job=job).modules[policies(name)[0]].spec.observation_space.shape
    obs = np.random.default_rng(0).uniform(-1, 1, (8, 4, *shape)).astype(np.float32)
    expected = {"obs": obs, "actions": greedy_actions(name, obs), "returns": returns(name), "kept": weights(name, job)}
    expected["estimates"] = np.array(estimates(name, obs))
    shutil.copytree(name, "resumed")
    job.run("resumed", steps=RESUMED_TO)
    write_expected(name, expected | {"resumed": weights("resumed", job)})
    shutil.rmtree("resumed")


def interrupt(command, is_due):
    process = subprocess.Popen([*PARMOD, *command])
    while process.poll() is None and not is_due():
        time.sleep(0.002)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 75, "It ended before it could be interrupted. Delete its folder, and try again."


def study_scores():
    printed = subprocess.run([*PARMOD, "compare", "study", "--json"], capture_output=True, check=True).stdout
    return {group["label"]: np.array(group["scores"]) for group in json.loads(printed)["groups"]}


def record_study():
    """Two runs have finished, one is stopped on its way, and one has not begun."""
    interrupt(STUDY, lambda: sum(path.stat().st_size > 0 for path in Path("study").glob("*/metrics.jsonl")) == 3)
    expected = {"scores": study_scores(), "kept": {run.name: weights(run) for run in Path("study").glob("lr=*")}}
    shutil.copytree("study", "interrupted")
    subprocess.run([*PARMOD, *STUDY], check=True)
    resumed = {run.name: weights(run) for run in Path("study").glob("lr=*")}
    write_expected("study", expected | {"final_scores": study_scores(), "resumed": resumed})
    shutil.rmtree("study")
    Path("interrupted").rename("study")


def has_exploited():
    """A trial that has taken another's checkpoint goes on under that job's id."""
    trials = {}
    for record in Path("pbt/trials").glob("*/checkpoint_*/job.json"):
        if (text := record.read_text()).endswith("}\n"):  # or Tune is still copying it
            trials.setdefault(json.loads(text)["id"], set()).add(record.parent.parent)
    return any(len(sharing) > 1 for sharing in trials.values())


def record_pbt():
    Path("pbt.toml").write_text(PBT_FILE)
    interrupt(PBT, has_exploited)
    trials = [path for path in Path("pbt/trials").iterdir() if path.is_dir()]
    write_expected("pbt", {"kept": {trial.name: weights(trial) for trial in trials}})


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    recorders = {"study": record_study, "pbt": record_pbt, "dataset": record_dataset}
    for name in sys.argv[2:] or [*recorders, *JOBS]:
        recorders[name]() if name in recorders else record_job(name)
    for leftover in [*Path().rglob("job.log"), *Path().rglob(".lock")]:
        leftover.unlink()

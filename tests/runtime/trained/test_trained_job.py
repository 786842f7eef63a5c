"""eval, export and pm.load beside a job that runs, before one, and under the user's Keras settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import parmod as pm
from parmod.envs.stored_spaces import spec_from, store_spaces
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.checkpoints.format import Checkpoints
from tests.support.envs import EVERY_KIND, AnySpaces, Walk, images
from tests.support.forking import exit_status, forked_python, start, wait_until
from tests.support.jobs import small_job
from tests.support.open_agents import tiny_job

TINY = {"envs_per_worker": 1, "rollout_steps": 8, "hidden": [4], "epochs": 1, "eval_every": 0, "anneal_steps": 0}


def python(code, **variables):
    Path("script.py").write_text(code)
    command, environment = [sys.executable, "script.py"], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment, check=False)


@pytest.mark.slow
def test_the_verbs_read_a_job_that_prunes_a_checkpoint_every_round(cli):
    job = tiny_job("ppo", env="CartPole-v1", checkpoint_every=1, keep_checkpoints=1, eval_every=80)
    process = start(job, "--jobdir", "job", "--steps", "1e9", "--set", "eval_episodes=1")
    try:
        wait_until(lambda: cli("eval", "job", "--best")[0] == 0 or not process.is_alive(), pause=0.2)
        for argv in [["eval"], ["eval", "--best"], ["export"], ["inspect", "--verify"]] * 2:
            status, _, errors = cli(argv[0], "job", *argv[1:])
            assert (status, errors) == (0, "")
        assert pm.load("job").config.hidden == (4,) and process.is_alive()
    finally:
        process.terminate()
    assert exit_status(process) == 75


@pytest.mark.slow
@pytest.mark.parametrize("best", [[], ["--best"]])
@pytest.mark.without_xla
def test_a_checkpoint_that_is_pruned_as_it_is_opened_gives_way_to_the_next(cli, monkeypatch, best):
    job = small_job(
        agent="ppo", jobdir="job", keep_checkpoints=1, lr=1e-9, **TINY | {"eval_every": 8, "eval_max_steps": 1}
    )
    job.run(steps=8)
    read_states = Checkpoints.read_states

    def overtaken(self, checkpoint):
        job.run(steps=16)
        return read_states(self, checkpoint)

    monkeypatch.setattr(Checkpoints, "read_states", overtaken)
    status, output, errors = cli("eval", "--json", *best, job=job)
    assert (status, json.loads(output)["env_steps"]) == (0, 16) and "warning" not in errors


def test_a_built_in_agent_loads_without_its_env():
    built = []
    tiny_job("ppo", env=lambda: built.append(1) or Walk()).run("job")
    built.clear()
    agent = pm.load("job")
    assert agent.act(np.ones((3, 2), np.float32), pm.Context())["action"].shape == (3,) and not built
    with pytest.raises(pm.UsageError, match="is needed here"):
        agent.spec.make_env()


def test_every_kind_of_space_is_stored():
    obs = spaces.Dict(
        EVERY_KIND | {"image": spaces.Box(0, 255, (3, 10, 10), np.uint8), "open": spaces.Box(0, np.inf, (1,), np.int16)}
    )
    spec = pm.Spec.from_env(AnySpaces(obs, spaces.Dict(EVERY_KIND)))
    stored = spec_from(store_spaces(spec), 1, None, "bounds")
    assert (stored.observation_space, stored.action_space) == (spec.observation_space, spec.action_space)
    assert list(stored.obs) == list(spec.obs) and not stored.obs["open"].scaled_from


@pytest.mark.slow
def test_load_and_then_resume_with_other_threads_than_the_default(trained):
    run = trained("ppo on CartPole")
    run.copy(at=40)
    done = forked_python(
        "-c",
        """
import os, parmod as pm
os.sched_getaffinity = lambda _: {0, 1, 2}
pm.load("job")
pm.Job("CartPole-v1", {"agent": "ppo"}).main(["resume", "job"])""",
    )
    assert done.returncode == 0 and "runs in children" in done.stderr, done.stderr
    assert JobFolder("job").summary().digest == run.digest


KERAS_SCRIPT = """
import keras, parmod as pm
from tests.support.envs import images
{choices}
def own(obs):
    return keras.Sequential([keras.layers.Flatten(), keras.layers.Rescaling(1 / 255), keras.layers.Dense(4)])
pm.register("model", "own", own)
job = pm.Job(images, {{"agent": "ppo"}}, steps=16, envs_per_worker=1, rollout_steps=8, eval_every=0, threads=1)
job = job.with_settings(hidden=[4], epochs=1, anneal_steps=0)
runs = [("auto", "inline"), ("own", "inline"), ("own", "process")]
print(*(job.run(model + placement, model=model, placement=placement).digest for model, placement in runs))
pm.load("owninline")
job.main(["export", "autoinline"])
"""


@pytest.mark.slow
def test_keras_settings_change_no_built_in_network_and_reach_every_process():
    choices = ["image_data_format('channels_first')", "dtype_policy('mixed_float16')", "floatx('float16')"]
    done = python(KERAS_SCRIPT.format(choices="\n".join(f"keras.config.set_{choice}" for choice in choices)))
    assert done.returncode == 0, done.stderr
    built_in, inline, in_processes = done.stdout.split()[:3]
    job = small_job(images, "ppo", steps=16, **TINY)
    assert built_in == job.run("plain").digest and inline == in_processes


@pytest.mark.slow
def test_another_keras_backend_is_overruled_in_its_file_and_refused_in_its_variable(monkeypatch):
    monkeypatch.delenv("KERAS_BACKEND")
    Path("keras.json").write_text('{"backend": "torch"}')
    code = "from parmod.cli.main import main; main(['list', 'ppo'])"
    assert python(code, KERAS_HOME=str(Path.cwd())).returncode == 0
    refused = python(code, KERAS_BACKEND="jax")
    assert refused.returncode == 2 and "Set KERAS_BACKEND=tensorflow" in refused.stderr

"""Job folders that the second release wrote, which every later version must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import parmod as pm
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.system import machine
from parmod.utils import archive
from tests.compatibility.jobs_2 import DATASET, JOBS, KEPT_AT, LICENSED_ENV, RESUMED_TO
from tests.compatibility.kept_2 import KEPT, assert_moved_alike, assert_same_weights, copy_of, migrated
from tests.compatibility.record_2 import estimates, greedy_actions, returns, weights
from tests.support.envs import AnySpaces

# That release kept only a checksum of their env's count of episodes, so nothing can restore it.
INEXACT = {"partial", "closure"}
# They have normalisers. The critics of the first group also learn in other units from here on.
RESCALED = {"gru", "rivals", "self_play", "calls", "extra_loss", "iql", "normalized"}
INEXACT |= RESCALED | {"bc", "td3bc"}


@pytest.fixture(autouse=True)
def _same_machine(monkeypatch):
    """Or another CPU or library version would make every resume inexact."""
    monkeypatch.setattr(machine, "describe_machine", lambda: {"onednn": "default"})


def assert_resumed(name, expected):
    summary = JobFolder(name).summary()
    assert (summary.exact, summary.resumed_from, summary.env_steps) == (name not in INEXACT, [KEPT_AT], RESUMED_TO)
    start, actual, recorded = migrated(expected["kept"]), weights(name, JOBS[name]), migrated(expected["resumed"])
    if name not in RESCALED:
        assert_moved_alike(start, actual, recorded)
        return
    kernels = [path for path in recorded if path.endswith("kernel")]
    moves = [np.concatenate([np.ravel(end[path] - start[path]) for path in kernels]) for end in (actual, recorded)]
    assert np.corrcoef(moves)[0, 1] > 0.5


@pytest.mark.parametrize("name", JOBS)
def test_opens_whole_and_acts_as_it_did(cli, name):
    expected = copy_of(name)
    assert cli("inspect", name, "--verify")[0] == 0
    assert_same_weights(weights(name, JOBS[name]), expected["kept"])
    actions = greedy_actions(name, expected["obs"])
    for scope, recorded in expected["actions"].items():
        np.testing.assert_allclose(actions[scope], recorded, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(estimates(name, expected["obs"]), expected["estimates"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(returns(name), expected["returns"], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.without_xla
@pytest.mark.parametrize("name", JOBS)
def test_resumes_to_the_weights_that_it_would_have_had(name):
    expected = copy_of(name)
    shutil.copy(KEPT / DATASET, ".")  # for the jobs on a dataset, whose stored path leads nowhere
    JOBS[name].run(name, steps=RESUMED_TO)
    assert_resumed(name, expected)


@pytest.mark.without_xla
def test_a_job_on_a_dataset_resumes_without_its_script_from_the_datas_new_place(cli):
    expected = copy_of("bc")
    status, _, errors = cli("resume", "bc", "--dataset", KEPT / DATASET, "--steps", RESUMED_TO)
    assert status == 0, errors
    assert_resumed("bc", expected)


@pytest.mark.without_xla
def test_a_folder_that_holds_secrets_evaluates_and_resumes_without_its_script(cli):
    expected = copy_of("secrets")
    status, printed, errors = cli("eval", "secrets", "--import", LICENSED_ENV, "--episodes", 4, "--json")
    assert status == 0, errors
    assert json.loads(printed)["returns"] == expected["returns"].tolist()
    status, _, errors = cli("resume", "secrets", "--import", LICENSED_ENV, "--steps", RESUMED_TO)
    assert status == 0, errors
    assert_resumed("secrets", expected)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_params_without_a_format_act_as_they_did_in_an_agent_that_normalises(name):
    """PPO standardised floats with 1e-8 added to the variance, DQN did not, and both scaled uint8 by its bounds."""
    cls, space = pm.lookup("module", name), Dict(x=Box(-np.inf, np.inf, (1,)), y=Box(2, 6, (1,), np.uint8))
    plain = {"layer_norm": False, "dueling": False} if name == "dqn" else {}
    agent = cls("agent", pm.Spec.from_env(AnySpaces(space, Discrete(1))), cls.Config(hidden=(), **plain))
    heads = ["actor", "critic"] if name == "ppo" else ["q/head", "q_target/head"]
    old = {f"{head}/0/{part}": value for head in heads for part, value in {"kernel": [[1], [8]], "bias": [0]}.items()}
    old["__by_bounds__"] = True
    if name == "ppo":
        old |= {"normalizer/0/mean": [50], "normalizer/0/variance": [3e-8], "normalizer/0/count": 9}
        old |= {"return_moments/mean": 7, "return_moments/variance": 4, "return_moments/count": 9}
    with Path("agent.npz").open("wb") as file:
        archive.write(file, {path: np.asarray(value, np.float32) for path, value in old.items()})
    agent.load_params(".")
    obs, expected = {"x": [50 + 2.0**-10], "y": [3]}, 2 * (2.0**-10 / 2e-4 + 2) if name == "ppo" else 52 + 2.0**-10
    assert agent.values(obs) == pytest.approx(expected)
    agent.save_params("again")
    agent.load_params("again")
    assert agent.values(obs) == pytest.approx(expected)


def test_a_verdict_leaves_out_the_episodes_that_an_old_job_trained_on():
    copy_of("bc")
    report = pm.evaluate("bc", dataset=KEPT / DATASET)
    count = report["left_out"] + report["episodes"]
    assert report["episodes"] == max(round(0.1 * count), 1) < count

"""Job folders that the second release wrote, which every later version must open. Never regenerate them."""

import json
import shutil

import numpy as np
import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from parmod.system import machine
from tests.compatibility.jobs_2 import DATASET, JOBS, KEPT_AT, LICENSED_ENV, RESUMED_TO
from tests.compatibility.kept_2 import KEPT, assert_moved_alike, assert_same_weights, copy_of
from tests.compatibility.record_2 import estimates, greedy_actions, returns, weights

# That release kept only a checksum of their env's count of episodes, so nothing can restore it.
INEXACT = {"partial", "closure"}


@pytest.fixture(autouse=True)
def _same_machine(monkeypatch):
    """Or another CPU or library version would make every resume inexact."""
    monkeypatch.setattr(machine, "describe_machine", lambda: {"onednn": "default"})


def assert_resumed(name, expected):
    summary = JobFolder(name).summary()
    assert (summary.exact, summary.resumed_from, summary.env_steps) == (name not in INEXACT, [KEPT_AT], RESUMED_TO)
    assert_moved_alike(expected["kept"], weights(name, JOBS[name]), expected["resumed"])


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

"""An interrupted study and PBT search of the second release, which every later version must finish."""

import json
import shutil
from pathlib import Path

import pytest

from parmod.runtime.checkpoints.folder import JobFolder
from tests.compatibility.kept_2 import KEPT, assert_moved_alike, assert_same_weights, copy_of
from tests.compatibility.record_2 import weights
from tests.compatibility.searches_2 import PBT, PBT_STEPS, STUDY, STUDY_STEPS

FINISHED, STOPPED, NOT_BEGUN = ["lr=0.001,seed=0", "lr=0.01,seed=0"], "lr=0.001,seed=1", "lr=0.01,seed=1"
STUDY_STOPPED_AT = 2920
DONOR, EXPLOITER = "fffde_00000", "fffde_00001"
EXPLOITED_AT, PBT_STOPPED_AT = 5000, 10_000


def compared(cli, *arguments):
    status, printed, errors = cli("compare", *arguments, "--json")
    assert status == 0, errors
    return json.loads(printed)["groups"]


def assert_study_scores(cli, recorded):
    scores = {group["label"]: group["scores"] for group in compared(cli, "study")}
    assert scores == {label: values.tolist() for label, values in recorded.items()}


def logged_returns(folder):
    lines = (JobFolder.to_read(folder).path / "metrics.jsonl").read_text().splitlines()
    return {line["env_steps"]: line["episode_return"] for line in map(json.loads, lines)}


def test_a_study_opens_whole(cli):
    expected = copy_of("study")
    for run in [*FINISHED, STOPPED]:
        assert cli("inspect", Path("study", run), "--verify")[0] == 0
        assert_same_weights(weights(Path("study", run)), expected["kept"][run])
    assert_study_scores(cli, expected["scores"])


@pytest.mark.slow
def test_a_study_goes_on_to_its_end(cli):
    expected = copy_of("study")
    status, _, errors = cli(*STUDY)
    assert status == 0, errors
    runs = {run: JobFolder(Path("study", run)).summary() for run in [*FINISHED, STOPPED, NOT_BEGUN]}
    assert {(run.status, run.env_steps) for run in runs.values()} == {("finished", STUDY_STEPS)}
    assert [run.resumed_from for run in runs.values()] == [[], [], [STUDY_STOPPED_AT], []]
    for run in FINISHED:
        assert_same_weights(weights(Path("study", run)), expected["kept"][run])
    assert_moved_alike(expected["kept"][STOPPED], weights(Path("study", STOPPED)), expected["resumed"][STOPPED])
    assert_study_scores(cli, expected["final_scores"])


def test_a_pbt_search_opens_whole(cli):
    expected = copy_of("pbt")
    for trial in (DONOR, EXPLOITER):
        assert cli("inspect", Path("pbt/trials", trial), "--verify")[0] == 0
        assert_same_weights(weights(Path("pbt/trials", trial)), expected["kept"][trial])
    # Up to the exploit, both have the donor's history.
    donors_return = logged_returns(KEPT / "pbt/trials" / DONOR)[EXPLOITED_AT]
    assert [group["scores"] for group in compared(cli, "pbt", "--at", EXPLOITED_AT)] == [[donors_return]] * 2


@pytest.mark.long
def test_a_pbt_search_goes_on_to_its_end(cli, local_ray):
    copy_of("pbt")
    shutil.copy(KEPT / "pbt.toml", ".")
    status, _, errors = cli(*PBT)
    assert status == 0 and "failed:" not in errors, errors
    trials = sorted(path for path in Path("pbt/trials").iterdir() if path.is_dir())
    assert [trial.name for trial in trials] == [DONOR, EXPLOITER]
    # Whoever exploits whom from here on, each must go on from one of the two kept histories.
    histories = [logged_returns(KEPT / trial) for trial in trials]
    for folder in [*trials, Path("pbt/best")]:
        summary = JobFolder.to_read(folder).summary()
        assert (summary.status, summary.env_steps) == ("finished", PBT_STEPS)
        assert PBT_STOPPED_AT in summary.resumed_from
        assert {steps: value for steps, value in logged_returns(folder).items() if steps <= PBT_STOPPED_AT} in histories
    assert sum(group["runs"] for group in compared(cli, "pbt/trials")) == 2

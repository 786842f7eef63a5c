"""Folders that the first release wrote, which every later version must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import parmod as pm
from parmod.agents.dqn import DQN
from parmod.runtime.checkpoints.folder import JobFolder
from parmod.runtime.trained.trained_job import Trained
from parmod.stores import DataStore
from parmod.system import machine
from parmod.utils import archive, nest
from tests.compatibility.jobs import CHANGED, KEPT_AT, RESUMED_TO, UNCHANGED, Codes
from tests.compatibility.record import weights
from tests.support.jobs import metrics
from tests.support.open_agents import RAW

KEPT = Path(__file__).parent / "format_1"


@pytest.fixture(autouse=True)
def _as_if_on_the_same_machine(monkeypatch):
    monkeypatch.setattr(machine, "describe_machine", lambda: {"onednn": "default"})


def copy_of(name):
    shutil.copytree(KEPT / name, name)
    return archive.read(KEPT / f"{name}.npz") if (KEPT / f"{name}.npz").exists() else None


def assert_moved_alike(start, actual, expected):
    """Another CPU rounds otherwise, so the measure is how far training moved the weights."""
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected - start)


@pytest.mark.parametrize("name", UNCHANGED | CHANGED)
def test_acts_as_it_did(cli, name):
    expected, job = copy_of(name), (UNCHANGED | CHANGED)[name]
    assert cli("inspect", name, "--verify")[0] == 0
    acted = pm.load(name, job=job).act(expected["obs"], pm.Context(greedy=True))
    nest.map_nest(lambda old, new: np.testing.assert_allclose(new, old, rtol=1e-3, atol=1e-4), expected["acted"], acted)
    assert Trained.open(name, job=job).evaluate(4) == pytest.approx(expected["scores"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.without_xla
@pytest.mark.parametrize("name", UNCHANGED)
def test_resumes_to_the_weights_that_it_would_have_had(name):
    expected, job = copy_of(name), UNCHANGED[name]
    start = weights(name, job)
    summary = job.run(name, steps=RESUMED_TO)
    assert (summary.exact, summary.resumed_from, summary.env_steps) == (False, [KEPT_AT], RESUMED_TO)  # by rounding
    if name in ("ppo", "several"):  # PPO's critic now learns in other units. The actor's weights come first.
        assert np.corrcoef([end[:20] - start[:20] for end in (weights(name, job), expected["resumed"])])[0, 1] > 0.5
        return
    assert_moved_alike(np.resize(start, expected["resumed"].shape), weights(name, job), expected["resumed"])


@pytest.mark.slow
@pytest.mark.without_xla
@pytest.mark.parametrize(
    ("name", "change"), [("vector", "loses no steps"), ("normed", "training mode"), ("hindsight", "relabelled rewards")]
)
def test_says_what_has_changed(cli, name, change):
    copy_of(name)
    status, _, errors = cli("--jobdir", name, "--steps", RESUMED_TO, job=CHANGED[name])
    assert status == 0 and "parmod has changed since this job began" in errors and change in errors
    assert not JobFolder(name).summary().exact


@pytest.mark.without_xla
def test_says_it_only_once(cli):
    copy_of("dqn")
    first, second = (cli("resume", "dqn", "--steps", steps)[2] for steps in (KEPT_AT + 20, RESUMED_TO))
    assert (
        "parmod has changed" in first
        and JobFolder("dqn").summary().resumed_from == [KEPT_AT, KEPT_AT + 20]
        and "warning" not in second
    )


def test_a_setting_that_is_newer_than_the_job_counts_as_a_change():
    copy_of("dqn")
    with pytest.raises(pm.UsageError, match=r"agent\.beta_steps from 0 to 500"):
        UNCHANGED["dqn"].run("dqn", steps=RESUMED_TO, beta_steps=500)


def test_params_that_saw_bytes_over_255_load_only_into_a_module_that_sees_the_same(caplog):
    expected = copy_of("codes")
    pm.load("codes", job=UNCHANGED["codes"]).save_params(".")
    config, spec = DQN.Config(hidden=(8,), buffer_size=10, layer_norm=False, **RAW), pm.Spec.from_env(Codes())
    for old_spec in (pm.Spec.from_env(Codes(), obs_encoding="bytes"), spec.with_obs_encoding("bytes")):
        (agent := DQN("agent", old_spec, config)).load_params(".")
        np.testing.assert_array_equal(agent.predict(expected["obs"]), expected["acted"]["action"])
    assert not caplog.records
    with pytest.raises(pm.UsageError, match="was trained with obs_encoding=bytes"):
        DQN("agent", spec, config).load_params(".")


@pytest.mark.without_xla
def test_init_from_passes_the_encoding_on_to_a_new_job_and_to_no_other():
    expected, job = (
        copy_of("codes"),
        UNCHANGED["codes"].with_settings(steps=20, eval_every=0, keep_checkpoints=3, warmup_steps=100),
    )
    job.run("new", init_from="codes")
    summary = job.run("new", init_from="codes", steps=40)
    assert summary.exact and summary.settings["flags"] == {"obs_encoding": "bytes", "action_masks": "auto"}
    old, new = pm.load("codes", job=job), pm.load("new", job=job, checkpoint=0)
    np.testing.assert_array_equal(new.q_values(expected["obs"]), old.q_values(expected["obs"]))
    job.run("begun")
    with pytest.raises(pm.UsageError, match="saw other inputs"):
        job.run("begun", steps=40, init_from="codes", allow_changes=True)


@pytest.mark.without_xla
def test_the_verbs_open_evaluate_and_resume(cli):
    shutil.copytree(KEPT / "prioritized", "job")
    assert cli("inspect", "job", "--verify")[0] == 0
    assert json.loads(cli("eval", "job", "--json")[1])["mean_return"] > 8
    assert cli("export", "job")[0] == cli("resume", "job", "--steps", 400)[0] == 0
    facts = json.loads(cli("inspect", "job", "--json")[1])
    assert (facts["env_steps"], facts["resumed_from"]) == (400, [300])
    assert [line["env_steps"] for line in metrics("job")] == [100, 200, 300, 400]
    buffer = archive.read(Path("job/checkpoints/000000000008/agent.buffers.npz"))["_buffer"]
    assert buffer["header"]["ring"]["steps"] == (0, 400)  # the old steps are still there


@pytest.mark.without_xla
def test_a_store_resumes(cli):
    expected, job = copy_of("dqn"), UNCHANGED["dqn"]
    copy_of("store")
    assert json.loads(cli("inspect", "store", "--json")[1])["digest"] == JobFolder("dqn").summary().digest
    assert cli("resume", "store", "--jobdir", "job", "--steps", RESUMED_TO)[0] == 0
    assert_moved_alike(weights("dqn", job), weights("job", job), expected["resumed"])


def test_a_run_that_went_to_database_0_in_spite_of_its_url_is_found(cli, redis):
    url, root = redis.url("misplaced").replace("/0/", "/") + "?db=3", KEPT / "store/parmod-store"
    backend = DataStore(redis.url("misplaced")).backend
    for path in root.glob("*/*"):
        data = path.read_bytes()
        if path.parent.name == "files-pointer":
            data = data.replace(
                json.loads(data)["about"]["record"]["settings"]["job"]["store"].encode(), DataStore(url).url.encode()
            )
        backend.put(path.relative_to(root).as_posix(), data)
    assert json.loads(cli("inspect", url, "--json")[1])["env_steps"] == KEPT_AT
    assert cli("inspect", url.replace("db=3", "db=4"))[0] == 2


@pytest.mark.slow
def test_an_interrupted_search_goes_on_with_its_old_settings(cli, local_ray):
    copy_of("search")
    first = JobFolder.to_read(next(Path("search/trials").glob("*_00000"))).summary()
    status, _, errors = cli("tune", KEPT / "search.toml", "--jobdir", "search")
    assert status == 0 and "Resuming the search" in errors and "failed:" not in errors, errors
    trials = [JobFolder.to_read(path).summary() for path in Path("search/trials").glob("*_0000?")]
    configs = [trial.settings["modules"]["agent"]["config"] for trial in trials]
    by_rate = {config["lr"]: trial for config, trial in zip(configs, trials, strict=True)}
    assert [(by_rate[lr].env_steps, by_rate[lr].resumed_from) for lr in sorted(by_rate)] == [
        (120, []),
        (120, [60]),
        (120, []),
    ]
    assert by_rate[0.001] == first and {config["updates_per_round"] for config in configs} == {32}
